"""A sweep's own files: the runs' summaries, their means over the seeds, and sweep.html."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from nbsupport.evaluation.comparison import summarise_over_seeds
from nbsupport.figures.charts import plot_intervals
from nbsupport.figures.text import format_rates
from nbsupport.figures.theme import CONFIG, use_theme
from nbsupport.storage import compute_hash, write_atomically
from nbsupport.study.config.settings import Settings
from nbsupport.study.output.expectations import Outcome
from nbsupport.study.output.headline import describe_columns
from nbsupport.study.output.pages import Notice, Table, format_count, write_page

PAGE_FILE = "sweep.html"
_TABLE_FILES = ("sweep.csv", "sweep_runs.csv")


@dataclass(frozen=True)
class RunResult:
    """A run that has neither a `summary` nor an `error` has not finished."""

    label: str
    summary: pd.DataFrame | None = None
    outcomes: Sequence[Outcome] = ()
    error: str | None = None

    def list_failures(self) -> list[str]:
        missed = [outcome.description for outcome in self.outcomes if not outcome.is_met]
        return [self.error] if self.error else missed


def join_summaries(results: Sequence[RunResult]) -> pd.DataFrame:
    summaries = [result.summary for result in results if result.summary is not None]
    return pd.concat(summaries) if summaries else pd.DataFrame()


def _list_notices(results: Sequence[RunResult]) -> list[Notice]:
    total = format_count(len(results), "run")
    failed_count = sum(bool(result.error) for result in results)
    done_count = sum(result.summary is not None for result in results)
    missed_count = sum(bool(result.list_failures()) for result in results) - failed_count
    notices = []
    if failed_count + done_count < len(results):
        text = "The sweep is still running, or it was stopped: then the same command resumes it."
        notices.append(Notice("error", f"Unfinished: {done_count} of {total} done", text))
    if failed_count:
        text = "The means leave them out." if done_count else "There are no results."
        notices.append(Notice("error", f"{failed_count} of {total} failed", text))
    if missed_count:
        text = "They count in the means."
        notices.append(Notice("error", f"{missed_count} of {total} missed a bound", text))
    text = " Every bound of expect is met." if any(result.outcomes for result in results) else ""
    return notices or [Notice("success", "Complete", f"{done_count} of {total} finished.{text}")]


def _describe_seeds(seed_counts: pd.Series) -> str:
    if seed_counts.max() == 1:
        return "One seed, so the error bars cover only the sampling of test images, not the seed."
    counts = " to ".join(map(str, sorted({seed_counts.min(), seed_counts.max()})))
    exception = " With one seed, they cover only the sampling of test images."
    return f"Means over {counts} seeds, with 95% intervals." + exception * (1 in set(seed_counts))


def _plot_detection_rates(means: pd.DataFrame) -> dict[str, Any] | None:
    if means.sae_all.isna().all():
        return None
    use_theme()
    titles = "successful attacks detected (%)", "Detection rate as deployed (sae_all)"
    figure = plot_intervals(means, "sae_all", "detector", "group", *titles)
    return json.loads(figure.to_json()) | {"config": CONFIG}


def _build_tables(means: pd.DataFrame) -> dict[str, Table]:
    tables = {}
    for group, rows in means.groupby("group", sort=False):
        legend = describe_columns(rows)
        order = rows.sort_values("sae_all", ascending=False, kind="stable")
        cells = format_rates(order.drop(columns="group"), list(legend)[1:]).rename_axis("detector")
        caption = f"Percentages, sorted by sae_all. {_describe_seeds(rows.seeds)}"
        title = f"{group} ({format_count(rows.seeds.max(), 'seed')})"
        tables[title] = Table(cells, caption, legend)
    return tables


def _write_results(settings: Settings, results: Sequence[RunResult]) -> None:
    context: dict[str, Any] = {"tables": {}}
    if len(summaries := join_summaries(results)):
        means = summarise_over_seeds(summaries)
        for name, table in zip(_TABLE_FILES, (means, summaries), strict=True):
            text = table.to_csv(index=False, float_format="%.6g")
            write_atomically(settings.directory / name, text)
        context = {
            "tables": _build_tables(means),
            "legend": describe_columns(means),
            "figure": _plot_detection_rates(means),
            "has_missing_rates": summaries.sae_all.isna().any(),
            "seed_description": _describe_seeds(means.seeds),
        }
    context |= {"name": settings.name, "notices": _list_notices(results), "results": results}
    write_page(settings.directory / PAGE_FILE, **context)


def _hash_tables(directory: Path) -> str | None:
    paths = [directory / name for name in _TABLE_FILES]
    contents = [path.read_bytes().decode("latin-1") for path in paths if path.exists()]
    return compute_hash(contents)[:8] if contents else None


@contextmanager
def record_sweep(settings: Settings, results: Sequence[RunResult]) -> Iterator[None]:
    """Write the sweep's files before and after the block, which updates `results` in place.

    Earlier files are renamed first, so that a killed sweep cannot pass them off as its own. They
    are deleted only if the new tables equal them.
    """
    directory, earlier_paths = settings.directory, []
    if earlier_hash := _hash_tables(directory):
        paths = filter(Path.exists, (directory / name for name in (PAGE_FILE, *_TABLE_FILES)))
        earlier_paths = [
            path.replace(path.with_stem(f"{path.stem}-{earlier_hash}")) for path in paths
        ]
    _write_results(settings, results)
    try:
        yield
    finally:
        _write_results(settings, results)
        is_unchanged = _hash_tables(directory) == earlier_hash
        for path in earlier_paths:
            if is_unchanged:
                path.unlink()
            else:
                print(f"Kept a file of the earlier sweep as {path}.", file=sys.stderr)
