"""The kernel that the command shares between notebooks."""

import os
import signal

import nbformat
import psutil
import pytest
from typer.testing import CliRunner

from nbsupport.cli import app
from nbsupport.study.stages.cache import Cache
from tests.study.projects import read_page_text, write_cell


def run_cells(sources):
    """Invoke `nbsupport run` on notebooks whose one cell is `sources[number]`."""
    for number, source in sources.items():
        write_cell(number, source)
    return CliRunner().invoke(app, ["run", "quick.yaml", "--only", ",".join(sources)])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise OSError('the disk is full')", "failed. OSError: the disk is full"),
        ("import os; os._exit(1)", "failed: its kernel died"),
    ],
)
def test_notebook_failure_reports_name_and_cause(source, cause, project):
    result = run_cells({"01": "pass", "05": source})
    assert result.exit_code == 1
    assert f"05_tiny.ipynb {cause}" in result.stderr
    assert f"Failed in 05_tiny 05_tiny.ipynb {cause}" in read_page_text()


def test_notebook_leaks_no_variable_working_directory_or_kernel(project):
    first = "import os; secret = 1; os.chdir('/')"
    second = "import os; print('secret' in dir(), os.getpid(), os.getcwd())"
    assert run_cells({"01": first, "05": second}).exit_code == 0
    (output,) = nbformat.read(project / "runs/quick/notebooks/05_tiny.ipynb", 4).cells[-1].outputs
    has_variable, process_id, directory = output.text.strip().split(" ", 2)
    assert (has_variable, directory) == ("False", os.getcwd())
    assert not psutil.pid_exists(int(process_id))


def test_interrupt_exits_without_traceback_and_is_named_in_the_report(project):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    source = f"import os, signal, time; os.kill({os.getpid()}, signal.SIGINT); time.sleep(60)"
    result = run_cells({"01": source, "05": "pass"})
    assert result.exit_code == 130
    assert "Error" not in result.stderr
    assert "Interrupted 01_tiny Not reached 05_tiny" in read_page_text()


def test_interrupted_computation_raises_only_the_interrupt(tmp_path):
    def compute_entry():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as interrupt:
        Cache(tmp_path).defer("entry", compute_entry).load()
    assert interrupt.value.__context__ is None  # a notebook would show it as a second traceback


@pytest.mark.parametrize("is_command", [True, False])
def test_finished_progress_bar_leaves_no_output(is_command, persistent_kernel):
    source = f"""
import os, time
from unittest.mock import patch
from nbsupport.progress import COMMAND_KERNEL_VARIABLE, show_progress
with patch.dict(os.environ):
    if not {is_command}:
        del os.environ[COMMAND_KERNEL_VARIABLE]
    for _ in show_progress(range(1), "Waiting"):
        time.sleep(2.1)
"""
    outputs = persistent_kernel.collect_outputs(source)
    assert [output.get("data") for output in outputs] == ([] if is_command else [{}])
