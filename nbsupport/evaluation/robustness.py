"""The worst case for each test image, and the robust accuracies that derive from it.

`robust_certified` is proven. The others are empirical: an image counts as robust if none of the
attacks that were run evades on it.
"""

from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from nbsupport.detectors.calibration import Rule
from nbsupport.errors import require
from nbsupport.evaluation.intervals import list_interval_columns
from nbsupport.evaluation.judge import Judge
from nbsupport.evaluation.rates import Rate

NO_DETECTOR = "cnn_only"  # the network alone, which flags nothing
ROBUSTNESS_RATES = ["robust_oblivious", "robust_adaptive", "robust_certified"]
_NORM_TOLERANCE = 1e-5  # relative and absolute: the norms were computed in float32


def list_robustness_columns() -> list[str]:
    """List the columns that `add_robustness` adds."""
    return [*list_interval_columns(ROBUSTNESS_RATES), *(f"n_{name}" for name in ROBUSTNESS_RATES)]


def is_within_budget(norms: pd.Series, budgets: pd.Series | float) -> pd.Series:
    """Test `norms` against `budgets`. Even a missing norm is within an infinite budget."""
    require(
        not (norms.isna() & np.isfinite(budgets)).any(),
        f"A perturbation budget needs the column {norms.name!r} in the table of scores, but it is "
        "missing or NaN for some attacked images. Run the study again to record it.",
    )
    return norms.fillna(np.inf) <= budgets * (1 + _NORM_TOLERANCE) + _NORM_TOLERANCE


def select_budgeted_rows(judge: Judge, budgets: Mapping[str, float]) -> pd.DataFrame:
    """Select the test rows of the attacks in `budgets`, which maps each to its maximum L2 norm.

    The added column `is_adversarial` marks the successful examples within their budget.
    """
    test = judge.test
    rows = test.rows[test.is_attack & test.rows.attack.isin(list(budgets))]
    is_allowed = is_within_budget(rows.l2, rows.attack.map(dict(budgets)).astype(float))
    return rows.assign(is_adversarial=test.is_successful[rows.index] & is_allowed)


def flag_by_detector(judge: Judge, rules: Mapping[str, Rule]) -> dict[str, np.ndarray]:
    """Compute the deployed decisions on the test rows for `NO_DETECTOR` and each of `rules`."""
    flags = {name: judge.flag_test_rows(rule) for name, rule in rules.items()}
    return {NO_DETECTOR: np.zeros(len(judge.test.rows), bool)} | flags


def _find_adaptive_evasions(
    judge: Judge, name: str, flags: np.ndarray, minimal_epsilons: pd.DataFrame, eps: float
) -> pd.Series:
    """Test whether any attack within `eps` evades `name`, for each adaptively attacked source."""
    sample = minimal_epsilons.source[minimal_epsilons.against == name].unique()
    # An example that evades any detector is also misclassified by the network alone.
    attempts = minimal_epsilons[(minimal_epsilons.against == name) | (name == NO_DETECTOR)]
    adaptive_sources = attempts.source[is_within_budget(attempts.levels / 255, eps)]
    evasions = judge.test.rows[judge.test.is_successful & ~flags]
    oblivious_sources = evasions.source[is_within_budget(evasions.linf, eps)]
    return pd.Series(np.isin(sample, np.r_[adaptive_sources, oblivious_sources]), sample)


