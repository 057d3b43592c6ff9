"""Linear bounds by back-substitution: CROWN (Zhang et al. 2018) and α-CROWN (Xu et al. 2021).

Each ReLU is enclosed between two lines. A linear function of one layer is then rewritten, layer by
layer, as a linear lower bound in the input, whose minimum over the ε-ball has a closed form.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nbsupport.robust.intervals import Interval, bound_last_layer, propagate_interval
from nbsupport.robust.layers import Layers

SLOPE_STEPS = 12
# Coefficients of the first layer in one pass. On a CPU, small chunks stay in cache.
_CHUNK_VALUES = {"cpu": 2**18, "cuda": 2**25}


class _Relaxation(NamedTuple):
    """`lower_slope * z <= relu(z) <= upper_slope * z + intercept`, for each unit of one layer."""

    lower_slope: Tensor  # any value in [0, 1] is valid
    upper_slope: Tensor
    intercept: Tensor


class _Objectives(NamedTuple):
    """R linear functions of one layer's activations, each for one image."""

    image_indices: Tensor  # (R,)
    coefficients: Tensor  # (R, C, h, w)
    constants: Tensor  # (R,)
    corners: Tensor | None = None  # (R, 2), if the coefficients cover a patch and not the layer

    def select_rows(self, indices: Tensor) -> "_Objectives":
        corners = None if self.corners is None else self.corners[indices]
        return _Objectives(
            self.image_indices[indices],
            self.coefficients[indices],
            self.constants[indices],
            corners,
        )

    def gather_values(self, values: Tensor) -> Tensor:
        """Return the elements of `values` (N, C, H, W) under the coefficients; 0 in the padding."""
        values = values.permute(0, 2, 3, 1)
        if self.corners is None:
            return values.index_select(0, self.image_indices).permute(0, 3, 1, 2)
        _, height, width, channel_count = values.shape
        rows, columns = (
            self.corners[:, axis, None] + torch.arange(size, device=values.device)
            for axis, size in enumerate(self.coefficients.shape[2:])
        )
        rows, columns = rows[:, :, None], columns[:, None]
        is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        positions = (self.image_indices[:, None, None] * height + rows) * width + columns
        patches = F.embedding(positions * is_inside, values.reshape(-1, channel_count))
        return patches.mul_(is_inside[..., None]).permute(0, 3, 1, 2)


def _relax_relu(bounds: Interval) -> _Relaxation:
    """Return the chord from above, and from below the line that encloses the smaller area."""
    lower, upper = bounds.lower.clamp(max=0), bounds.upper.clamp(min=0)
    upper_slope = torch.where(upper > 0, upper / (upper - lower), 0)
    return _Relaxation((upper_slope > 0.5).to(lower.dtype), upper_slope, -lower * upper_slope)


