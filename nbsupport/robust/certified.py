"""A small surrogate whose margins can be bounded over an ε-ball, and its certified training."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from nbsupport.inputs import convert_images
from nbsupport.models.network import Network
from nbsupport.robust.architecture import CertifiableNetwork
from nbsupport.robust.distillation import (
    Recipe,
    compute_temperature,
    generate_batches,
    minimise_loss,
)
from nbsupport.robust.intervals import Interval, build_input_interval, compute_ibp_bounds
from nbsupport.robust.layers import AffineLayer, Layers, compute_logits, compute_margins
from nbsupport.storage import Stored
from nbsupport.torch_state import use_torch_defaults

_RAMP_FRACTION = 0.3  # of the steps, over which ε rises from 0
_STATISTICS_VALUES = 4096 * 28 * 28  # in the images that set the final batch statistics


class CertifiedSurrogate(Stored):
    """Float16 `layers`. Logits and bounds are computed in float32 from exactly these values."""

    layers: list[AffineLayer]
    recipe: Recipe

    @cached_property
    def _layers_by_device(self) -> dict[torch.device, Layers]:
        return {}

    @torch.inference_mode(False)
    def get_layers(self, device: torch.device) -> Layers:
        """Return the layers in float32 on `device`."""
        if device not in self._layers_by_device:
            layers = [layer.to(device, torch.float32) for layer in self.layers]
            self._layers_by_device[device] = layers
        return self._layers_by_device[device]

    @use_torch_defaults()
    def compute_logits(self, network: Network, images: Tensor) -> Tensor:
        """Return the logits (N, classes) of float32 `images`, computed on `network`'s device."""
        layers = self.get_layers(network.device)
        return compute_logits(layers, images.to(network.device)).to(images.device)


def _attack_corner(layers: Layers, ball: Interval, classes: Tensor) -> Tensor:
    """Return the corners of `ball` that one gradient step from a random point leads to."""
    frozen_layers = [layer.to(classes.device, torch.float32) for layer in layers]
    start = ball.lower.lerp(ball.upper, torch.rand(ball.lower.shape).to(classes.device))
    loss = F.cross_entropy(compute_logits(frozen_layers, start.requires_grad_()), classes)
    (gradient,) = torch.autograd.grad(loss, start)
    return torch.where(gradient > 0, ball.upper, ball.lower)


def _estimate_worst_margins(
    layers: Layers, ball: Interval, classes: Tensor, bound_weight: float
) -> Tensor:
    """Interpolate between an attack's margins and their IBP bounds (De Palma et al. 2024).

    IBP alone regularises the surrogate so much that it often disagrees with the network. A small
    `bound_weight` is enough to keep CROWN's bounds tight.
    """
    bounds = compute_ibp_bounds(layers, ball, classes)
    if bound_weight == 1:
        return bounds
    logits = compute_logits(layers, _attack_corner(layers, ball, classes))
    return compute_margins(logits, classes).lerp(bounds, bound_weight)


def train_certified_surrogate(
    network: Network, images: Tensor, recipe: Recipe
) -> CertifiedSurrogate:
    """Train a surrogate from scratch to keep the network's class throughout each image's ε-ball."""
    module = CertifiableNetwork(
        network.shape, network.class_count, recipe.width, recipe.hidden_units, recipe.deep_stages
    )
    module.to(network.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    temperature = compute_temperature(network, images, recipe)
    batches = generate_batches(network, images, recipe)

    def compute_loss(progress: float) -> Tensor:
        batch, network_logits = next(batches)
        classes = network_logits.argmax(1)
        layers, logits = module(batch)
        ball = build_input_interval(batch, recipe.eps * min(1, progress / _RAMP_FRACTION))
        margins = _estimate_worst_margins(layers, ball, classes, recipe.bound_weight)
        clean_loss = F.cross_entropy(logits, (network_logits / temperature).softmax(1))
        return F.cross_entropy(-margins, classes) + recipe.clean_weight * clean_loss

    minimise_loss([{"params": module.parameters()}], compute_loss, recipe)
    indices = torch.randperm(len(images))[: max(64, _STATISTICS_VALUES // images[0].numel())]
    with torch.no_grad():
        layers, _ = module(convert_images(images[indices]).to(network.device))
    return CertifiedSurrogate([layer.to("cpu", torch.float16) for layer in layers], recipe)
