"""The worst case of each deployed detector, from the tables that a run has saved."""

from typing import Any

import numpy as np
import pandas as pd

from nbsupport.evaluation.rates import Rate
from nbsupport.explorer.run_data import RunData
from nbsupport.study.output.metrics import read_table

_COLUMNS = ["robust_certified", "n_robust_certified", "robust_adaptive", "n_robust_adaptive"]


def _compute_curve(images: pd.DataFrame) -> list[float]:
    """Return the percentage of `images` that is certified to at least 1/255, 2/255 and so on."""
    rate, radii = Rate(images, np.ones(len(images), bool)), images.certified_levels.to_numpy()
    return [round(rate(radii >= level), 1) for level in range(1, radii.max() + 2)]


def describe_worst_case(run: RunData) -> dict[str, Any] | None:
    """Return the robust accuracies and certified radii, of all classes and of each, if saved."""
    tables = [read_table(run.study.directory, name) for name in ("summary", "by_class", "by_image")]
    if any(table.empty for table in tables) or "certified_levels" not in tables[-1]:
        return None
    summary, by_class, images = (table[table.detector.isin(run.detectors)] for table in tables)
    rates = pd.concat([summary.assign(label="all"), by_class[by_class.n_robust_certified > 0]])
    rates = rates.set_index(["label", "detector"])[_COLUMNS].round(1).astype(object)
    classes: dict[str, list[dict[str, Any]]] = {}
    images = images.groupby("detector").filter(lambda rows: rows.certified_levels.any())
    groups = pd.concat([images.assign(label="all"), images]).groupby(["label", "detector"])
    curves = {key: _compute_curve(rows) for key, rows in groups}
    for (label, detector), row in rates.where(rates.notna(), None).to_dict("index").items():
        record = {"detector": detector, "curve": curves.get((label, detector))}
        classes.setdefault(str(label), []).append(record | row)
    radii = {
        name: dict(zip(rows.source, rows.certified_levels, strict=True))
        for name, rows in images.groupby("detector")
    }
    return {"levels": round(255 * run.study.settings.eps, 2), "classes": classes, "radii": radii}
