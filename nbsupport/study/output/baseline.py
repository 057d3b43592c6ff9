"""Comparing a run with a baseline run, on the same source images and under the same attacks."""

from pathlib import Path

import pandas as pd
from torch import Tensor

from nbsupport.errors import require
from nbsupport.evaluation.robustness import ROBUSTNESS_RATES, summarise_robustness
from nbsupport.study.config.settings import Settings
from nbsupport.study.output.metrics import Metric, read_table
from nbsupport.study.output.record import read_record
from nbsupport.study.output.saved import read_run_settings

# The settings that define the measurement. The network and the detectors may differ.
_SHARED_SETTINGS = ("fp", "eps", "engine", "attacks", "standard", "white_box")


def check_baseline(
    directory: Path, settings: Settings, dataset_hash: str, test_indices: Tensor
) -> None:
    """Raise `InputError` unless the run in `directory` measured the same thing."""
    require(
        directory.resolve() != settings.directory.resolve(),
        f"baseline = {directory} is this run's own directory. Give this run another name or --out.",
    )
    baseline_settings, record = read_run_settings(directory), read_record(directory) or {}
    for key in _SHARED_SETTINGS:
        require(
            getattr(baseline_settings, key) == getattr(settings, key),
            f"The setting `{key}` of the baseline {directory} differs from this run's, so their "
            "figures are not comparable. Run the baseline's weights again with this profile.",
        )
    scores_path = directory / "scores.parquet"
    require(scores_path.exists(), f"The baseline {directory} has no results yet.")
    rows = pd.read_parquet(scores_path, columns=["part", "suite", "source"])
    baseline_indices = rows.source[(rows.part == "test") & (rows.suite == "clean")]
    require(
        record.get("dataset") == dataset_hash
        and baseline_indices.tolist() == test_indices.tolist(),
        f"The baseline {directory} was measured on other test images. Run its weights again with "
        "this profile's data, seed and parts.",
    )


def _compute_robust_rate(metric: Metric, images: pd.DataFrame) -> float:
    if metric.qualifier is None:
        return metric.get_value(summarise_robustness(images))
    by_class = 100 * images.groupby(["detector", "label"])[[metric.column]].mean()
    return metric.get_value(by_class.reset_index())


def compute_paired_values(metric: Metric, directory: Path, baseline: Path) -> list[float]:
    """Return `metric` for the run in `directory` and for the `baseline`.

    Each network is attacked on the images that it classifies correctly, so a `robust_*` rate is
    computed again on those that both runs attacked.
    """
    directories = directory, baseline
    tables = [read_table(path, "by_image") for path in directories]
    if metric.column not in ROBUSTNESS_RATES or any(table.empty for table in tables):
        return [metric.get_value(read_table(path, metric.table.name)) for path in directories]
    tables = [
        table[table.detector == metric.owner].dropna(subset=metric.column) for table in tables
    ]
    shared_sources = set(tables[0].source) & set(tables[1].source)
    return [
        _compute_robust_rate(metric, table[table.source.isin(shared_sources)]) for table in tables
    ]
