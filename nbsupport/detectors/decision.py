"""The part of a detector that needs no images: from signals to scores, thresholds and flags."""

import numpy as np
import torch
from torch import Tensor

from nbsupport.detectors.calibration import (
    PREDICTED,
    Calibration,
    Reference,
    Rule,
    Signals,
    compute_threshold,
)
from nbsupport.errors import require


class CalibratedRule:
    """A `rule` with thresholds for the false-positive rate `fp` on `calibration_signals`."""

    def __init__(
        self,
        rule: Rule,
        class_count: int,
        validation_signals: Signals,
        calibration_signals: Signals,
        fp: float,
    ) -> None:
        self.rule, self._class_count = rule, class_count
        self.validation_signals = {
            name: validation_signals[name] for name in rule.signals if rule.needs_reference
        }
        self._reference = Reference(self.validation_signals)
        self._set_calibration(calibration_signals)
        self._set_thresholds(fp)

    def _set_calibration(self, signals: Signals) -> None:
        self.calibration_signals = {
            name: signals[name] for name in (*self.rule.signals, PREDICTED) if name in signals
        }
        self.calibration_scores = self._combine_signals(signals)
        self.calibration = Calibration(self.calibration_scores, signals.get(PREDICTED))

    @torch.inference_mode(False)  # autograd rejects tensors that were created in inference mode
    def _set_thresholds(self, fp: float) -> None:
        """Set the pooled `threshold`, and the `thresholds` of each class, which are no lower."""
        self.fp, self.threshold = fp, compute_threshold(self.calibration_scores, fp)
        self.thresholds = self.calibration.compute_thresholds(fp, self._class_count)
        names = self.rule.signals
        quantiles = np.sort([self.calibration_signals[name] for name in names])
        self._signal_scales = torch.from_numpy(quantiles.std(1, keepdims=True).clip(1e-12))
        # A signal with its own false-positive rate starts from its own, higher threshold.
        for index in map(names.index, self.rule.sufficient_signals):
            rising_signal = np.where(np.c_[: len(names)] == index, quantiles, quantiles[:, :1])
            own_threshold = self._find_last_unflagged(rising_signal)[index].min()
            quantiles[index] = quantiles[index].clip(min=own_threshold)
        # For each class, the highest common quantile of the clean signals that is not flagged.
        self._signal_thresholds = torch.from_numpy(self._find_last_unflagged(quantiles))

    def _find_last_unflagged(self, values: np.ndarray) -> np.ndarray:
        """Return each class's last unflagged column of the ascending `values` (signals, n)."""
        scores = self._combine_signals(dict(zip(self.rule.signals, values, strict=True)))
        unflagged_counts = np.searchsorted(np.maximum.accumulate(scores), self.thresholds, "right")
        return values[:, (unflagged_counts - 1).clip(0)]

    def _combine_signals(self, signals: Signals) -> np.ndarray:
        return self.rule.score(signals, self._reference)

    def _flag_signals(self, signals: Signals) -> np.ndarray:
        return self._combine_signals(signals) > self.thresholds[signals[PREDICTED]]

    def _compute_excess(self, values: Tensor, predicted: Tensor) -> Tensor:
        """Sum the excess of `values` (signals, N) over their thresholds, in standard deviations."""
        return (
            ((values - self._signal_thresholds[:, predicted]) / self._signal_scales).relu().sum(0)
        )

    def check_can_flag(self) -> None:
        """Raise `InputError` if the threshold is a score at which calibration images saturate."""
        max_score = self.calibration_scores.max()
        tie_count = int((self.calibration_scores == max_score).sum())
        require(
            self.threshold < max_score or tie_count == 1,
            f"The detector {self.rule} could never flag at fp={self.fp:g}: {tie_count} of the "
            f"{len(self.calibration_scores)} calibration images share its highest score. Give it "
            "more training images or a higher fp, or choose other members.",
        )
