"""Validation and conversion of users' images and labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbsupport.errors import InputError, require

Array = Tensor | np.ndarray | Sequence[Any]


def _convert_to_tensor(values: Array, parameter: str) -> Tensor:
    """Return `values` as a tensor, which shares their memory if torch supports its layout."""
    if isinstance(values, Tensor):
        return values.detach()
    try:
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
            return torch.stack(list(values)).detach()
        array = np.asarray(values)
        if not array.dtype.isnative or any(
            stride < 0 or stride % array.itemsize for stride in array.strides
        ):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        return torch.from_dlpack(array)  # `from_numpy` warns about read-only arrays
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{parameter} must be a tensor or a rectangular array of numbers, but converting this "
            f"{type(values).__name__} failed: {error}"
        ) from error


def dequantise_images(pixels: Tensor) -> Tensor:
    """Map 8-bit levels (uint8, or integer-valued floats) to float32 in [0, 1].

    The result is bit-identical on all devices. The divisor is a tensor because CUDA divides by a
    Python number by multiplying with its reciprocal, which rounds 126 of the levels differently.
    """
    return pixels.float() / torch.full((), 255, dtype=torch.float32, device=pixels.device)


def check_images(images: Array) -> Tensor:
    """Validate `images` (N, C, H, W), uint8 or floats in [0, 1], without converting or copying.

    The returned tensor may share memory with a read-only array, so it must not be written to.
    """
    batch = _convert_to_tensor(images, "images")
    require(
        batch.ndim == 4 and batch.shape[1] in (1, 3),
        f"Images must have shape (N, C, H, W) with 1 or 3 channels, not {tuple(batch.shape)}. "
        "Use images[None] for one image, images[:, None] to add the channel axis, "
        "or permute(0, 3, 1, 2) if channels come last.",
    )
    require(batch.numel(), f"There are no images: the array has shape {tuple(batch.shape)}.")
    if batch.dtype == torch.uint8:
        return batch
    require(batch.is_floating_point(), f"Images must be uint8 or floats, not {batch.dtype}.")
    low, high = batch.amin(), batch.amax()  # `aminmax` copies a non-contiguous tensor
    require(low.isfinite() & high.isfinite(), "The images contain NaN or infinite values.")
    require(
        low >= 0 and high <= 1,
        f"Float images must lie in [0, 1], but these span [{low:.7g}, {high:.7g}]. Divide by 255, "
        "or move the mean and std normalisation into the model as its first layer.",
    )
    return batch


def convert_images(images: Array) -> Tensor:
    """Validate `images` and convert them to contiguous float32 (N, C, H, W) in [0, 1].

    A float image that is an 8-bit image up to rounding error becomes exactly that image. Such
    errors come from float16 and bfloat16, and from multiplying by 1/255, as CUDA does.
    """
    batch = check_images(images).contiguous()
    if batch.dtype == torch.uint8:
        return dequantise_images(batch)
    values = batch.float()
    nearest = dequantise_images(values.mul(255).round_())
    errors = (nearest.to(batch.dtype) - batch).abs_().amax((1, 2, 3), keepdim=True)
    is_8_bit = errors <= torch.finfo(torch.float32).eps
    return nearest if is_8_bit.all() else torch.where(is_8_bit, nearest, values)


def convert_labels(
    labels: Array, image_count: int, class_count: int, parameter: str = "labels"
) -> Tensor:
    """Convert `labels` to int64 class indices (image_count,). Errors name `parameter`."""
    values = _convert_to_tensor(labels, parameter)
    require(
        values.shape == (image_count,),
        f"Expected {image_count} {parameter}, one class index per image, "
        f"but got shape {tuple(values.shape)}.",
    )
    require(
        not values.is_floating_point(), f"The {parameter} must be integers, not {values.dtype}."
    )
    values = values.to(torch.long, copy=True)  # autograd rejects inference-mode tensors
    require(
        values.min() >= 0 and values.max() < class_count,
        f"The model has {class_count} classes, so {parameter} must lie in 0..{class_count - 1}, "
        f"but these span {int(values.min())}..{int(values.max())}.",
    )
    return values
