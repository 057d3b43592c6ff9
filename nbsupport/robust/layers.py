"""The certifiable network: a sequence of affine layers with a ReLU between each two."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input

from nbsupport.storage import Stored


class AffineLayer(Stored):
    """A convolution. Without padding, its kernel covers its whole input: it is fully connected."""

    weight: Tensor  # (output channels, input channels, kernel height, kernel width)
    bias: Tensor
    stride: int = 1
    padding: int = 0

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.apply_weight(inputs, self.weight, self.bias)

    def apply_weight(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Apply this layer's geometry to `inputs` (N, C, H, W), with other parameters."""
        if self.padding:
            return F.conv2d(inputs, weight, bias, self.stride, self.padding)
        flat_inputs, flat_weight = _flatten_channels_last(inputs), _flatten_channels_last(weight)
        return F.linear(flat_inputs, flat_weight, bias)[..., None, None]

    def apply_transpose(self, coefficients: Tensor, input_size: Sequence[int] | None) -> Tensor:
        """Map linear coefficients on the output to those on the input of `input_size` (H, W).

        With None, they cover a patch of the output, and the result covers its receptive field.
        """
        _, channel_count, *kernel_size = self.weight.shape
        if not self.padding:
            products = coefficients.flatten(1) @ _flatten_channels_last(self.weight)
            return products.view(-1, *kernel_size, channel_count).permute(0, 3, 1, 2)
        padding = self.padding if input_size else 0
        input_size = input_size or [
            (size - 1) * self.stride + extent
            for size, extent in zip(coefficients.shape[2:], kernel_size, strict=True)
        ]
        if channel_count <= 3:  # torch's transposed convolution is as slow as for 16 channels
            columns = self.weight.flatten(1).T @ coefficients.flatten(2)
            return F.fold(columns, tuple(input_size), tuple(kernel_size), 1, padding, self.stride)
        shape = (len(coefficients), channel_count, *input_size)
        return conv2d_input(shape, self.weight, coefficients, self.stride, padding)

    def to(self, device: torch.device | str, dtype: torch.dtype) -> "AffineLayer":
        """Return this layer with detached parameters of `dtype` on `device`."""
        weight = self.weight.detach().to(device, dtype, memory_format=torch.channels_last)
        return replace(self, weight=weight, bias=self.bias.detach().to(device, dtype))


Layers = Sequence[AffineLayer]  # the last two are fully connected


def _flatten_channels_last(values: Tensor) -> Tensor:
    """Flatten (N, C, H, W) in channels-last order, which copies nothing in that memory format."""
    return values.permute(0, 2, 3, 1).flatten(1)


def compute_logits(layers: Layers, images: Tensor) -> Tensor:
    """Return the logits (N, classes) of `images` (N, C, H, W)."""
    activations = images
    for layer in layers[:-1]:
        activations = layer(activations).relu_()
    return layers[-1](activations).flatten(1)


def compute_margins(logits: Tensor, classes: Tensor) -> Tensor:
    """Return `logits[n, classes[n]] - logits[n, k]`, with shape (N, classes)."""
    return logits.gather(1, classes[:, None]) - logits
