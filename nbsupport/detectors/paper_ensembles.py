"""The paper's surrogate ensembles: each member is thresholded at the target rate, then they vote.

The vote can exceed the target rate, so a `Detector` calibrates the ensemble as a whole instead.
"""

from itertools import combinations

import numpy as np

from nbsupport.detectors.calibration import Rule, Signals, compute_threshold
from nbsupport.detectors.deviation import MEASURES, Joint, build_ensemble_rule
from nbsupport.surrogates import SURROGATE_MODELS


def _count_votes(rule: Rule, signals: Signals, calibration: Signals, fp: float) -> np.ndarray:
    """Count the members above their threshold, which is fixed at 1 for Prediction Deviation."""
    thresholds = {
        name: 1.0 if name.startswith("prediction/") else compute_threshold(calibration[name], fp)
        for name in rule.signals
    }
    return np.sum([signals[name] > threshold for name, threshold in thresholds.items()], axis=0)


def is_ensemble(rule: Rule) -> bool:
    """Return whether `rule` combines surrogate signals."""
    return rule.signals[0].partition("/")[0] in MEASURES


def flag_by_paper_protocol(
    rule: Rule, signals: Signals, reference: Signals, calibration: Signals, fp: float
) -> np.ndarray:
    """Return the (N,) decisions of `rule` on `signals`, with thresholds from `calibration`."""
    if isinstance(rule, Joint):
        threshold = compute_threshold(rule.score(calibration, reference), fp)
        return rule.is_label_mismatch(signals) | (rule.score(signals, reference) > threshold)
    return _count_votes(rule, signals, calibration, fp) >= rule.votes


def list_ensemble_rules(measure: str, space: str, calibration: Signals, fp: float) -> list[Rule]:
    """Return a rule for each subset of the surrogates, with the `votes` whose rate is nearest `fp`.

    A joint rule takes the lowest `votes` whose rate is under `fp`; Confidence Drop gets the rest.
    """
    rules = []
    is_joint = measure == "joint"
    fitted_members = [
        member for member in SURROGATE_MODELS if f"prediction/{space}/{member}" in calibration
    ]
    for size in range(1, len(fitted_members) + 1):
        for members in combinations(fitted_members, size):
            voting_rule = build_ensemble_rule("prediction" if is_joint else measure, space, members)
            vote_counts = _count_votes(voting_rule, calibration, calibration, fp)
            rates = np.array([np.mean(vote_counts >= votes) for votes in range(1, size + 1)])
            index = np.sum(rates[:-1] >= fp) if is_joint else np.abs(rates - fp).argmin()
            rules.append(build_ensemble_rule(measure, space, members, 1 + int(index)))
    return rules
