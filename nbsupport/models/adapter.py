"""One calling convention for all classifiers: float32 images in, float32 (N, classes) out."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nbsupport.errors import InputError, require
from nbsupport.torch_state import use_torch_defaults


def _find_logits(output: Any) -> Tensor:
    """Return `output` itself, its key or attribute `logits`, or its first item."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping) and "logits" in output:
        return _find_logits(output["logits"])
    if hasattr(output, "logits"):
        return _find_logits(output.logits)
    if isinstance(output, tuple | list) and output:
        return _find_logits(output[0])
    keys = f" with the keys {list(output)}" if isinstance(output, Mapping) else ""
    raise InputError(
        f"The model returns a {type(output).__name__}{keys}. It must return a tensor of logits: "
        "alone, first in a tuple, or under the key or attribute 'logits'."
    )


def _convert_logits(output: Any, image_count: int) -> Tensor:
    """Convert a model's `output` for `image_count` images to float32 (image_count, classes)."""
    logits = _find_logits(output)
    logits = logits.dequantize() if logits.is_quantized else logits
    require(
        logits.is_floating_point(),
        f"The model returns {logits.dtype} values. Remove its argmax or threshold, so that it "
        "returns floating-point logits.",
    )
    # Axes of size 1 carry no meaning: `squeeze` removes them, and a convolutional head adds them.
    class_axes = logits.shape if image_count == 1 else logits.shape[1:]
    require(
        (image_count == 1 or logits.shape[:1] == (image_count,))
        and sum(size != 1 for size in class_axes) <= 1,
        f"The model returns shape {tuple(logits.shape)} for {image_count} images. It must return "
        "logits of shape (images, classes).",
    )
    if logits.ndim != 2 or len(logits) != image_count:
        logits = logits.reshape(image_count, -1)
    logits = logits.float()
    if logits.shape[1] == 1:  # a binary classifier: softmax([0, z])[1] == sigmoid(z)
        return torch.cat([torch.zeros_like(logits), logits], 1)
    return logits


class CallingConvention(NamedTuple):
    """How a model deviates from the standard: float32 batches of any size in, logits out."""

    splits_batches: bool = False  # it gets one image at a time
    sets_default_device: bool = False  # it creates tensors without naming their device
    input_dtype: torch.dtype = torch.float32
    pads_single_image: bool = False  # it gets at least two images
    casts_weights: bool = False  # it runs only with all its weights in float32
    converts_output: bool = False  # its output is not a float32 tensor (N, classes)


class LogitsAdapter(nn.Module):
    """Calls `module` by its `convention`, and returns float32 logits (N, classes)."""

    def __init__(self, module: nn.Module, convention: CallingConvention) -> None:
        super().__init__()
        self.training = False
        self.set_module(module, convention)

    def set_module(self, module: nn.Module, convention: CallingConvention) -> None:
        self.module = module.float() if convention.casts_weights else module
        self.convention = convention
        self.memory_format = torch.contiguous_format

    def update_convention(self, **changes: Any) -> None:
        self.convention = self.convention._replace(**changes)

    @use_torch_defaults()
    def forward(self, images: Tensor) -> Tensor:
        if self.convention.splits_batches:
            return torch.cat([self._run_module(image) for image in images.split(1)])
        if self.convention.pads_single_image and len(images) == 1:
            return self._run_module(images.expand(2, -1, -1, -1))[:1]
        return self._run_module(images)

    def _run_module(self, images: Tensor) -> Tensor:
        # A copy, since some models normalise their input in place.
        batch = images.to(self.convention.input_dtype, copy=True, memory_format=self.memory_format)
        with batch.device if self.convention.sets_default_device else nullcontext():
            output = self.module(batch)
        logits = _convert_logits(output, len(images))
        if logits is not output:
            self.update_convention(converts_output=True)
        return logits
