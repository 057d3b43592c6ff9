"""The certifiable network's shape and initial weights, and its batch normalisation."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from nbsupport.robust.layers import AffineLayer

_MAX_FINAL_AREA = 64  # of the feature map that the first fully connected layer reads


def _plan_layers(
    image_shape: Sequence[int], width: int, hidden_units: int, deep_stages: Sequence[int]
) -> list[tuple[tuple[int, ...], int, int]]:
    """Return the weight shape, stride and padding of each hidden layer."""
    channel_count, rows, columns = image_shape
    plan: list[tuple[tuple[int, ...], int, int]] = []
    stage = 0
    while (stage < 2 or rows * columns > _MAX_FINAL_AREA) and min(rows, columns) >= 4:
        output_count = width * 2 ** min(stage, 2)
        plan.append(((output_count, channel_count, 4, 4), 2, 1))
        if stage in deep_stages:
            plan.append(((output_count, output_count, 3, 3), 1, 1))
        channel_count, rows, columns, stage = output_count, rows // 2, columns // 2, stage + 1
    return [*plan, ((hidden_units, channel_count, rows, columns), 1, 0)]


class CertifiableNetwork(nn.Module):
    """Strided convolutions from `width` channels up, then `hidden_units` fully connected units.

    Each stage in `deep_stages`, counted from 0, has a second convolution. The initialisation and
    the normalisation follow Shi et al. (2021), and keep intervals from growing with depth.
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        class_count: int,
        width: int,
        hidden_units: int,
        deep_stages: Sequence[int],
    ) -> None:
        super().__init__()
        self._plan = _plan_layers(image_shape, width, hidden_units, deep_stages)
        shapes = [shape for shape, _, _ in self._plan]
        self.weights = nn.ParameterList(
            torch.randn(shape) * math.sqrt(2 * math.pi) / math.prod(shape[1:]) for shape in shapes
        )
        self.gains = nn.ParameterList(torch.ones(shape[0]) for shape in shapes)
        self.shifts = nn.ParameterList(torch.zeros(shape[0]) for shape in shapes)
        self.head = nn.Conv2d(hidden_units, class_count, 1)

    def forward(self, images: Tensor) -> tuple[list[AffineLayer], Tensor]:
        """Return plain layers with the batch statistics of `images` folded in, and the logits."""
        layers, activations = [], images
        for (_, stride, padding), weight, gain, shift in zip(
            self._plan, self.weights, self.gains, self.shifts, strict=True
        ):
            layer = AffineLayer(weight, shift, stride, padding)
            outputs = layer.apply_weight(activations, weight)
            mean = outputs.mean((0, 2, 3))
            centred = outputs - mean[:, None, None]
            scale = gain * (centred.square().mean((0, 2, 3)) + 1e-5).rsqrt()
            activations = torch.addcmul(shift[:, None, None], centred, scale[:, None, None]).relu_()
            folded_weight = weight * scale[:, None, None, None]
            layers.append(replace(layer, weight=folded_weight, bias=shift - mean * scale))
        assert self.head.bias is not None
        head = AffineLayer(self.head.weight, self.head.bias)
        return [*layers, head], head(activations).flatten(1)
