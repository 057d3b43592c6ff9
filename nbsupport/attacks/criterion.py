"""The success criterion of an attack, and the objectives that are derived from it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from nbsupport.models.network import Network, Objectives

# Of the logits' range. It covers TF32, which cuDNN uses by default and which has 10 mantissa bits.
_RELATIVE_TOLERANCE = 1e-3


@runtime_checkable
class AttackedDetector(Protocol):
    """What an adaptive attack uses of a detector. Images are on the CPU."""

    network: Network

    def flag(self, images: Tensor) -> np.ndarray:
        """Return the decisions (N,)."""

    def compute_evasion_loss(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return a loss (N,) to minimise, differentiable if possible, and the decisions (N,)."""

    def compute_surrogate_logits(self, images: Tensor) -> Tensor | None:
        """Return its robust surrogate's logits for `images` on any device, or None without one."""


@dataclass(frozen=True)
class Criterion:
    """Which predictions count as adversarial. Methods take logits (N, classes).

    `classes` (N,) holds each image's true class or, if `targeted`, its target class. An untargeted
    criterion accepts any other class, or any other one of the class indices `target_classes`.
    An adaptive attack must also evade `detector`. `min_logit_range` bounds the tolerance below.
    """

    classes: Tensor
    targeted: bool = False
    target_classes: Tensor | None = None
    detector: AttackedDetector | None = None
    min_logit_range: float = 0.0

    def __getitem__(self, indices: Tensor | slice) -> "Criterion":
        return replace(self, classes=self.classes[indices])

    def bind_objective(self, objective: Callable[["Criterion", Tensor], Tensor]) -> Objectives:
        """Convert `objective(criterion, logits)` to the callback of `Network.compute_gradients`."""
        return lambda logits, indices: objective(self[indices], logits)

    def compute_class_mask(self, class_count: int) -> Tensor:
        """Compute which classes (N, `class_count`) are adversarial for each image."""
        class_indices = torch.arange(class_count, device=self.classes.device)
        if self.targeted:
            return class_indices == self.classes[:, None]
        mask = class_indices != self.classes[:, None]
        if self.target_classes is None:
            return mask
        return mask & (class_indices == self.target_classes[:, None]).any(0)  # `isin` may wait

    def split_logits(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of the adversarial classes and of the rest, each padded with -inf."""
        mask = self.compute_class_mask(logits.shape[1])
        return logits.where(mask, -torch.inf), logits.masked_fill(mask, -torch.inf)

    def compute_margin(self, logits: Tensor) -> Tensor:
        """Compute the logit margin at the decision boundary: positive on the adversarial side."""
        adversarial_logits, benign_logits = self.split_logits(logits)
        return adversarial_logits.amax(1) - benign_logits.amax(1)

    def compute_tolerance(self, logits: Tensor) -> Tensor:
        """Compute a bound (N,) on the margin's rounding error in another batch or on a GPU."""
        return _RELATIVE_TOLERANCE * compute_logit_range(logits).clamp(min=self.min_logit_range)

    def is_adversarial(self, logits: Tensor, confidence: float = 0.0) -> Tensor:
        """Test whether the margin exceeds `confidence` by more than the tolerance."""
        return self.compute_margin(logits) > confidence + self.compute_tolerance(logits)

    def compute_log_odds(self, logits: Tensor) -> Tensor:
        """Compute the log odds of success under the softmax.

        Its gradient has the direction of the cross-entropy's, but does not underflow.
        """
        adversarial_logits, benign_logits = self.split_logits(logits)
        return adversarial_logits.logsumexp(1) - benign_logits.logsumexp(1)

    def compute_log_probability(self, logits: Tensor) -> Tensor:
        """Compute the log probability of success: if `targeted`, the negative cross-entropy."""
        return torch.nn.functional.logsigmoid(self.compute_log_odds(logits))


def compute_logit_range(logits: Tensor) -> Tensor:
    """Compute max - min of each row of `logits`: a scale that ignores an added constant."""
    return logits.amax(1) - logits.amin(1)


def estimate_min_logit_range(network: Network) -> float:
    """Estimate `Criterion.min_logit_range`, which only a model with few classes needs.

    The range of so few logits can be 0 at the decision boundary, so this is the median range on
    fixed noise images.
    """
    if network.class_count > 4:
        return 0.0
    generator = torch.Generator().manual_seed(0)
    noise = torch.rand(5, *network.shape, generator=generator, dtype=torch.float32, device="cpu")
    images = torch.stack([image / 2**index for index, image in enumerate(noise)])
    return float(compute_logit_range(network(images)).median())


def sample_random_targets(labels: Tensor, class_count: int, seed: int) -> Tensor:
    """Sample for each of `labels` (N,) another class index, uniformly at random."""
    generator = torch.Generator().manual_seed(seed)
    offsets = torch.randint(1, class_count, labels.shape, generator=generator, device="cpu")
    return (labels + offsets.to(labels.device)) % class_count