def _sum_products(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum((1, 2, 3))


def _substitute_backward(
    layers: Layers,
    inputs: Interval,
    relaxations: Sequence[_Relaxation],
    objectives: _Objectives,
    lower_slopes: Sequence[Tensor] = (),
) -> Tensor:
    """Return (R,) lower bounds on `objectives`, which read the last of the relaxed layers.

    `lower_slopes` replaces the relaxations' lower slopes, with one set for each objective.
    """
    for depth in reversed(range(len(relaxations))):
        layer, relaxation = layers[depth], relaxations[depth]
        image_indices, coefficients, constants, corners = objectives
        slope = (
            lower_slopes[depth]
            if lower_slopes
            else objectives.gather_values(relaxation.lower_slope)
        )
        negative = coefficients.clamp(max=0)
        constants = constants + _sum_products(
            negative, objectives.gather_values(relaxation.intercept)
        )
        coefficients = torch.addcmul(
            coefficients.relu() * slope, negative, objectives.gather_values(relaxation.upper_slope)
        )
        constants = constants + coefficients.sum((2, 3)) @ layer.bias
        if corners is None:
            input_size = (relaxations[depth - 1].intercept if depth else inputs.lower).shape[2:]
        else:
            input_size, corners = None, corners * layer.stride - layer.padding
        coefficients = layer.apply_transpose(coefficients, input_size)
        objectives = _Objectives(image_indices, coefficients, constants, corners)
    lower, upper = map(objectives.gather_values, inputs)
    minimiser = torch.where(objectives.coefficients > 0, lower, upper)
    return objectives.constants + _sum_products(objectives.coefficients, minimiser)


def _split_objectives(indices: Tensor, value_count: int) -> Sequence[Tensor]:
    """Split the `indices` of objectives with `value_count` coefficients each into chunks."""
    chunk_values = _CHUNK_VALUES.get(indices.device.type, _CHUNK_VALUES["cuda"])
    return indices.split(max(16, chunk_values // value_count)) if len(indices) else ()


def _tighten_unstable_units(
    layers: Layers, inputs: Interval, relaxations: Sequence[_Relaxation], bounds: Interval
) -> None:
    """Tighten in place the `bounds` of the layer after the relaxed ones, where they contain 0.

    The other units' ReLUs are linear already. A convolution's unit reads only its receptive field.
    """
    layer = layers[len(relaxations)]
    value_count = relaxations[0].intercept[0].numel()
    if layer.padding:
        value_count = layer.weight[0].numel() * len(relaxations) ** 2  # an estimate
    for sign, bound in ((-1, bounds.upper), (1, bounds.lower)):
        is_unstable = (bounds.lower < 0) & (bounds.upper > 0)
        for units in _split_objectives(is_unstable.nonzero(), value_count):
            image_indices, channels = units[:, 0], units[:, 1]
            corners = units[:, 2:] * layer.stride - layer.padding if layer.padding else None
            objectives = _Objectives(
                image_indices, sign * layer.weight[channels], sign * layer.bias[channels], corners
            )
            minima = _substitute_backward(layers, inputs, relaxations, objectives)
            index = units.unbind(1)
            bound[index] = sign * torch.maximum(sign * bound[index], minima)


@torch.enable_grad()
def _optimise_slopes(
    layers: Layers,
    inputs: Interval,
    relaxations: Sequence[_Relaxation],
    objectives: _Objectives,
    targets: Tensor,
) -> Tensor:
    """Raise the bounds by sign ascent on the lower slopes, each until it exceeds its target."""
    slopes = [objectives.gather_values(relaxation.lower_slope) for relaxation in relaxations]
    best_bounds = torch.full_like(targets, -torch.inf)
    active = torch.arange(len(targets), device=targets.device)
    for step in range(SLOPE_STEPS + 1):
        slopes = [slope.requires_grad_() for slope in slopes]
        bounds = _substitute_backward(layers, inputs, relaxations, objectives, slopes)
        best_bounds[active] = torch.maximum(best_bounds[active], bounds.detach())
        is_open = bounds <= targets[active]
        if step == SLOPE_STEPS or not is_open.any():
            break
        gradients = torch.autograd.grad(bounds.sum(), slopes)
        active, objectives = active[is_open], objectives.select_rows(is_open)
        for depth, relaxation in enumerate(relaxations):
            is_unstable = objectives.gather_values(relaxation.intercept) > 0
            update = 0.35 * 0.8**step * gradients[depth][is_open].sign() * is_unstable
            slopes[depth] = (slopes[depth].detach()[is_open] + update).clamp(0, 1)
    return best_bounds


@torch.no_grad()
def compute_crown_bounds(
    layers: Layers, inputs: Interval, classes: Tensor, targets: Tensor
) -> Tensor:
    """Return lower bounds (N, classes) on `compute_margins(logits, classes)` over `inputs`.

    They are at least as tight as IBP's. Work on a bound stops once it exceeds its element of
    `targets` (N, classes).
    """
    relaxations: list[_Relaxation] = []
    activations = inputs
    for layer in layers[:-1]:
        bounds = propagate_interval(layer, activations)
        if relaxations:  # the first layer's intervals are exact
            _tighten_unstable_units(layers, inputs, relaxations, bounds)
        relaxations.append(_relax_relu(bounds))
        activations = bounds.relu()
    last = layers[-1]
    margins = bound_last_layer(last, activations, classes)
    open_pairs = (margins <= targets).nonzero()
    for pairs in _split_objectives(open_pairs, relaxations[0].intercept[0].numel()):
        index = image_indices, other_classes = pairs.unbind(1)
        objectives = _Objectives(
            image_indices,
            last.weight[classes[image_indices]] - last.weight[other_classes],
            last.bias[classes[image_indices]] - last.bias[other_classes],
        )
        minima = _optimise_slopes(layers, inputs, relaxations, objectives, targets[index])
        margins[index] = torch.maximum(margins[index], minima)
    return margins
