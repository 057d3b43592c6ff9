"""The detectors' main result tables. All rates are weighted percentages of the test split."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_curve

from nbsupport.detectors.calibration import Rule
from nbsupport.evaluation.intervals import Estimate, list_interval_columns
from nbsupport.evaluation.judge import BENIGN_SUITES, Judge
from nbsupport.evaluation.rates import Rate, estimate_harmonic_rate
from nbsupport.evaluation.robustness import list_robustness_columns

RATES = ["fp", "sae", "fae", "harmonic", "f1", "fp_all", "sae_all"]  # the summary's first columns
_COUNTS = ["correct", "clean", "successful", "failed", "detected"]


def _list_detection_columns(suites: Iterable[str], controls: Iterable[str]) -> list[str]:
    """List the numeric columns of `summary`, in order."""
    suites = [suite for suite in suites if suite not in BENIGN_SUITES]
    suite_rates = [f"{suite}_all{suffix}" for suffix in ("", "_pooled") for suite in suites]
    rates = [*RATES, "auroc", "hard", "hard_all", "sae_all_pooled", *suite_rates]
    columns = [
        *rates,
        *(f"flagged_{control}" for control in controls),
        *list_interval_columns(rates),
        *(f"n_{name}" for name in [*_COUNTS, *suites]),
    ]
    return list(dict.fromkeys(columns))


def list_summary_columns(suites: Iterable[str], controls: Iterable[str]) -> list[str]:
    """List the numeric columns of a summary of `suites` and `controls`, after `add_robustness`."""
    return [*_list_detection_columns(suites, controls), *list_robustness_columns()]


def compute_roc_curve(judge: Judge, rule: Rule) -> pd.DataFrame:
    """Compute `sae` against `fp` on all clean images, as one threshold on the score varies."""
    clean, attacked = judge.test.fp_all, judge.test.sae
    if not attacked.families:
        return pd.DataFrame({"fp": [0, 100], "sae": np.nan})
    scores = rule.score(judge.test.signals, judge.validation_signals)
    indices = np.r_[clean.rows, attacked.rows]
    weights = np.r_[clean.weights, attacked.compute_row_weights()]
    fp, sae, _ = roc_curve(judge.test.is_attack[indices], scores[indices], sample_weight=weights)
    return pd.DataFrame({"fp": 100 * fp, "sae": 100 * sae})


def _compute_midranks(scores: np.ndarray, reference: Rate) -> np.ndarray:
    """Compute the weight of `reference`'s rows below each of `scores`, with ties counted half."""
    order = np.argsort(scores[reference.rows])
    sorted_scores = scores[reference.rows][order]
    cumulative = np.r_[0, reference.compute_row_weights()[order].cumsum()]
    below = cumulative[np.searchsorted(sorted_scores, scores, "left")]
    return (below + cumulative[np.searchsorted(sorted_scores, scores, "right")]) / 2


def _estimate_auroc(judge: Judge, rule: Rule) -> Estimate:
    """Estimate the area under `compute_roc_curve`, adding the sampling errors of both groups."""
    clean, attacked = judge.test.fp_all, judge.test.sae
    scores = rule.score(judge.test.signals, judge.validation_signals)
    by_attacked = attacked.estimate_rate(_compute_midranks(scores, clean))
    by_clean = clean.estimate_rate(1 - _compute_midranks(scores, attacked))
    return Estimate(
        by_attacked.value,
        (by_attacked.lower + by_clean.lower - by_clean.value).clip(0, 100),
        (by_attacked.upper + by_clean.upper - by_clean.value).clip(0, 100),
    )


