"""Optimisations of a frozen model that preserve its logits, gradients and layer inputs."""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nbsupport.models.activations import capture_layer_inputs, list_layer_names
from nbsupport.models.adapter import LogitsAdapter
from nbsupport.models.copying import copy_and_freeze
from nbsupport.models.folding import (
    NORM_TYPES,
    DataFlowRecorder,
    find_foldable_pairs,
    fold_batch_norms,
    is_unmodified,
)
from nbsupport.models.probing import compute_probe_gradient, is_close, is_dynamically_quantised

# Relative L2 error. Rounding switches a few ReLUs, so gradients agree less closely than values.
_GRADIENT_TOLERANCE = 0.05


class _FastMaxPool2d(nn.MaxPool2d):
    """2x2 max pooling that skips the argmax indices unless a gradient needs them."""

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            return super().forward(x)
        x = x[..., :-1:2, :].maximum(x[..., 1::2, :])
        return x[..., :-1:2].maximum(x[..., 1::2])


class _SingleChannelConvFunction(torch.autograd.Function):
    """Computes the input gradient by matrix product: torch's costs as much as for 16 channels."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, conv: nn.Conv2d) -> Tensor:
        ctx.conv, ctx.size = conv, x.shape[-2:]
        return nn.Conv2d.forward(conv, x)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        conv = ctx.conv
        weight = conv.weight.flatten(1).T.to(output_gradient.dtype)  # autocast may have lowered it
        patches = (weight @ output_gradient.flatten(-2)).float()
        window = conv.kernel_size, conv.dilation, conv.padding, conv.stride
        return F.fold(patches, ctx.size, *window), None


class _SingleChannelConv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return _SingleChannelConvFunction.apply(x, self) if x.requires_grad else super().forward(x)


def _find_faster_type(layer: nn.Module) -> type[nn.Module] | None:
    """Return the subclass that computes `layer` faster on a CPU, if there is one."""
    match layer:
        case nn.MaxPool2d(
            kernel_size=2 | (2, 2),
            stride=2 | (2, 2),
            padding=0,
            dilation=1,
            ceil_mode=False,
            return_indices=False,
        ) if is_unmodified(layer, nn.MaxPool2d):
            return _FastMaxPool2d
        case nn.Conv2d(in_channels=1, padding=(_, _), padding_mode="zeros") if is_unmodified(
            layer, nn.Conv2d
        ):
            return _SingleChannelConv2d
    return None


def can_optimise(module: nn.Module) -> bool:
    """Return whether an optimisation applies to `module`, and so amortises its validation."""
    if is_dynamically_quantised(module):  # its rounding amplifies any change, on some images
        return False
    weights = list(module.parameters())
    return (
        # A transformer's only convolution, the patch embedding, gains nothing from channels-last.
        sum(weight.ndim == 4 for weight in weights) > 1
        or any(weight.dtype == torch.float64 for weight in weights)
        or any(isinstance(x, NORM_TYPES) or _find_faster_type(x) for x in module.modules())
    )


class _Behaviour(NamedTuple):
    """What a model computes for one image."""

    logits: Tensor
    layer_inputs: dict[str, Tensor]
    gradient: Tensor

    def is_close_to(self, expected: "_Behaviour") -> bool:
        """Compare the layer inputs and the gradient. The caller compares logits as a batch."""
        gradient_error = (self.gradient - expected.gradient).norm()
        return (
            list(self.layer_inputs) == list(expected.layer_inputs)
            and all(map(is_close, self.layer_inputs.values(), expected.layer_inputs.values()))
            and bool(gradient_error <= _GRADIENT_TOLERANCE * expected.gradient.norm())
        )


def _measure_behaviour(adapter: LogitsAdapter, image: Tensor) -> _Behaviour:
    layers = list_layer_names(adapter.module)
    with capture_layer_inputs(adapter.module, layers, Tensor.detach) as layer_inputs:
        try:
            logits, gradient = compute_probe_gradient(adapter, image)
        except Exception:  # a model without a gradient can still be optimised
            logits, gradient = adapter(image), torch.zeros_like(image)
    return _Behaviour(logits, layer_inputs, gradient)


def set_memory_format(adapter: LogitsAdapter, memory_format: torch.memory_format) -> None:
    """Convert the 4-D weights of `adapter`, and its future inputs, to `memory_format`."""
    adapter.memory_format = memory_format
    for layer in adapter.modules():
        for weight in layer.parameters(recurse=False):
            if weight.ndim == 4:
                weight.data = weight.to(memory_format=memory_format)


class InferenceOptimiser:
    """Folds batch norms, converts to channels-last, and casts float64 to float32."""

    def record_reference(self, adapter: LogitsAdapter, image: Tensor) -> Tensor:
        """Record the unoptimised behaviour on `image`, the probe's last, and return its logits.

        That image is noise: a flat region ties in max pooling, where gradients are arbitrary.
        """
        with DataFlowRecorder() as recorder:
            self._expected = _measure_behaviour(adapter, image)
        self._foldable_pairs = find_foldable_pairs(adapter.module, recorder)
        return self._expected.logits

    def _matches_reference(self, adapter: LogitsAdapter, probe: Tensor, logits: Tensor) -> bool:
        actual = _measure_behaviour(adapter, probe[-1:])
        actual_logits = torch.cat([adapter(probe[:-1]), actual.logits])
        return is_close(actual_logits, logits) and actual.is_close_to(self._expected)

    def optimise_adapter(
        self, adapter: LogitsAdapter, original: nn.Module, probe: Tensor, logits: Tensor
    ) -> None:
        """Speed up `adapter.module`, a frozen copy of `original` that gives `logits` for `probe`.

        The first combination that preserves those logits and the recorded behaviour is kept;
        otherwise a plain copy is.
        """
        convention = adapter.convention
        for pairs in (self._foldable_pairs, []) if self._foldable_pairs else ([],):
            fold_batch_norms(adapter.module, pairs)
            if convention.input_dtype == torch.float64:
                adapter.float().update_convention(input_dtype=torch.float32)
            for layer in adapter.modules():
                if probe.is_cpu and (faster_type := _find_faster_type(layer)):
                    layer.__class__ = faster_type  # which preserves its name
            for memory_format in (torch.channels_last, torch.contiguous_format):
                with suppress(Exception):  # user code may raise anything, as `view` does on strides
                    set_memory_format(adapter, memory_format)
                    if self._matches_reference(adapter, probe, logits):
                        return
            adapter.set_module(copy_and_freeze(original), convention)
