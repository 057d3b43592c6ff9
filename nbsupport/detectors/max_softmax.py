"""The control baseline: the CNN's confidence, with no second model (Hendrycks and Gimpel 2017)."""

from collections.abc import Sequence

from torch import Tensor

from nbsupport.detectors.batch import ImageBatch
from nbsupport.detectors.calibration import Rule
from nbsupport.detectors.scorer import Scorer
from nbsupport.models.network import Network


class MaxSoftmax(Scorer):
    """The log odds against the predicted class: monotonic in 1 - max p, without underflow."""

    def list_candidate_rules(self) -> list[Rule]:
        return [Rule(("max_softmax",))]

    def compute_signals(self, batch: ImageBatch, names: Sequence[str]) -> list[Tensor]:
        sorted_logits = batch.logits.double().sort(1).values
        return [sorted_logits[:, :-1].logsumexp(1) - sorted_logits[:, -1]]


def fit(network: Network, training: Tensor, validation: Tensor) -> MaxSoftmax:
    """Return the scorer, which has no parameters."""
    return MaxSoftmax()
