"""Result tables with a row per attack or attack family. All rates are weighted percentages."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from nbsupport.detectors.calibration import Rule
from nbsupport.evaluation.judge import Judge
from nbsupport.evaluation.rates import Rate, compute_precision_recall_f1, get_weights

NORM_COLUMNS = ["l0", "l2", "linf", "relative_l2"]
OUTCOMES = ("successful", "failed", "unchanged")


def summarise_attacks(rows: pd.DataFrame, seconds: Mapping[str, float]) -> pd.DataFrame:
    """Compute each attack's success rate, and the mean perturbation norms of its successes."""
    records = []
    for attack, group in rows.groupby("attack", sort=False):
        first, is_successful = group.iloc[0], (group.outcome == "successful").to_numpy()
        rate, successes = Rate(group, np.ones(len(group), bool)), group[is_successful]
        is_hit = (group.predicted == group.target).to_numpy()
        weights = get_weights(successes)
        mean_norms = successes[NORM_COLUMNS].mul(weights / weights.sum(), axis=0).sum(min_count=1)
        records.append(
            {"attack": attack}
            | rate.summarise_flags(is_successful, "success")
            | {"suite": first.suite, "family": first.family, "images": len(group)}
            | {outcome: (group.outcome == outcome).sum() for outcome in OUTCOMES}
            | {"hit": rate(is_hit) if first.target >= 0 else np.nan}
            | mean_norms.to_dict()
            | {"seconds": seconds[str(attack)]}
        )
    return pd.DataFrame(records)


def summarise_by_family(judge: Judge, rules: Mapping[str, Rule]) -> pd.DataFrame:
    """Compute each detector's deployed `sae_all` by suite and family, as a mean over variants."""
    test, records = judge.test, []
    rates = {
        key: Rate(test.rows, test.rows.index.isin(group.index) & test.is_successful, by_family=True)
        for key, group in test.rows[test.is_attack].groupby(["suite", "family"], sort=False)
    }
    for name, rule in rules.items():
        flags = judge.flag_test_rows(rule)
        for (suite, family), rate in rates.items():
            records.append(
                {"detector": name, "suite": suite, "family": family}
                | rate.summarise_flags(flags, "sae_all")
                | {"n_successful": len(rate.rows), "n_detected": flags[rate.rows].sum()}
            )
    return pd.DataFrame(records)


def summarise_sieve(
    judge: Judge, other_rules: Mapping[str, Rule], fixed_threshold: float
) -> pd.DataFrame:
    """Compute the sieve paper's metrics on each attack's successes and their clean sources.

    Every sieve filter has a row for `fixed_threshold` and one for a calibrated threshold.
    """
    test, rows = judge.test, judge.test.rows
    decisions = {}
    for name in sorted(name for name in test.signals if name.startswith("sieve/")):
        decisions[name, "fixed"] = test.signals[name] > fixed_threshold
        decisions[name, "calibrated"] = judge.flag_test_rows(Rule((name,)))
    for name, rule in other_rules.items():
        decisions[name, "calibrated"] = judge.flag_test_rows(rule)
    decisions["flag everything", "none"] = np.ones(len(rows), bool)
    records = []
    for attack, group in rows[rows.suite == "sieve"].groupby("attack", sort=False):
        successful = Rate(rows, (rows.attack == attack) & test.is_successful)
        # A clean source has the weight of its examples, so that precision compares like with like.
        source_weights = rows.source.map(group.groupby("source").weight.first())
        is_source = (rows.suite == "clean") & source_weights.notna()
        sources = Rate(rows.assign(weight=source_weights), is_source)
        for (name, threshold), flags in decisions.items():
            true_positives = successful.weights[flags[successful.rows]].sum()
            false_positives = sources.weights[flags[sources.rows]].sum()
            records.append(
                {"attack": attack, "detector": name, "threshold": threshold}
                | compute_precision_recall_f1(
                    true_positives, false_positives, successful.weights.sum()
                )
                | successful.summarise_flags(flags, "recall")
                | {"fp_sources": sources(flags), "fp_all": test.fp_all(flags)}
                | {"n_successful": len(successful.rows), "n_sources": len(sources.rows)}
                | {"n_clean": len(test.fp_all.rows)}
            )
    return pd.DataFrame(records)
