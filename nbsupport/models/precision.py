"""A bfloat16 copy of a model, for steps that use only the sign of its gradient."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nbsupport.models.adapter import LogitsAdapter
from nbsupport.models.copying import copy_and_freeze
from nbsupport.models.probing import compute_probe_gradient, draw_noise

# A sign step's first-order gain, relative to float32's. Its error averages out over the steps.
_MIN_RELATIVE_GAIN = 0.85
_MAX_LOGIT_ERROR = 0.004  # of the logits' range


def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Emulation is slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (
        torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    )


def _run_in_float32(forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    with torch.autocast(inputs.device.type, enabled=False):
        return forward(inputs).bfloat16()


class _Bfloat16Module(nn.Module):
    """Runs a copy of `module` under autocast, except `float32_layer_count` layers."""

    def __init__(self, module: nn.Module, float32_layer_count: int) -> None:
        super().__init__()
        self.module = copy_and_freeze(module)
        layers = [x for x in self.module.modules() if isinstance(x, nn.Conv2d | nn.Linear)]
        for layer in layers[:float32_layer_count]:
            vars(layer)["forward"] = partial(_run_in_float32, layer.forward)
        for layer in layers[float32_layer_count:]:
            layer.bfloat16()  # autocast would cast frozen weights again in every pass

    def forward(self, images: Tensor) -> Any:
        with torch.autocast(images.device.type, torch.bfloat16):
            return self.module(images)


def _measure_agreement(
    adapter: LogitsAdapter, reference: LogitsAdapter, images: Tensor
) -> tuple[float, float]:
    """Return `adapter`'s relative gain of a sign step and logit error, as means over `images`."""
    # As in an attack, noise breaks the ties of max pooling in flat regions.
    images = images.lerp(draw_noise(*images.shape).to(images.device), 1 / 16)
    logits, gradient = compute_probe_gradient(adapter, images)
    expected_logits, expected = compute_probe_gradient(reference, images)
    gains = (gradient.sign() * expected).sum((1, 2, 3)) / expected.abs().sum((1, 2, 3))
    errors = (logits - expected_logits).abs()
    ranges = expected_logits.amax(1) - expected_logits.amin(1)
    return float(gains.nanmean()), float(errors.mean() / ranges.mean())


def build_bfloat16_adapter(adapter: LogitsAdapter, images: Tensor) -> LogitsAdapter | None:
    """Return a bfloat16 copy of `adapter`, or None if it fails or is degraded on `images`."""
    if {weight.dtype for weight in adapter.parameters()} != {torch.float32}:
        return None
    # A first layer that whitens amplifies the rounding of the pixels, so it may need float32.
    for float32_layer_count in (0, 1):
        with suppress(Exception):  # user code may raise anything
            module = _Bfloat16Module(adapter.module, float32_layer_count)
            copy = LogitsAdapter(module, adapter.convention)
            copy.memory_format = adapter.memory_format
            gain, logit_error = _measure_agreement(copy, adapter, images)
            if gain >= _MIN_RELATIVE_GAIN and logit_error <= _MAX_LOGIT_ERROR:
                return copy
    return None
