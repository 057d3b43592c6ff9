"""A grid of runs on Dask, and their means over the seeds."""

import json
import re
import sys
import threading
from contextlib import AbstractContextManager, chdir, redirect_stderr
from dataclasses import dataclass
from functools import partial
from io import StringIO
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from filelock import FileLock, Timeout
from threadpoolctl import threadpool_limits

from nbsupport.detectors.registry import DEFAULT_DETECTOR
from nbsupport.errors import InputError, get_choice, require
from nbsupport.evaluation.comparison import summarise_over_seeds
from nbsupport.storage import compute_hash
from nbsupport.study.commands.cluster import compute_worker_count, connect_client, run_tasks
from nbsupport.study.config.paths import get_working_directory
from nbsupport.study.config.profiles import load_settings
from nbsupport.study.config.settings import Settings
from nbsupport.study.output.expectations import Outcome
from nbsupport.study.output.metrics import read_table
from nbsupport.study.output.sweep_results import PAGE_FILE, RunResult, join_summaries, record_sweep
from nbsupport.study.output.tables import escape_cell
from nbsupport.study.stages.fitting import LOW_FPR_DETECTOR
from nbsupport.study.study import Study

_NUMBER_OR_CONSTANT = r"(?i)[-+.\d][-+.\d_e/ ]*|true|false|yes|no|on|off|null|~"
_PROCESS_LOCK = threading.Lock()  # seeds and the working directory are process-wide state
_RunOutput = tuple[pd.DataFrame, list[Outcome]]  # its summary by detector, and its bounds


@dataclass(frozen=True)
class SweepRun:
    """One combination of the grid's values. Runs of one `group` differ only in their seed."""

    group: str
    settings: Settings

    @property
    def label(self) -> str:
        return f"{self.group}, seed {self.settings.seed}"


def _format_value(value: Any) -> str:
    """Return a value of the grid as it was typed."""
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def _format_label(key: str, value: Any) -> str:
    """Return `width=8` for the key `model.width`. A name such as `mnist` needs no key."""
    if isinstance(value, dict):
        return " ".join(_format_label(*item) for item in value.items())
    if isinstance(value, str) and not re.fullmatch(_NUMBER_OR_CONSTANT, value):
        return value
    return f"{key.rpartition('.')[2]}={_format_value(value)}"


def plan_runs(base: Settings) -> list[SweepRun]:
    """Return a run for each combination in `base.sweep.grid`, with its own output directory."""
    grid, runs = base.sweep.grid, dict[str, SweepRun]()
    require(grid, "This profile has no sweep.grid, such as {seed: [0, 1, 2]}.")
    shared_values = base.model_dump(exclude={"sweep": {"grid"}})
    for values in product(*grid.values()):
        overrides = dict(zip(grid, values, strict=True))
        labels = [_format_label(key, value) for key, value in overrides.items() if key != "seed"]
        settings = load_settings(shared_values, overrides)
        # Named after its settings, so that a larger grid reuses the runs of a smaller one.
        name = f"seed{settings.seed}-{compute_hash(settings.dump_result_settings())[:10]}"
        settings = settings.model_copy(update={"out": base.directory / name})
        run = SweepRun(", ".join(labels) or base.name, settings)
        if name in runs:
            raise InputError(
                f"sweep.grid lists one run twice, as ({runs[name].label}) and ({run.label}). "
                "Its values must differ in a setting that affects the results."
            )
        runs[name] = run
    detectors = Study(next(iter(runs.values())).settings).fitting.specs
    for name in base.sweep.detectors:
        get_choice(detectors, name, "detector in sweep.detectors named")
    return list(runs.values())


def execute_run(values: dict[str, Any], working_directory: Path, thread_count: int) -> _RunOutput:
    """Run the study with the settings `values` in a worker."""
    with (
        _PROCESS_LOCK,
        chdir(working_directory),
        threadpool_limits(thread_count),  # fixed, since it determines the last bits of a sum
        redirect_stderr(StringIO()),  # several workers' progress bars would interleave
    ):
        torch.set_num_threads(thread_count)
        study = Study(values)
        study.validate_inputs(["04"])
        with study.claim_directory():
            tuning = study.scores.tune_detectors(study.settings.sweep.detectors or None)
            study.save_results(tuning)
            summary = read_table(study.directory, "summary")
            outcomes = study.gate.evaluate_run(study.directory)
    # The file also keeps the detectors of earlier sweeps.
    names = [*tuning.rules, *([LOW_FPR_DETECTOR] if DEFAULT_DETECTOR in tuning.rules else [])]
    return summary[summary.detector.isin(names)], outcomes


def _lock_directory(output_directory: Path) -> AbstractContextManager[Any]:
    try:
        return FileLock(output_directory / ".sweep.lock", timeout=1).acquire()
    except Timeout:
        raise InputError(
            f"Another sweep is in progress in {output_directory}. Wait for it, or choose another "
            "directory with --out."
        ) from None


def _describe_outcome(run: SweepRun, outcome: _RunOutput | BaseException) -> RunResult:
    if isinstance(outcome, BaseException):
        return RunResult(run.label, error=f"{type(outcome).__name__}: {outcome}")
    summary, outcomes = outcome
    summary = summary.assign(
        group=escape_cell(run.group), seed=run.settings.seed, run=run.settings.directory.name
    )
    return RunResult(run.label, outcomes=outcomes, summary=summary)


def run_sweep(
    base: Settings, scheduler: str | None, worker_count: int | None, thread_count: int
) -> tuple[pd.DataFrame, list[str]]:
    """Execute the grid of `base` on the Dask `scheduler`, or on `worker_count` local workers.

    Returns the table of means, and a message for each failed run and each failed `expect` bound.
    """
    runs, working_directory = plan_runs(base), get_working_directory()
    tasks = [
        partial(execute_run, run.settings.model_dump(mode="json"), working_directory, thread_count)
        for run in runs
    ]
    worker_count = min(len(runs), worker_count or compute_worker_count(thread_count))
    results = [RunResult(run.label) for run in runs]
    with (
        _lock_directory(base.directory),
        connect_client(scheduler, worker_count) as client,
        record_sweep(base, results),
    ):
        for count, (index, outcome) in enumerate(run_tasks(client, tasks), 1):
            results[index] = result = _describe_outcome(runs[index], outcome)
            state = "failed" if result.error else "done"
            print(f"[{count}/{len(runs)}] {result.label}: {state}", file=sys.stderr, flush=True)
    failures = [f"{result.label}: {text}" for result in results for text in result.list_failures()]
    summaries = join_summaries(results)
    require(
        len(summaries),
        "\n".join([f"Every run failed. See {base.directory / PAGE_FILE}.", *failures]),
    )
    return summarise_over_seeds(summaries), failures
