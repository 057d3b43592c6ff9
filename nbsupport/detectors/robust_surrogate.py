"""Disagreement with a robust surrogate: a detector that withstands adaptive attacks.

With the surrogate's logits g, the signal for the network's class c is max(g[j], j ≠ c) - g[c].
Suppose that g[y] - g[k] exceeds the threshold throughout an ε-ball, for every class k ≠ y. Then
any image in the ball that the network assigns to such a k is flagged, whatever the network is.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nbsupport.detectors.batch import ImageBatch
from nbsupport.detectors.calibration import Rule
from nbsupport.detectors.scorer import Scorer
from nbsupport.detectors.second_model import SecondModel
from nbsupport.models.network import Network
from nbsupport.robust.adversarial import AdversarialSurrogate
from nbsupport.robust.certified import CertifiedSurrogate
from nbsupport.robust.intervals import build_input_interval
from nbsupport.robust.layers import compute_margins
from nbsupport.robust.radius import find_certified_levels

SIGNAL = "robust_surrogate"
MIN_ROBUST_RATE = 0.1  # a surrogate below this is reported as being of little use
_PGD_STEPS = 8


def compute_disagreement(logits: Tensor, surrogate_logits: Tensor, tie_tolerance: float) -> Tensor:
    """Return the largest signal (N,) among the classes within `tie_tolerance` of the top logit.

    Near a tie, the user's model and our copy of it can predict different classes.
    """
    first, second = surrogate_logits.topk(2).values.split(1, 1)
    signals = torch.where(surrogate_logits == first, second, first) - surrogate_logits
    is_candidate = logits >= logits.amax(1, keepdim=True) - tie_tolerance
    return signals.masked_fill(~is_candidate, -torch.inf).amax(1)


def compute_min_margins(thresholds: Tensor, classes: Tensor) -> Tensor:
    """Return what g[y] - g[k] must exceed (N, classes), for images of the classes y in `classes`.

    If the user's model predicts k, the signal is at least that margin. It meets the threshold of
    our copy's class: near a tie that may still be y, and any other class has its own margin.
    """
    min_margins = torch.maximum(thresholds, thresholds[classes, None]).float()
    return min_margins.scatter(1, classes[:, None], -torch.inf)


@torch.enable_grad()
def compute_pgd_slack(
    scorer: Scorer,
    network: Network,
    images: Tensor,
    classes: Tensor,
    min_margins: Tensor,
    eps: Tensor | float,
) -> Tensor:
    """Return the smallest excess (N,) of a surrogate margin over `min_margins` that PGD finds."""
    ball, examples = build_input_interval(images, eps), images.clone()
    min_slack = torch.full((len(images),), torch.inf)
    for _ in range(_PGD_STEPS):
        logits = scorer.compute_surrogate_logits(network, examples.requires_grad_())
        assert logits is not None
        slack = (compute_margins(logits, classes) - min_margins).amin(1)
        min_slack = min_slack.minimum(slack.detach())
        (gradient,) = torch.autograd.grad(slack.sum(), examples)
        examples = (examples.detach() - eps / 2 * gradient.sign()).clamp(*ball)
    return min_slack


class RobustSurrogate(Scorer):
    """A surrogate, and its rates on validation images at 5% false positives.

    The certificate assumes that the class which the user's model predicts has a logit within
    `tie_tolerance` of the largest in our copy.
    """

    surrogate: CertifiedSurrogate | AdversarialSurrogate | SecondModel
    tie_tolerance: float
    eps: float
    agreement_rate: float = math.nan  # with the network's class
    robust_rate: float = math.nan  # at `eps`: certified, or else empirically robust against PGD

    def list_candidate_rules(self) -> list[Rule]:
        return [Rule((SIGNAL,))]

    def compute_signals(self, batch: ImageBatch, names: Sequence[str]) -> list[Tensor]:
        surrogate_logits = self.surrogate.compute_logits(batch.network, batch.images)
        return [compute_disagreement(batch.logits, surrogate_logits, self.tie_tolerance)]

    def compute_surrogate_logits(self, network: Network, images: Tensor) -> Tensor:
        return self.surrogate.compute_logits(network, images)

    @property
    def second_model(self) -> SecondModel | None:
        return self.surrogate if isinstance(self.surrogate, SecondModel) else None

    @property
    def certified_signal(self) -> str | None:
        return SIGNAL if isinstance(self.surrogate, CertifiedSurrogate) else None

    def certify_levels(
        self, network: Network, images: Tensor, classes: Tensor, thresholds: Tensor
    ) -> Tensor:
        assert isinstance(self.surrogate, CertifiedSurrogate)
        min_margins = compute_min_margins(thresholds, classes)
        arguments = (tensor.to(network.device) for tensor in (images, classes, min_margins))
        return find_certified_levels(self.surrogate.get_layers(network.device), *arguments).cpu()

    @property
    def description(self) -> str:
        if self.second_model:
            return (
                f"a second model, no certificate: agrees with the model on "
                f"{self.agreement_rate:.0%} of the training images"
            )
        method, outcome = (
            ("certified training", "certified")
            if self.certified_signal
            else ("adversarial training, no certificate", "empirically robust against PGD")
        )
        text = (
            f"{method}: agrees with the model on {self.agreement_rate:.0%} of validation images, "
            f"{self.robust_rate:.0%} {outcome} at eps={255 * self.eps:.3g}/255"
        )
        if self.robust_rate < MIN_ROBUST_RATE:
            text += ", which is too little to be of use"
        return f"{text}; tie_tolerance={self.tie_tolerance:.2g}"
