import math
import re
import subprocess
import sys
from contextlib import ExitStack

import pandas as pd
import pytest
import yaml
from distributed import Client
from filelock import FileLock

from nbsupport import InputError
from nbsupport.study.commands.sweep import plan_runs, run_sweep
from nbsupport.study.config.paths import PROFILE_PATHS
from nbsupport.study.config.profiles import load_settings, parse_assignments
from nbsupport.study.output.expectations import Outcome
from nbsupport.study.output.sweep_results import RunResult, record_sweep
from tests.commands import TIMEOUT_SECONDS, build_environment, run_module
from tests.study.projects import read_page_text

PROFILE = """
settings:
  parts: {training: 400, validation: 60, calibration: 60, tuning: 0, test: 30, rest: 20}
  training: {epochs: 2, batch_size: 32}
  attacks: {suites: paper, only: FGSM-0.1}
  sweep:
    detectors: [max_softmax, sieve_gaussian]
    grid: {model: [{depth: 4}, {depth: 3}], seed: [0, 1, 2]}
"""


def start_module(stack, *arguments, **options):
    """Start `python -m ...`, which is killed when `stack` closes."""
    process = subprocess.Popen(
        [sys.executable, "-m", *arguments], env=build_environment(), **options
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def start_cluster(stack, scheduler_file):
    """Start a scheduler and two workers on loopback, and return its address and their processes."""
    options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    options += ["--scheduler-file", scheduler_file]
    scheduler_command = ["distributed.cli.dask_scheduler", *options, "--port", "0"]
    worker_command = ["distributed.cli.dask_worker", *options, "--no-nanny", "--nthreads", "1"]
    start_module(stack, *scheduler_command, stderr=subprocess.DEVNULL)
    workers = [start_module(stack, *worker_command, stderr=subprocess.DEVNULL) for _ in range(2)]
    with Client(scheduler_file=scheduler_file, timeout=120) as client:
        client.wait_for_workers(2, timeout=120)
        return client.scheduler.address, workers


def test_sweep_continues_after_failed_runs_and_killed_worker(tmp_path):
    (tmp_path / "grid.yaml").write_text(PROFILE)
    output_directory, command = tmp_path / "runs/grid", ["nbsupport", "sweep", "grid.yaml"]
    stderr = run_module(*command, "--workers", "1", cwd=tmp_path, status=1)
    assert stderr.count("from 4 to 13") == 3
    serial_means = pd.read_csv(output_directory / "sweep.csv")
    assert serial_means.seeds.tolist() == [3, 3]

    with ExitStack() as stack:
        address, workers = start_cluster(stack, tmp_path / "scheduler.json")
        command += ["--scheduler", address, "--set", "cache=empty"]
        command += ["--set", "sweep.detectors=max_softmax"]
        sweep = start_module(stack, *command, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
        seed = next(match[1] for line in sweep.stderr if (match := re.search(r"(\d): done", line)))
        (finished_summary,) = output_directory.glob(f"seed{seed}-*/summary.csv")
        modification_time = finished_summary.stat().st_mtime_ns
        workers[0].kill()
        sweep.communicate(timeout=TIMEOUT_SECONDS)
    assert sweep.returncode == 1
    assert finished_summary.stat().st_mtime_ns == modification_time
    expected = serial_means[serial_means.detector == "max_softmax"].reset_index(drop=True)
    actual = pd.read_csv(output_directory / "sweep.csv")
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False)
    (earlier_table,) = output_directory.glob("sweep-*.csv")
    pd.testing.assert_frame_equal(pd.read_csv(earlier_table), serial_means)
    assert "3 of 6 runs failed" in read_page_text(output_directory / "sweep.html")


def build_result(seed, rate=10.0, outcomes=()):
    rates = dict.fromkeys(["sae_all", "sae_all_low", "sae_all_high"], rate)
    summary = pd.DataFrame([{"group": "a", "detector": "fused", "seed": seed} | rates])
    return RunResult(f"a, seed {seed}", summary, outcomes)


def write_sweep(directory, results):
    """Record a sweep that ends with `results`, and return the text of its page."""
    with record_sweep(load_settings({"name": "<grid>", "out": directory}), current := []):
        current += results
    return read_page_text(directory / "sweep.html")


def test_sweep_keeps_earlier_files_only_if_tables_differ(tmp_path):
    def write_rate(rate):
        write_sweep(tmp_path, [build_result(0, rate), build_result(1, rate)])
        return {path.read_bytes() for path in tmp_path.iterdir()}

    write_rate(10.0)
    earlier_contents = write_rate(10.0)
    assert len(earlier_contents) == 3
    assert len(write_rate(20.0) - earlier_contents) == 3
    assert len(list(tmp_path.iterdir())) == 6


def test_page_has_title_and_seed_count_and_promises_no_spread_with_one_seed(tmp_path):
    text = write_sweep(tmp_path, [build_result(0), build_result(1)])
    assert text.startswith("Sweep: <grid>")
    assert "Complete 2 of 2 runs finished." in text
    assert "Means over 2 seeds, with 95% intervals." in text
    text = write_sweep(tmp_path, [build_result(0, math.nan)])
    assert "a (1 seed)" in text
    assert "there is no detection rate" in text
    assert not re.search(r"Means over|95%|\bnan\b", text)


def test_page_names_failed_runs_and_missed_bounds_before_the_results(tmp_path):
    missed = Outcome(False, "fused.sae_all is 10, under its min of 90.")
    results = [build_result(0, outcomes=[missed]), RunResult("a, seed 1", error="OSError: <full>")]
    top = write_sweep(tmp_path, results).partition("Results")[0]
    assert "1 of 2 runs failed" in top
    assert "1 of 2 runs missed a bound" in top
    assert f"a, seed 0 Missed {missed.description} a, seed 1 Failed OSError: <full>" in top


def test_earlier_results_do_not_outlast_a_sweep_that_fails_or_is_killed(tmp_path):
    write_sweep(tmp_path, [build_result(0)])
    earlier_table, results = (tmp_path / "sweep.csv").read_bytes(), [RunResult("b, seed 0")]
    with record_sweep(load_settings({"out": tmp_path}), results):
        assert "Unfinished: 0 of 1 run done" in read_page_text(tmp_path / "sweep.html")
        results[0] = RunResult("b, seed 0", error="OSError")
    assert "1 of 1 run failed There are no results." in read_page_text(tmp_path / "sweep.html")
    assert not (tmp_path / "sweep.csv").exists()
    assert [path.read_bytes() for path in tmp_path.glob("sweep-*.csv")] == [earlier_table]


def test_second_sweep_in_one_directory_raises_input_error(tmp_path):
    settings = load_settings("sweep", {"out": tmp_path})
    with FileLock(tmp_path / ".sweep.lock"), pytest.raises(InputError, match="Another sweep"):
        run_sweep(settings, None, 1, 1)


def test_shipped_grid_has_one_directory_per_run():
    runs = plan_runs(load_settings("sweep"))
    assert len({run.settings.directory for run in runs}) == len(runs) == 12
    assert len({run.group for run in runs}) == 4
    assert runs[0].group == "fashion_sample, simplenet depth=5 width=8"
    papermill_values = yaml.safe_load(PROFILE_PATHS["sweep"].read_bytes())["settings"]
    assert plan_runs(load_settings(papermill_values)) == runs


def test_grid_values_stay_as_typed():
    grid = "{data: [2024_05], model.classes: [[01, no]], parts.rest: [null], seed: [010]}"
    (run,) = plan_runs(load_settings({}, parse_assignments([f"sweep.grid={grid}"])))
    assert (run.settings.data, run.settings.model.classes) == ("2024_05", ["01", "no"])
    assert (run.settings.parts.rest, run.settings.seed) == (None, 10)
    assert run.group == "data=2024_05, classes=[01, no], rest=null"


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({}, "no sweep.grid"),
        ({"grid": {"sed": [1]}}, "sed = 1"),
        ({"grid": {"fp": ["0.1", "1e-1"]}}, "lists one run twice"),
        ({"grid": {"seed": 1}, "detectors": "best"}, "'best'"),
    ],
)
def test_invalid_grid_raises_before_any_run(sweep, message):
    with pytest.raises(InputError, match=message):
        plan_runs(load_settings({"sweep": sweep}))


def test_processes_sharing_a_cache_compute_an_entry_once(tmp_path):
    script = tmp_path / "load_entry.py"
    script.write_text("""
import pathlib, sys, time, torch
from nbsupport.study.stages.cache import Cache
def compute_entry():
    print("computed")
    time.sleep(1)
    return torch.arange(10**6)
entry = Cache(pathlib.Path(sys.argv[1])).defer("entry", compute_entry).load()
assert entry.sum() == 499999500000
""")
    command = [sys.executable, script, tmp_path / "cache"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert sorted(process.communicate()[0] for process in processes) == ["", "computed\n"]
    assert [process.returncode for process in processes] == [0, 0]
