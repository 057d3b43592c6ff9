"""Result tables with a row per class. All rates are weighted percentages, as deployed."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from nbsupport.detectors.calibration import Rule
from nbsupport.evaluation.intervals import (
    compute_binomial_interval,
    list_interval_columns,
    summarise_groups,
)
from nbsupport.evaluation.judge import Judge
from nbsupport.evaluation.robustness import (
    NO_DETECTOR,
    ROBUSTNESS_RATES,
    flag_by_detector,
    list_robustness_rates,
    select_budgeted_rows,
)

# Each rate's denominator. A `robust_*` rate has n_robust_*.
_COUNT_COLUMNS = {
    "accuracy": "n_clean",
    "fp_all": "n_clean",
    "fp_predicted": "n_predicted",
    "success": "n_attacked",
    "detection": "n_successful",
}
_ERROR_RATES = ("fp_all", "fp_predicted", "success")  # for these, higher is worse


def _get_count_column(rate: str) -> str:
    return _COUNT_COLUMNS.get(rate, f"n_{rate}")


def list_class_columns() -> list[str]:
    """List the numeric columns of `summarise_by_class`, other than `label`."""
    rates = [*_COUNT_COLUMNS, *ROBUSTNESS_RATES]
    counts = dict.fromkeys(map(_get_count_column, rates))
    return [*list_interval_columns(rates), *counts, "n_calibration"]


def summarise_by_class(
    judge: Judge, rules: Mapping[str, Rule], images: pd.DataFrame
) -> pd.DataFrame:
    """Compute one row per detector (and `NO_DETECTOR`) and class, with intervals and counts.

    `images` comes from `build_image_table`. A rate is NaN where the class has no image for it.

    - `accuracy` and `fp_all` cover the clean images of the class.
    - `fp_predicted` covers the clean images that are *predicted* as the class, and `n_calibration`
      counts the calibration images that are.
    - `success` is the percentage of its correctly classified images that some attack misclassifies
      within its budget, whether detected or not.
    - `detection` is pooled over the headline suite's successful examples of the class.
    """
    rows = judge.test.rows
    clean, successes = rows.iloc[judge.test.fp_all.rows], rows.iloc[judge.test.sae.rows]
    attacked = images[(images.detector == NO_DETECTOR) & images.evaded_oblivious.notna()]
    class_count = 1 + judge.table[["label", "predicted"]].to_numpy().max()
    labels = pd.RangeIndex(class_count, name="label")
    calibration_classes = judge.table.predicted[judge.table.part == "calibration"]

    def compute_columns(rate: str, sample: pd.DataFrame, flags: np.ndarray) -> dict[str, pd.Series]:
        table = summarise_groups(sample, flags, ["label"], rate).reindex(labels)
        columns = {column: table[column] for column in list_interval_columns([rate])}
        return columns | {_get_count_column(rate): table.row_count.fillna(0).astype(int)}

    network_columns = (
        compute_columns("accuracy", clean, clean.outcome == "correct")
        | compute_columns("success", attacked, attacked.evaded_oblivious)
        | {"n_calibration": np.bincount(calibration_classes, minlength=class_count)}
    )
    by_prediction, tables = clean.assign(label=clean.predicted), {}
    for name, flags in flag_by_detector(judge, rules).items():
        columns = (
            network_columns
            | compute_columns("fp_all", clean, flags[clean.index])
            | compute_columns("fp_predicted", by_prediction, flags[clean.index])
            | compute_columns("detection", successes, flags[successes.index])
        )
        for rate in list_robustness_rates(images):
            measured = images[(images.detector == name) & images[rate].notna()]
            columns |= compute_columns(rate, measured, measured[rate])
        tables[name] = pd.DataFrame(dict.fromkeys(list_class_columns()) | columns)
    return pd.concat(tables, names=["detector"]).reset_index()


def summarise_attacks_by_class(judge: Judge) -> pd.DataFrame:
    """Compute the `success` rate of each attack on each class that it attacked, at any norm."""
    test = judge.test
    keys = ["attack", "suite", "family", "label"]
    table = summarise_groups(
        test.rows[test.is_attack], test.is_successful[test.is_attack], keys, "success"
    )
    table = table.rename(columns={"row_count": "n_attacked", "flagged_count": "n_successful"})
    return table.reset_index().sort_values("label", kind="stable", ignore_index=True)


def summarise_evasions(
    judge: Judge, rules: Mapping[str, Rule], budgets: Mapping[str, float]
) -> pd.DataFrame:
    """Compute each detector's (and `NO_DETECTOR`'s) source-to-target matrix, in long form.

    `evaded` is the percentage of the attacked images of class `label` on which some attack, within
    its L2 budget in `budgets`, evades as class `predicted`. Pairs with no evasion have no row.
    """
    rows = select_budgeted_rows(judge, budgets)
    attacked_counts = rows.groupby("label").source.nunique()
    tables = {}
    for name, flags in flag_by_detector(judge, rules).items():
        evasions = rows[rows.is_adversarial & ~flags[rows.index]]
        table = (
            evasions.groupby(["label", "predicted"]).source.nunique().reset_index(name="n_evaded")
        )
        # Weights are constant within a class, so these are plain counts.
        table["n_attacked"] = table.label.map(attacked_counts)
        fraction = table.n_evaded / table.n_attacked
        tables[name] = table.assign(
            **compute_binomial_interval("evaded", fraction, table.n_attacked)
        )
    return pd.concat(tables, names=["detector"]).reset_index("detector").reset_index(drop=True)


def find_weakest_class(by_class: pd.DataFrame, detector: str, column: str) -> pd.Series | None:
    """Find the row of `by_class` with `detector`'s worst `column`, or None if no class has one.

    The worst is the highest false-positive or attack success rate, and otherwise the lowest value.
    Classes with no image for `column` are ignored.
    """
    values = by_class.loc[by_class.detector == detector].dropna(subset=column)
    if values.empty:
        return None
    is_error_rate = column in list_interval_columns(_ERROR_RATES)
    return values.iloc[values[column].argmax() if is_error_rate else values[column].argmin()]
