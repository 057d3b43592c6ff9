"""The fused detector's two rules: a fusion of p-values, and a weighted OR."""

import numpy as np
from torch import Tensor

from nbsupport.detectors.calibration import NegativeLogP, Rule, Signals


class Fusion(Rule):
    """The L2 norm of the members' -log p: high if one is large, or if several are moderate.

    `corrupted_signals`, of benignly corrupted validation images, join the clean reference. A value
    that such images often reach then has a large p-value, even if no clean image reaches it.
    """

    corrupted_signals: dict[str, Tensor] | None = None

    def fit_normalisers(self, reference: Signals) -> list[NegativeLogP]:
        if self.corrupted_signals is not None:
            reference = {
                name: np.concatenate([reference[name], self.corrupted_signals[name].numpy()])
                for name in self.signals
            }
        return super().fit_normalisers(reference)

    def score(self, signals: Signals, reference: Signals) -> np.ndarray:
        return np.linalg.norm(self.normalise_member_scores(signals, reference), axis=0)

    def __str__(self) -> str:
        return "fusion of " + super().__str__().removeprefix("1 of ")


class WeightedOr(Rule):
    """The largest -log(p / weight) of the members: a weighted Bonferroni test.

    At every threshold, the members' own false-positive rates are in the ratio of their `weights`.
    Calibration lowers that threshold until their union has the target rate.
    """

    weights: tuple[float, ...] = ()

    @property
    def sufficient_signals(self) -> list[str]:
        return [member for member in self.members if isinstance(member, str)]

    def normalise_member_scores(self, signals: Signals, reference: Signals) -> np.ndarray:
        return super().normalise_member_scores(signals, reference) + np.log(self.weights)[:, None]

    def find_top_member(self, signals: Signals, reference: Signals) -> np.ndarray:
        """Return, for each image, the top signal within the member that has the highest score."""
        top_indices = self.normalise_member_scores(signals, reference).argmax(0)
        names = [
            member if isinstance(member, str) else member.find_top_member(signals, reference)
            for member in self.members
        ]
        return np.choose(top_indices, np.broadcast_arrays(*names))

    def __str__(self) -> str:
        pairs = zip(self.members, self.weights, strict=True)
        return " or ".join(f"{member} ({weight:.0%} of fp)" for member, weight in pairs)