def summary(
    judge: Judge, rules: Mapping[str, Rule], paper_rules: Mapping[str, Rule] | None = None
) -> pd.DataFrame:
    """Compute each detector's rates on the test split, in percent, with 95% intervals and counts.

    Parameters
    ----------
    judge
        The table of scores and the target false-positive rate.
    rules
        Each detector's rule, by name, for the deployed protocol: `auroc`, `flagged_<control>` and
        the columns with `_all` in their names.
    paper_rules
        The rules for the paper's protocol. A detector that is not in it uses its entry in `rules`.

    Returns
    -------
    pandas.DataFrame
        One row per detector. `sae_all` and each `<suite>_all` are means over attack families, and
        the `_pooled` columns are rates over all successful examples.

    Raises
    ------
    InputError
        If the calibration split has too few images for `judge.fp`.
    """
    test, rows = judge.test, judge.test.rows
    hard = test.get_detection_rate("hard")
    paper_rates = {"fp": test.fp, "sae": test.sae, "fae": test.fae, "hard": hard}
    deployed_rates = {"fp_all": test.fp_all, "sae_all": test.sae, "hard_all": hard}
    deployed_rates["sae_all_pooled"] = test.get_detection_rate(judge.suite, pooled=True)
    counted = {"correct": test.fp, "clean": test.fp_all, "successful": test.sae, "failed": test.fae}
    for suite in test.attack_suites:
        deployed_rates[f"{suite}_all"] = counted[suite] = test.get_detection_rate(suite)
        deployed_rates[f"{suite}_all_pooled"] = test.get_detection_rate(suite, pooled=True)
    controls = {
        name: Rate(rows, rows.attack == name)
        for name in rows.attack[rows.suite == "control"].unique()
    }
    headline_attacks = set(rows.attack[rows.suite == judge.suite])
    left_out = " ".join(sorted(headline_attacks - set(rows.attack.iloc[test.sae.rows])))

    records = []
    for name, rule in rules.items():
        paper_rule = (paper_rules or {}).get(name, rule)
        paper, deployed = judge.flag_test_rows(paper_rule, "paper"), judge.flag_test_rows(rule)
        record: dict[str, Any] = {"detector": name}
        for rates, flags in ((paper_rates, paper), (deployed_rates, deployed)):
            for column, rate in rates.items():
                record |= rate.summarise_flags(flags, column)
        sae, fp = test.sae.estimate_rate(paper), test.fp.estimate_rate(paper)
        record |= estimate_harmonic_rate(sae, fp).build_columns("harmonic")
        record |= estimate_harmonic_rate(sae, fp, beta=1).build_columns("f1")
        record |= _estimate_auroc(judge, rule).build_columns("auroc")
        record |= {f"flagged_{control}": rate(deployed) for control, rate in controls.items()}
        record |= {f"n_{key}": len(rate.rows) for key, rate in counted.items()}
        record["n_detected"] = deployed[test.sae.rows].sum()
        records.append(
            record | {"rule": str(rule), "paper_rule": str(paper_rule), "left_out": left_out}
        )
    numeric_columns = _list_detection_columns(test.attack_suites, controls)
    columns = ["detector", *numeric_columns, "rule", "paper_rule", "left_out"]
    return pd.DataFrame(records, columns=columns)


def summarise_by_attack(
    judge: Judge, rules: Mapping[str, Rule], paper_rules: Mapping[str, Rule] | None = None
) -> pd.DataFrame:
    """Compute one row per detector and attack. `flagged_all` covers all the attack's images.

    `rules` and `paper_rules` are as in `summary`.
    """
    rows, records = judge.test.rows, []
    is_successful, is_failed = rows.outcome == "successful", rows.outcome == "failed"
    attacks = []
    for attack, group in rows[rows.suite != "clean"].groupby("attack", sort=False):
        mask = rows.index.isin(group.index)
        rates = [Rate(rows, mask & selection) for selection in (True, is_successful, is_failed)]
        attacks.append((attack, group.suite.iloc[0], group.family.iloc[0], rates))
    for name, rule in rules.items():
        paper = judge.flag_test_rows((paper_rules or {}).get(name, rule), "paper")
        deployed = judge.flag_test_rows(rule)
        for attack, suite, family, (overall, successful, failed) in attacks:
            records.append(
                {"detector": name, "attack": attack}
                | successful.summarise_flags(paper, "sae")
                | {"fae": failed(paper)}
                | successful.summarise_flags(deployed, "sae_all")
                | {"flagged_all": overall(deployed), "suite": suite, "family": family}
                | {"n_successful": len(successful.rows), "n_caught": paper[successful.rows].sum()}
                | {"n_failed": len(failed.rows)}
            )
    return pd.DataFrame(records)
