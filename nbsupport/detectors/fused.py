"""The fused detector: six signals from four forward passes, and a robust surrogate."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from nbsupport.attacks.criterion import Criterion
from nbsupport.detectors.batch import ImageBatch, centre_logits
from nbsupport.detectors.calibration import Rule
from nbsupport.detectors.density import ClassGaussians
from nbsupport.detectors.filters import apply_median_filter
from nbsupport.detectors.fusion import Fusion, WeightedOr
from nbsupport.detectors.pixel_features import compute_pixel_features, estimate_noise
from nbsupport.detectors.robust_surrogate import RobustSurrogate
from nbsupport.detectors.scorer import Scorer
from nbsupport.models.network import Network
from nbsupport.storage import store_as

SIGNALS = ("margin", "consensus", "fragility", "drift", "density", "noise")
SURROGATE_SIGNAL = "fused/surrogate"
SURROGATE_WEIGHT = 0.5  # its fraction of the false-positive rate, chosen on the tuning splits
MAX_CHANNELS = 256  # a wider layer is subsampled with a constant stride
SignalFunctions = dict[str, Callable[[], Tensor]]  # by name, without the prefix "fused/"


def apply_input_transforms(images: Tensor) -> dict[str, Tensor]:
    """Return three views of `images` that preserve the class but disrupt a perturbation."""
    shifted = F.pad(images, (1, 0, 1, 0), mode="replicate")[..., :-1, :-1]
    return {"mirror": images.flip(3), "median": apply_median_filter(images, 2), "shift": shifted}


def compute_view_logits(network: Network, images: Tensor) -> Tensor:
    """Return the logits of the transformed `images`, with shape (N, classes, views)."""
    views = torch.cat(list(apply_input_transforms(images).values()))
    return network(views).unflatten(0, (-1, len(images))).movedim(0, 2)


def compute_margin(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the logit of each label minus the highest other logit."""
    return Criterion(labels, targeted=True).compute_margin(logits)


def compute_view_margins(view_logits: Tensor, labels: Tensor) -> Tensor:
    """Return the margin of `labels` in each view, with shape (N, views)."""
    return torch.stack([compute_margin(logits, labels) for logits in view_logits.unbind(2)], 1)


def compute_moments(activations: Tensor) -> Tensor:
    """Return each channel's mean and standard deviation over pixels or tokens; vectors as given."""
    values = activations.flatten(2).mT if activations.ndim == 4 else activations
    values = values[..., :: -(-values.shape[-1] // MAX_CHANNELS)]
    if values.ndim == 2:
        return values.contiguous()  # a strided view would keep the whole layer in memory
    mean = values.mean(1)
    variance = (values * values).mean(1) - mean * mean  # many times as fast as `var`
    return torch.cat([mean, (variance.clamp(min=0) + 1e-8).sqrt()], 1)


def _concatenate_moments(batch: ImageBatch, layers: Sequence[str]) -> Tensor:
    """Return the moments of all `layers`, with shape (N, features)."""
    return torch.cat(list(batch.get_activations(layers, compute_moments).values()), 1)


def add_surrogate_branch(fusion: Fusion, weight: float = SURROGATE_WEIGHT) -> WeightedOr:
    """Return the rule that flags by `fusion`, or by the surrogate alone at `weight` of `fp`.

    Within the fusion, the surrogate alone would flag too late to certify anything.
    """
    return WeightedOr((SURROGATE_SIGNAL, fusion), weights=(weight, 1 - weight))


class Fused(Scorer):
    """Scores the margin, its change in three views, the activations, and the pixels' noise."""

    layers: list[str]
    view_weights: Tensor = store_as("trust")  # they sum to 1
    # A clean image's expected view margin is offsets[predicted class] + slope * its margin.
    offsets: Tensor
    slope: float
    drift: ClassGaussians
    density: ClassGaussians
    # In files of format 1, drift reads raw logits and density reads no pixel features.
    is_format_1: bool = True
    corrupted_signals: dict[str, Tensor] | None = None  # see `Fusion`
    robust: RobustSurrogate | None = None
    omission_reason: str = ""  # why `robust` is None

    @property
    def is_shift_invariant(self) -> bool:
        return not self.is_format_1

    def build_fusion(self) -> Fusion:
        """Return the fusion of all signals, with the surrogate's if there is one."""
        names = [f"fused/{name}" for name in SIGNALS] + [SURROGATE_SIGNAL] * bool(self.robust)
        return Fusion(tuple(names), corrupted_signals=self.corrupted_signals)

    def list_candidate_rules(self) -> list[Rule]:
        return [add_surrogate_branch(self.build_fusion()) if self.robust else self.build_fusion()]

    def compute_signals(self, batch: ImageBatch, names: Sequence[str]) -> list[Tensor]:
        get_view_logits = cache(lambda: compute_view_logits(batch.network, batch.images))
        functions = self._bind_signals(batch, get_view_logits)
        return [functions[name.removeprefix("fused/")]() for name in names]

    def _bind_signals(
        self, batch: ImageBatch, get_view_logits: Callable[[], Tensor]
    ) -> SignalFunctions:
        """Return a function for each signal of `batch`, so that only the requested ones run."""
        activations = batch.get_activations(self.layers, compute_moments)
        logits, labels = batch.logits, batch.predicted
        margin = compute_margin(logits, labels)

        @cache
        def get_view_margin() -> Tensor:
            return compute_view_margins(get_view_logits(), labels) @ self.view_weights

        def compute_drift() -> Tensor:
            logit_change = logits - get_view_logits() @ self.view_weights
            if not self.is_format_1:
                logit_change = centre_logits(logit_change)
            return self.drift.compute_log_distance(logit_change, labels)

        def compute_density() -> Tensor:
            features = list(activations.values())
            if not self.is_format_1:
                features.append(compute_pixel_features(batch.images))
            return self.density.compute_log_distance(torch.cat(features, 1), labels)

        def compute_disagreement() -> Tensor:
            assert self.robust is not None
            return self.robust.compute_signals(batch, self.robust.list_signal_names())[0]

        return {
            "margin": lambda: -(margin + 1e-2).log(),
            "consensus": lambda: -get_view_margin(),
            "fragility": lambda: self.offsets[labels] + self.slope * margin - get_view_margin(),
            "drift": compute_drift,
            "density": compute_density,
            "noise": lambda: estimate_noise(batch.images),
            "surrogate": compute_disagreement,
        }

    @property
    def certified_signal(self) -> str | None:
        return SURROGATE_SIGNAL if self.robust and self.robust.certified_signal else None

    def compute_surrogate_logits(self, network: Network, images: Tensor) -> Tensor | None:
        return self.robust.compute_surrogate_logits(network, images) if self.robust else None

    def certify_levels(
        self, network: Network, images: Tensor, classes: Tensor, thresholds: Tensor
    ) -> Tensor:
        assert self.robust is not None
        return self.robust.certify_levels(network, images, classes, thresholds)

    @property
    def description(self) -> str:
        if self.robust:
            return f"robust surrogate from {self.robust.description}"
        return self.omission_reason and f"no robust surrogate: {self.omission_reason}"
