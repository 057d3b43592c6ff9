"""One rule's rates and histograms, for every attack set, class and target that a page offers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import sparse

from nbsupport.detectors.calibration import Rule
from nbsupport.evaluation.judge import Protocol
from nbsupport.evaluation.rates import Rate, compute_harmonic_rate
from nbsupport.evaluation.thresholds import compute_scores_and_thresholds
from nbsupport.explorer.run_data import ADAPTIVE_ATTACK, RunData

BIN_COUNT = 40
OUTCOMES = ("successful", "failed")


@dataclass(frozen=True)
class Evaluation:
    """The results of one rule. The keys of `rates` and `counts` are "clean" and `OUTCOMES`.

    An interval is a histogram bin, or a part of one between thresholds. Each lies on one side of
    every threshold, so no bar that is joined from them mixes flagged and unflagged scores.
    """

    scores: np.ndarray  # (rows,)
    flags: np.ndarray  # (targets, rows)
    thresholds: np.ndarray  # (targets,)
    score_range: tuple[float, float]
    interval_bins: np.ndarray  # (intervals,): the bin of each interval
    row_intervals: np.ndarray  # (rows,)
    threshold_intervals: np.ndarray  # (targets,): the last interval that is not above the threshold
    rates: dict[str, np.ndarray]  # (attack sets or 1, labels, targets), in percent; NaN if empty
    counts: dict[str, np.ndarray]  # (attack sets or 1, labels, intervals)

    @property
    def harmonic_rates(self) -> np.ndarray:
        return compute_harmonic_rate(self.rates["successful"], self.rates["clean"])


def _choose_range(scores: np.ndarray, clean_scores: np.ndarray) -> tuple[float, float]:
    """Cap the range, since some attacks score thousands of times as high as any clean image."""
    low, high = np.quantile(clean_scores, [0, 0.999])
    margin = 2 * (high - low) or np.inf
    low, high = max(scores.min(), low - margin / 4), min(scores.max(), high + margin)
    return float(low), float(high if high > low else low + 1)


class Grid:
    """The axes of a page's tables. A label of None stands for all classes."""

    def __init__(
        self,
        run: RunData,
        attack_sets: Sequence[tuple[str, ...]],
        labels: Sequence[int | None],
        targets: Sequence[float],
    ) -> None:
        self.run, self.attack_sets, self.labels, self.targets = run, attack_sets, labels, targets
        self._get_clean_weights = cache(self._compute_clean_weights)
        self._get_set_weights = cache(self._compute_set_weights)

    def _compute_weights(self, indices: np.ndarray, by_family: bool) -> sparse.csr_array:
        """Return the (labels, rows) weights of the rows at `indices`, in each label's rate."""
        rows = self.run.rows[["source", "family", "attack", "weight"]].iloc[indices]
        row_labels = self.run.rows.label.to_numpy()[indices]
        weights = sparse.lil_array((len(self.labels), len(self.run.rows)))
        for label_index, label in enumerate(self.labels):
            mask = np.ones(len(rows), bool) if label is None else row_labels == label
            if mask.any():
                rate = Rate(rows, mask, by_family and label is None)  # by_class.csv pools, too
                weights[label_index, indices[mask]] = rate.compute_row_weights()
        return weights.tocsr()

    def _compute_clean_weights(self, protocol: Protocol) -> sparse.csr_array:
        return self._compute_weights(self.run.select_clean_rows(protocol), by_family=False)

    def _compute_set_weights(
        self, attacks: tuple[str, ...], outcome: str, against: str | None
    ) -> sparse.csr_array:
        indices = self.run.select_attacked_rows(attacks, outcome, against)
        return self._compute_weights(indices, outcome == "successful" and len(attacks) > 1)

    def _stack_weights(self, detector: str, protocol: Protocol) -> dict[str, sparse.csr_array]:
        """Return each group's (attack sets × labels, rows) weights."""
        weights = {"clean": self._get_clean_weights(protocol)}
        # Only the adaptive attack depends on the detector, so the other sets are cached once.
        keys = [
            (attacks, detector if ADAPTIVE_ATTACK in attacks else None)
            for attacks in self.attack_sets
        ]
        for outcome in OUTCOMES:
            blocks = [self._get_set_weights(attacks, outcome, against) for attacks, against in keys]
            weights[outcome] = sparse.vstack(blocks, "csr")
        return weights

    def evaluate_rule(self, detector: str, rule: Rule, protocol: Protocol) -> Evaluation:
        """Evaluate `rule` with the decisions and the weights of summary.csv."""
        run, judge = self.run, self.run.judge
        flags = judge.sweep_flags(rule, judge.test.signals, protocol, self.targets)
        scores, thresholds = compute_scores_and_thresholds(judge, rule, protocol, self.targets)
        clean_scores = np.r_[scores[run.select_clean_rows(protocol)], thresholds]
        low, high = _choose_range(np.r_[scores[~run.is_adaptive], thresholds], clean_scores)
        bin_edges = np.linspace(low, high, BIN_COUNT + 1)[1:-1]
        upper_edges = np.unique(np.r_[bin_edges, thresholds, np.inf])
        row_intervals = np.searchsorted(upper_edges, scores)
        is_in_interval = sparse.eye_array(len(upper_edges), format="csr")[row_intervals]

        rates, counts = {}, {}
        for group, weights in self._stack_weights(detector, protocol).items():
            axes = weights.shape[0] // len(self.labels), len(self.labels), -1
            counts[group] = (weights.sign() @ is_in_interval).toarray().astype(int).reshape(axes)
            is_empty = ~counts[group].any(2, keepdims=True)
            rates[group] = np.where(is_empty, np.nan, (100 * weights @ flags.T).reshape(axes))
        return Evaluation(
            scores=scores,
            flags=flags,
            thresholds=thresholds,
            score_range=(low, high),
            interval_bins=np.searchsorted(bin_edges, upper_edges),
            row_intervals=row_intervals,
            threshold_intervals=np.searchsorted(upper_edges, thresholds),
            rates=rates,
            counts=counts,
        )
