"""A rule's decisions as one score and one threshold, which a histogram can show."""

from collections.abc import Sequence

import numpy as np

from nbsupport.detectors.calibration import Rule, compute_p_values, compute_threshold
from nbsupport.detectors.deviation import Joint
from nbsupport.detectors.paper_ensembles import is_ensemble
from nbsupport.evaluation.judge import Judge, Protocol


def compute_scores_and_thresholds(
    judge: Judge, rule: Rule, protocol: Protocol, targets: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """Compute a score for each test row, and a threshold for each target false-positive rate.

    In the paper's protocol, a row is flagged if and only if its score exceeds the threshold. As
    deployed, every flagged row exceeds it, but a predicted class may have a higher threshold.
    """
    signals, calibration = judge.test.signals, judge.calibrate_rule(rule, protocol)
    scores = rule.score(signals, judge.validation_signals)
    thresholds = np.array([compute_threshold(calibration.scores, fp) for fp in targets])
    if protocol == "deployed" or not is_ensemble(rule):
        return scores, thresholds
    # In these two rules a label mismatch scores above 1, and the paper flags it at every target.
    if isinstance(rule, Joint):
        return scores, thresholds.clip(max=1)
    if rule.same_scale:
        return scores, np.ones(len(targets))
    if len(rule.signals) == 1:
        return scores, thresholds
    # Each member has its own threshold, so the vote passes when `votes` p-values meet the target.
    clean = judge.calibration_signals["paper"]
    p_values = np.sort([compute_p_values(signals[name], clean[name]) for name in rule.signals], 0)
    return -np.log(p_values[rule.votes - 1]), -np.log(targets) - 1e-12
