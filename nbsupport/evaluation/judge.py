"""Detection decisions from the table of scores, under the paper and deployed protocols."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd

from nbsupport.detectors.calibration import PREDICTED, Calibration, Rule, Signals, compute_threshold
from nbsupport.detectors.paper_ensembles import flag_by_paper_protocol, is_ensemble
from nbsupport.evaluation.rates import Rate, get_weights

# The table has one row per image. Every column that is not listed here is a signal.
METADATA_COLUMNS = [
    "part",
    "suite",
    "family",
    "attack",
    "source",
    "label",
    "target",
    "predicted",
    "outcome",
]
# The row's sampling weight, and the L2 and L∞ norms of its perturbation.
OPTIONAL_COLUMNS = ["weight", "l2", "linf"]
BENIGN_SUITES = ("clean", "control")
# Paper: one threshold, calibrated and counted on correctly classified images only. Deployed: a
# threshold per predicted class, on all clean images, exactly as in a saved detector.
Protocol = Literal["paper", "deployed"]


def extract_signals(table: pd.DataFrame) -> Signals:
    """Return the signal columns of `table` and its predicted classes as arrays, by name."""
    names = table.columns.drop([*METADATA_COLUMNS, *OPTIONAL_COLUMNS], errors="ignore")
    return {name: table[name].to_numpy() for name in [*names, PREDICTED]}


class EvaluationSplit:
    """Some rows of the table of scores, with their signals and the rates of the headline `suite`.

    `rows` has every metadata column: a missing weight is 1, and a missing norm is NaN.
    """

    def __init__(self, table: pd.DataFrame, suite: str) -> None:
        rows = table.reindex(columns=[*METADATA_COLUMNS, *OPTIONAL_COLUMNS])
        self.rows = rows = rows.assign(weight=get_weights(rows)).reset_index(drop=True)
        self.signals = extract_signals(table)
        self.is_attack = ~rows.suite.isin(BENIGN_SUITES).to_numpy()
        self.is_successful = self.is_attack & (rows.outcome == "successful").to_numpy()
        self.attack_suites = list(rows.suite[self.is_attack].unique())
        self.fp = Rate(rows, (rows.suite == "clean") & (rows.outcome == "correct"))
        self.fp_all = Rate(rows, rows.suite == "clean")
        self.sae = self.get_detection_rate(suite)
        self.fae = Rate(rows, (rows.suite == suite) & (rows.outcome == "failed"))

    def get_detection_rate(self, suite: str, pooled: bool = False) -> Rate:
        """Return the rate on `suite`'s successful examples: a mean over families, or `pooled`."""
        mask = (self.rows.suite == suite) & self.is_successful
        return Rate(self.rows, mask, by_family=not pooled)


class Judge:
    """Turns the table of scores into decisions, with thresholds from the calibration split only.

    Parameters
    ----------
    table
        The table of scores, as in a run's scores.parquet.
    fp
        The target false-positive rate, as a fraction: 0.05 for 5%.
    suite
        The headline attack suite, which `sae`, `fae` and the tuning objective refer to.

    Attributes
    ----------
    tuning, test : EvaluationSplit
        The tuning and test splits. They have too few clean images to measure a false-positive rate,
        so the validation split joins the first and the rest split joins the second.
    """

    def __init__(self, table: pd.DataFrame, fp: float, suite: str = "paper") -> None:
        self.table, self.fp, self.suite = table, fp, suite
        self.validation_signals = extract_signals(table[table.part == "validation"])
        calibration = table[table.part == "calibration"]
        self.calibration_signals = {
            "paper": extract_signals(calibration[calibration.outcome == "correct"]),
            "deployed": extract_signals(calibration),
        }
        self.tuning = EvaluationSplit(table[table.part.isin(["tuning", "validation"])], suite)
        self.test = EvaluationSplit(table[table.part.isin(["test", "rest"])], suite)

    def calibrate_rule(self, rule: Rule, protocol: Protocol) -> Calibration:
        """Build the `Calibration` of `rule`'s score under `protocol`."""
        signals = self.calibration_signals[protocol]
        classes = signals[PREDICTED] if protocol == "deployed" else None
        return Calibration(rule.score(signals, self.validation_signals), classes)

    def compute_threshold(self, rule: Rule, protocol: Protocol) -> float:
        """Compute the pooled threshold on `rule`'s score. As deployed, a class's may be higher."""
        return compute_threshold(self.calibrate_rule(rule, protocol).scores, self.fp)

    def sweep_flags(
        self, rule: Rule, signals: Signals, protocol: Protocol, targets: Sequence[float]
    ) -> np.ndarray:
        """Compute `rule`'s (targets, images) decisions, at each target false-positive rate."""
        if protocol == "paper" and is_ensemble(rule):
            inputs = rule, signals, self.validation_signals, self.calibration_signals["paper"]
            return np.array([flag_by_paper_protocol(*inputs, fp) for fp in targets])
        predicted, calibration = signals[PREDICTED], self.calibrate_rule(rule, protocol)
        class_count = 1 + predicted.max(initial=0)
        thresholds = np.array([calibration.compute_thresholds(fp, class_count) for fp in targets])
        return rule.score(signals, self.validation_signals) > thresholds[:, predicted]

    def compute_flags(self, rule: Rule, signals: Signals, protocol: Protocol) -> np.ndarray:
        """Compute `rule`'s boolean decision for each image of `signals`, under `protocol`."""
        return self.sweep_flags(rule, signals, protocol, [self.fp])[0]

    def flag_test_rows(self, rule: Rule, protocol: Protocol = "deployed") -> np.ndarray:
        """Compute `rule`'s boolean decision for each row of `test`."""
        return self.compute_flags(rule, self.test.signals, protocol)
