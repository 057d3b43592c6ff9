"""Running a profile's notebooks in order, through papermill."""

import sys
import time
from collections.abc import Sequence
from contextlib import closing

import pandas as pd
import papermill
from nbclient.exceptions import DeadKernelError

from nbsupport.study.commands.kernel import SharedKernel
from nbsupport.study.config.paths import NOTEBOOK_PATHS
from nbsupport.study.output.chapters import get_notebook_path
from nbsupport.study.output.overview import Overview, Plan
from nbsupport.study.output.report import REPORT_FILE, Report
from nbsupport.study.study import Study


class NotebookError(RuntimeError):
    """Names the notebook that failed, and the cause."""


def _execute_notebook(study: Study, number: str, kernel: SharedKernel) -> None:
    """The executed copy replaces an earlier one only once it has finished."""
    source = NOTEBOOK_PATHS[number]
    output = get_notebook_path(study.directory, number, is_finished=False)
    output.parent.mkdir(exist_ok=True)
    output.unlink(missing_ok=True)
    # papermill fills in {names} in its paths.
    paths = (str(path).replace("{", "{{").replace("}", "}}") for path in (source, output))
    # The command checks `expect` itself, once all notebooks have written their results.
    settings = study.settings.model_dump(mode="json", exclude={"expect", "baseline"})
    try:
        papermill.execute_notebook(
            *paths,
            {"settings": settings},
            progress_bar=False,
            request_save_on_cell_execute=False,
            log_output=True,
            stderr_file=sys.stderr,
            km=kernel,
        )
    except papermill.PapermillExecutionError as error:
        cause = f"{error.ename}: {error.evalue}\nThe traceback is in {output}"
        raise NotebookError(f"{source.name} failed. {cause}") from error
    except DeadKernelError as error:
        raise NotebookError(f"{source.name} failed: its kernel died. Is memory short?") from error
    output.replace(get_notebook_path(study.directory, number))
    kernel.reset_namespace()


def _record_time(study: Study, step: str, seconds: float) -> None:
    """Keep each step's longest time, so that a cached rerun does not hide the cost."""
    path = study.directory / "times.csv"
    earlier_seconds = dict(pd.read_csv(path).to_numpy()) if path.exists() else {}
    seconds = max(seconds, earlier_seconds.get(step, 0))
    study.save_table("times", pd.DataFrame({"notebook": [step], "seconds": [seconds]}))


def _execute_notebooks(study: Study, numbers: Sequence[str], report: Report) -> None:
    with closing(SharedKernel()) as kernel:
        for position, number in enumerate(numbers, 1):
            name, start = NOTEBOOK_PATHS[number].stem, time.perf_counter()
            print(f"[{position}/{len(numbers)}] {name}", file=sys.stderr)
            with report.track_notebook(number):
                _execute_notebook(study, number, kernel)
                seconds = time.perf_counter() - start
                _record_time(study, name, seconds)
            print(f"  done in {seconds:.0f} s", file=sys.stderr)


def _plan_run(study: Study, profile_notebooks: Sequence[str]) -> Plan:
    """Validate the study, print its inputs and what it skips, and train its network."""
    data_description = study.data.describe_data()
    print(data_description, file=sys.stderr)
    impossible, requested = study.list_impossible_notebooks(), sorted(study.settings.notebooks)
    numbers = [number for number in requested if number not in impossible] or requested
    study.validate_inputs(numbers)
    skipped = {
        f"notebook {number}": impossible[number] for number in requested if number in impossible
    }
    for name, reason in (study.list_skipped() | skipped).items():
        print(f"Skipping {name}: {reason}.", file=sys.stderr)
    return Plan(
        data_description=data_description,
        selected_notebooks=numbers,
        profile_notebooks=profile_notebooks,
        impossible_notebooks={
            number: reason
            for number, reason in impossible.items()
            if number in (*profile_notebooks, *requested)
        },
        skipped=study.list_skipped(),
        detectors=study.fitting.list_detectors(),
        parameter_count=sum(weights.numel() for weights in study.cnn.model.parameters()),
        device=study.cnn.device.type,
    )


def run_study(study: Study, profile_notebooks: Sequence[str]) -> Overview:
    """Execute the notebooks of `study.settings`, and leave a report however they end.

    `profile_notebooks` are those of a whole run, of which `--only` may have selected some.
    """
    start, report_path = time.perf_counter(), study.settings.directory / REPORT_FILE
    try:
        plan = _plan_run(study, profile_notebooks)
    except BaseException:
        if report_path.exists():
            print(f"No notebook ran, so {report_path} is of an earlier run.", file=sys.stderr)
        raise
    with study.claim_directory():
        _record_time(study, "setup", time.perf_counter() - start)
        report = Report(study.directory, study.settings, study.gate, plan)
        try:
            _execute_notebooks(study, plan.selected_notebooks, report)
        except BaseException:
            report.write_page()
            print(f"Report of the unfinished run: {report_path}", file=sys.stderr)
            raise
        return report.write_page()
