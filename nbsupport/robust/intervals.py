"""Interval bound propagation (IBP; Gowal et al. 2018)."""

from typing import NamedTuple

import torch
from torch import Tensor

from nbsupport.robust.layers import AffineLayer, Layers


class Interval(NamedTuple):
    """Elementwise bounds on a tensor."""

    lower: Tensor
    upper: Tensor

    def relu(self) -> "Interval":
        return Interval(self.lower.relu(), self.upper.relu())


def build_input_interval(images: Tensor, eps: Tensor | float) -> Interval:
    """Return the L∞ ε-balls around `images`, clipped to [0, 1]. `eps` is broadcast."""
    return Interval((images - eps).clamp(0, 1), (images + eps).clamp(0, 1))


def propagate_interval(layer: AffineLayer, inputs: Interval) -> Interval:
    """Return the range of each of `layer`'s outputs over `inputs`."""
    centre = layer(torch.lerp(inputs.lower, inputs.upper, 0.5))
    radius = layer.apply_weight(inputs.upper - inputs.lower, layer.weight.abs() / 2)
    return Interval(centre - radius, centre + radius)


def bound_last_layer(layer: AffineLayer, inputs: Interval, classes: Tensor) -> Tensor:
    """Return lower bounds (N, classes) on the margins of `classes` in the output of `layer`.

    Subtracting the weights before bounding is tighter than subtracting two logits' bounds.
    """
    weight = layer.weight.flatten(1)
    differences = weight.index_select(0, classes)[:, None] - weight
    lower, upper = (bound.flatten(1)[..., None] for bound in inputs)
    products = differences @ lower + differences.clamp(max=0) @ (upper - lower)
    return products[..., 0] + layer.bias.index_select(0, classes)[:, None] - layer.bias


def compute_ibp_bounds(layers: Layers, inputs: Interval, classes: Tensor) -> Tensor:
    """Return lower bounds (N, classes) on `compute_margins(logits, classes)` over `inputs`."""
    for layer in layers[:-1]:
        inputs = propagate_interval(layer, inputs).relu()
    return bound_last_layer(layers[-1], inputs, classes)