def build_image_table(
    judge: Judge,
    rules: Mapping[str, Rule],
    *,
    budgets: Mapping[str, float],
    eps: float,
    oblivious_sources: Collection[int] | None = None,
    minimal_epsilons: pd.DataFrame | None = None,
    certified_levels: Mapping[str, pd.Series] | None = None,
) -> pd.DataFrame:
    """Build one row per detector (and `NO_DETECTOR`) and correctly classified test image.

    Parameters
    ----------
    judge, rules
        The table of scores, and each detector's deployed rule.
    budgets
        The maximum L2 norm, or inf, of each attack that counts towards `evaded_oblivious`.
    eps
        The L∞ budget of `evaded_adaptive`. Every attack's examples within it count.
    oblivious_sources
        The images that `evaded_oblivious` covers, if some attacks ran on these only.
    minimal_epsilons
        For a sample of the images, the smallest L∞ norm in steps of 1/255 (`levels`, or inf) at
        which an adaptive attack on `source` evaded the detector `against`.
    certified_levels
        For each detector that has them, its certified radii in steps of 1/255, indexed by source.

    Returns
    -------
    pandas.DataFrame
        `detector`, `source`, `label`, `weight`, `flagged` (when clean), `evaded_oblivious`,
        `evaded_adaptive`, and `robust_oblivious` and `robust_adaptive`: neither flagged nor evaded.
        These four are 0 or 1, or NaN where no such attack was run on the image. Then
        `certified_levels`, and `robust_certified`: 1 if that radius is at least `eps`, else 0.
    """
    rows = judge.test.rows
    images = rows[(rows.part == "test") & (rows.suite == "clean") & (rows.outcome == "correct")]
    # Clean rows are weighted together with the rest split, and attacked rows as the test split.
    attacked_weights = rows[judge.test.is_attack].groupby("source").weight.first()
    weights = images.source.map(attacked_weights).fillna(images.weight)
    budgeted = select_budgeted_rows(judge, budgets)
    if oblivious_sources is not None:
        budgeted = budgeted[budgeted.source.isin(oblivious_sources)]
    tables = []
    for name, flags in flag_by_detector(judge, rules).items():
        is_evasion = budgeted.is_adversarial & ~flags[budgeted.index]
        evaded = {"oblivious": is_evasion.groupby(budgeted.source).any(), "adaptive": pd.Series()}
        if minimal_epsilons is not None:
            evaded["adaptive"] = _find_adaptive_evasions(judge, name, flags, minimal_epsilons, eps)
        table = images[["source", "label"]].assign(weight=weights, flagged=flags[images.index])
        table.insert(0, "detector", name)
        for attacker, is_evaded in evaded.items():
            table[f"evaded_{attacker}"] = images.source.map(is_evaded.astype(float))
        for attacker in evaded:
            table[f"robust_{attacker}"] = (1 - table[f"evaded_{attacker}"]) * ~table.flagged
        levels = images.source.map((certified_levels or {}).get(name, {})).fillna(0)
        table["certified_levels"] = levels.astype(int) * ~table.flagged
        table["robust_certified"] = 1.0 * (table.certified_levels / 255 >= eps * (1 - 1e-9))
        tables.append(table)
    return pd.concat(tables, ignore_index=True)


def list_robustness_rates(images: pd.DataFrame) -> list[str]:
    """List the `robust_*` columns of an image table. Each of them is summarised."""
    return [column for column in images if column.startswith("robust_")]


def summarise_robustness(images: pd.DataFrame) -> pd.DataFrame:
    """Compute each detector's `robust_*` rates, with intervals and counts."""
    records = []
    for name, group in images.groupby("detector", sort=False):
        record = {"detector": name}
        for column in list_robustness_rates(images):
            is_measured = group[column].notna()
            # Post-stratify: a sample of the images need not have the class frequencies of all.
            class_weights = group.weight.groupby(group.label).transform("sum")
            measured_weights = (group.weight * is_measured).groupby(group.label).transform("sum")
            weights = group.weight * (class_weights / measured_weights)
            rate = Rate(group.assign(weight=weights), is_measured)
            record |= rate.summarise_flags(group[column].to_numpy() == 1, column)
            record[f"n_{column}"] = len(rate.rows)
        records.append(record)
    return pd.DataFrame(records)


def add_robustness(summary: pd.DataFrame, images: pd.DataFrame) -> pd.DataFrame:
    """Return `summary` with the `robust_*` rates of `images`, from `build_image_table`."""
    return summary.merge(summarise_robustness(images), how="left", on="detector")


def summarise_network(judge: Judge, images: pd.DataFrame) -> pd.DataFrame:
    """Compute one row for `NO_DETECTOR`: its `accuracy` on clean images, and `robust_*` rates."""
    clean, is_correct = judge.test.fp_all, (judge.test.rows.outcome == "correct").to_numpy()
    record = {"detector": NO_DETECTOR} | clean.summarise_flags(is_correct, "accuracy")
    table = pd.DataFrame([record | {"n_clean": len(clean.rows)}])
    return add_robustness(table, images[images.detector == NO_DETECTOR])
