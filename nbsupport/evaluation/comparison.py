"""Comparisons: between detectors, between a rule and its ablations, and between seeds."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.stats import t

from nbsupport.detectors.calibration import Rule
from nbsupport.evaluation.intervals import (
    TAIL_PROBABILITY,
    build_interval_columns,
    estimate_median,
    list_interval_columns,
)
from nbsupport.evaluation.judge import EvaluationSplit, Judge
from nbsupport.evaluation.rates import Rate, get_weights
from nbsupport.evaluation.robustness import is_within_budget

MAX_LEVEL = 256  # an image with no evading example counts as one step past the 8-bit range


def _get_suite_rates(split: EvaluationSplit) -> dict[str, Rate]:
    """Return the detection rate of each attack suite that has a successful example in `split`."""
    rates = {suite: split.get_detection_rate(suite) for suite in split.attack_suites}
    return {suite: rate for suite, rate in rates.items() if rate.families}


def compare_with_best_baseline(judge: Judge, rules: Mapping[str, Rule], name: str) -> pd.DataFrame:
    """Compare the deployed false-negative rates of `name` and the best other detector, by suite.

    The baseline is selected on the test split itself, which can only favour it. `lead` is the
    difference between the means over families, and `lead_pooled` that between the pooled rates.
    Their intervals are paired. The table is empty if `rules` has no other detector.
    """
    test, records = judge.test, []
    baselines = {other: judge.flag_test_rows(rule) for other, rule in rules.items()}
    flags = baselines.pop(name)
    for suite, rate in _get_suite_rates(test).items() if baselines else ():
        baseline, baseline_flags = max(baselines.items(), key=lambda item: rate(item[1]))
        pooled = test.get_detection_rate(suite, pooled=True)
        lead = (rate.estimate_rate(flags) - rate.estimate_rate(baseline_flags)).build_columns(
            "lead"
        )
        result = "ahead" if lead["lead_low"] > 0 else "behind" if lead["lead_high"] < 0 else "level"
        records.append(
            {"suite": suite, "target_fp": 100 * judge.fp, "rival": baseline, "verdict": result}
            | {"misses": rate(~flags), "rival_misses": rate(~baseline_flags)}
            | lead
            | (pooled.estimate_rate(flags) - pooled.estimate_rate(baseline_flags)).build_columns(
                "lead_pooled"
            )
            | {"fp_all": test.fp_all(flags), "rival_fp_all": test.fp_all(baseline_flags)}
            | {"n_successful": len(rate.rows)}
        )
    return pd.DataFrame(records)


def compute_tuning_false_negatives(judge: Judge, rule: Rule) -> dict[str, float]:
    """Compute each suite's false-negative rate on the tuning split, in percent, as deployed."""
    flags = judge.compute_flags(rule, judge.tuning.signals, "deployed")
    return {suite: rate(~flags) for suite, rate in _get_suite_rates(judge.tuning).items()}


def compute_ablation(judge: Judge, rule: Rule) -> pd.DataFrame:
    """Compute false-negative rates on the tuning split without each member, and with it alone."""
    names = {member: str(member).rpartition("/")[2] for member in rule.members}
    variants = {"all": rule, "smallest p-value": Rule(rule.members)}
    for member, name in names.items():
        remaining = tuple(other for other in rule.members if other != member)
        variants[f"without {name}"] = replace(rule, members=remaining)
    variants |= {f"{name} alone": Rule((member,)) for member, name in names.items()}
    records = [
        {"signals": name} | compute_tuning_false_negatives(judge, variant)
        for name, variant in variants.items()
    ]
    return pd.DataFrame(records)


def summarise_minimal_epsilons(
    attempts: pd.DataFrame, no_detector: str, radii: Mapping[str, float]
) -> pd.DataFrame:
    """Summarise each image's minimal ε over all attackers, in steps of 1/255.

    `attempts` has the columns `against`, `source`, `levels` and optionally `weight`. `extra` is the
    median minus that of `no_detector`, with a paired interval (NaN in that row). Each of `radii`
    gets a column: the percentage of images that are misclassified and undetected within that ε.
    """
    minimal_levels = attempts.pivot_table("levels", "source", "against", "min", sort=False)
    minimal_levels = minimal_levels.clip(upper=MAX_LEVEL)
    images = attempts.drop_duplicates("source").set_index("source").loc[minimal_levels.index]
    images = images.reset_index()
    medians = {
        name: estimate_median(levels.to_numpy(), get_weights(images), MAX_LEVEL)
        for name, levels in minimal_levels.items()
    }
    records = []
    for name, levels in minimal_levels.items():
        rate = Rate(images, levels.notna())
        record = {"against": name, "images": len(rate.rows)}
        record["mean"] = np.average(levels.dropna(), weights=rate.weights)
        record |= medians[name].build_columns("median")
        extra = (medians[name] - medians[no_detector]).build_columns("extra")
        record |= dict.fromkeys(extra, np.nan) if name == no_detector else extra
        for column, eps in {**radii, "unbounded": 1}.items():
            is_evaded = is_within_budget(levels.fillna(np.inf) / 255, eps)
            record |= rate.summarise_flags(is_evaded.to_numpy(), column)
        records.append(record)
    return pd.DataFrame(records)


def summarise_over_seeds(runs: pd.DataFrame) -> pd.DataFrame:
    """Average every rate of the summaries in `runs` by `group` and `detector`.

    The interval is Student's, widened to the mean of the runs' own intervals: seeds can agree
    exactly, and they share test images, so their spread alone misses the sampling error.
    """
    groups = runs.groupby(["group", "detector"], sort=False)
    columns: dict[str, np.ndarray] = {}
    for name in (name for name in runs if f"{name}_low" in runs):
        mean, low, high = (groups[column].mean() for column in list_interval_columns([name]))
        half_width = groups[name].sem() * t.ppf(1 - TAIL_PROBABILITY, groups[name].count() - 1)
        low, high = np.fmin(low, mean - half_width), np.fmax(high, mean + half_width)
        columns |= build_interval_columns(name, mean, low.clip(0, 100), high.clip(0, 100))
    sizes = groups.size()
    return pd.DataFrame({"seeds": sizes} | columns, sizes.index).reset_index()
