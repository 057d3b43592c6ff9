"""The bounds that a profile's `expect` sets on a run's figures, for use in CI."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from torch import Tensor

from nbsupport.errors import require
from nbsupport.study.config.paths import get_working_directory
from nbsupport.study.config.settings import Bounds, Settings
from nbsupport.study.output.baseline import check_baseline, compute_paired_values
from nbsupport.study.output.metrics import WEAKEST, Metric, TableSchema, parse_metric, read_table

# Every other column is a percentage or a count, for which a minimum under 1 is a mistake.
_NORM_COLUMNS = ("l2", "linf", "relative_l2", "ms_an_image", "forward_passes", "extra")


class ExpectationError(AssertionError):
    """A figure of the run is outside a bound of `expect`."""


@dataclass(frozen=True)
class Expectation:
    metric: Metric
    bounds: Bounds


@dataclass(frozen=True)
class Outcome:
    """Whether one bound is met, and a sentence with its figure."""

    is_met: bool
    description: str


def _parse_expectations(settings: Settings, schemas: Sequence[TableSchema]) -> list[Expectation]:
    """Validate a profile's `expect` against the tables that the run can write."""
    expectations = []
    for owner, entries in settings.expect.items():
        for key, bounds in entries.items():
            metric = parse_metric(owner, key, schemas)
            # A fraction in place of a percentage would always pass.
            is_fraction = 0 < (bounds.min or 0) < 1 and not metric.column.startswith(_NORM_COLUMNS)
            require(
                bounds != Bounds() and not is_fraction,
                f"expect.{metric} needs a min, max, max_drop or max_rise, in percent: 90 for 90%.",
            )
            require(
                settings.baseline or (bounds.max_drop, bounds.max_rise) == (None, None),
                f"expect.{metric} compares with a baseline: set `baseline` to a run's directory.",
            )
            expectations.append(Expectation(metric, bounds))
    return expectations


def _check_limits(name: str, value: float, bounds: Bounds) -> Iterator[Outcome]:
    if bounds.min is not None:
        relation = "under" if value < bounds.min else "meeting"
        yield Outcome(
            value >= bounds.min, f"{name} is {value:g}, {relation} its min of {bounds.min:g}."
        )
    if bounds.max is not None:
        relation = "over" if value > bounds.max else "meeting"
        yield Outcome(
            value <= bounds.max, f"{name} is {value:g}, {relation} its max of {bounds.max:g}."
        )


def _check_changes(name: str, value: float, baseline: float, bounds: Bounds) -> Iterator[Outcome]:
    changes = {"max_drop": baseline - value, "max_rise": value - baseline}
    for key, change in changes.items():
        if (limit := getattr(bounds, key)) is None:
            continue
        if math.isnan(change):
            yield Outcome(
                False,
                f"{name} was not measured on the same images in the baseline, so it misses its "
                f"{key} of {limit:g}.",
            )
            continue
        is_met = change <= limit + 1e-6  # the tables have six digits
        yield Outcome(
            is_met,
            f"{name} is {value:g} against the baseline's {baseline:g} on the same images, "
            f"{'within' if is_met else 'past'} its {key} of {limit:g}.",
        )


def _evaluate_expectation(
    expectation: Expectation, directory: Path, baseline: Path | None
) -> list[Outcome]:
    """Check one figure of the run in `directory`. One that was not measured meets no bound."""
    metric, bounds = expectation.metric, expectation.bounds
    row = metric.select_row(read_table(directory, metric.table.name))
    if row is None or math.isnan(row[metric.column]):
        return [
            Outcome(False, f"{metric} was not measured, so it misses its {key} of {limit:g}.")
            for key, limit in bounds.model_dump(exclude_none=True).items()
        ]
    name = f"{metric} ({row['class']})" if metric.qualifier == WEAKEST else str(metric)
    outcomes = list(_check_limits(name, row[metric.column], bounds))
    if baseline is not None and (bounds.max_drop, bounds.max_rise) != (None, None):
        value, baseline_value = compute_paired_values(metric, directory, baseline)
        outcomes += _check_changes(str(metric), value, baseline_value, bounds)
    return outcomes


def describe_failures(outcomes: Sequence[Outcome]) -> str | None:
    """Return a message that names each missed bound, or None if all are met."""
    failures = [outcome.description for outcome in outcomes if not outcome.is_met]
    return (
        "\n  ".join(["The run misses what the profile expects:", *failures]) if failures else None
    )


def _is_saved(metric: Metric, saved_tables: Mapping[str, pd.DataFrame]) -> bool:
    """Return whether a notebook that saved these tables is one that measures `metric`."""
    table = saved_tables.get(metric.table.name)
    is_pending = "robust_adaptive" in metric.column and "white_box_attempts" not in saved_tables
    return (
        table is not None
        and not is_pending
        and metric.owner in set(table[metric.table.owner_column])
    )


class Gate:
    """A profile's expectations. Creating it validates them, and the baseline."""

    def __init__(
        self,
        settings: Settings,
        schemas: Sequence[TableSchema],
        dataset_hash: str,
        test_indices: Tensor,
    ) -> None:
        self._expectations = _parse_expectations(settings, schemas)
        self._baseline = (
            settings.baseline and get_working_directory() / settings.baseline.expanduser()
        )
        if self._baseline is not None:
            check_baseline(self._baseline, settings, dataset_hash, test_indices)

    def evaluate_run(self, directory: Path) -> list[Outcome]:
        """Check every bound on the finished run in `directory`."""
        return [
            outcome
            for expectation in self._expectations
            for outcome in _evaluate_expectation(expectation, directory, self._baseline)
        ]

    def check_saved_tables(self, directory: Path, saved_tables: Mapping[str, pd.DataFrame]) -> None:
        """Print the bounds on one notebook's figures, and raise `ExpectationError` on a miss."""
        outcomes = []
        for expectation in self._expectations:
            if _is_saved(expectation.metric, saved_tables):
                outcomes += _evaluate_expectation(expectation, directory, self._baseline)
            else:
                print(f"{expectation.metric} is not checked: this notebook does not measure it.")
        for outcome in outcomes:
            print(outcome.description)
        if message := describe_failures(outcomes):
            raise ExpectationError(message)
