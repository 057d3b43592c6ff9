"""Batched image filters on (N, C, H, W) tensors, with symmetric padding as in SciPy."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from nbsupport.bpda import substitute_gradient


def _pad_symmetric(images: Tensor, before: int, after: int) -> Tensor:
    for axis in (2, 3):
        indices = np.pad(np.arange(images.shape[axis]), (before, after), "symmetric")
        images = images.index_select(axis, torch.from_numpy(indices).to(images.device))
    return images


def _list_window_views(padded: Tensor, size: int) -> list[Tensor]:
    """Return one view of `padded` for each offset in a `size`×`size` window, in row-major order."""
    height, width = (length - size + 1 for length in padded.shape[2:])
    return [padded[:, :, y : y + height, x : x + width] for y in range(size) for x in range(size)]


def reduce_bit_depth(images: Tensor, bits: int) -> Tensor:
    """Round `images` to 2^`bits` levels, with a straight-through gradient."""
    max_level = 2**bits - 1
    return substitute_gradient((images * max_level).round() / max_level, images, lambda: images)


def apply_median_filter(images: Tensor, size: int) -> Tensor:
    """Return the median of each `size`×`size` window; the upper median if `size` is even."""
    remaining = _list_window_views(_pad_symmetric(images, size // 2, (size - 1) // 2), size)
    # Bubble sort passes over whole images are several times as fast as torch.median.
    for _ in range((size * size + 1) // 2):
        maximum, smaller_values = remaining[0], []
        for values in remaining[1:]:
            smaller_values.append(maximum.minimum(values))
            maximum = maximum.maximum(values)
        remaining = smaller_values
    return maximum


def apply_gaussian_filter(images: Tensor, size: int) -> Tensor:
    """Blur with a `size`×`size` kernel and OpenCV's default σ: 0.8 for size 3, 1.1 for size 5."""
    radius = size // 2
    kernel_1d = torch.signal.windows.gaussian(size, std=0.5 + 0.3 * radius, device=images.device)
    weights = kernel_1d.outer(kernel_1d).flatten() / kernel_1d.sum() ** 2
    views = _list_window_views(_pad_symmetric(images, radius, radius), size)
    blurred = torch.zeros_like(images)
    for weight, view in zip(weights, views, strict=True):
        blurred = blurred.addcmul(view, weight)
    return blurred.clamp(0, 1)


def apply_non_local_means(images: Tensor, strength: float, window_size: int = 13) -> Tensor:
    """Average the pixels in each search window, weighted by the similarity of their 3×3 patches.

    A patch at a root-mean-square distance of `strength`/255 has the weight 1/e. The gradient is
    straight-through.
    """
    detached, padding = images.detach(), window_size // 2 + 1
    unshifted = _pad_symmetric(detached, 1, 1)
    scale = -((255 / strength) ** 2) / (9 * images.shape[1])
    weighted_sum, weight_sum = torch.zeros_like(detached), torch.zeros_like(detached[:, :1])
    for shifted in _list_window_views(_pad_symmetric(detached, padding, padding), window_size):
        distances = (unshifted - shifted).square_().sum(1, keepdim=True)
        distances = distances[:, :, :-2] + distances[:, :, 1:-1] + distances[:, :, 2:]
        distances = distances[..., :-2] + distances[..., 1:-1] + distances[..., 2:]
        weights = distances.mul_(scale).clamp_(min=-50).exp_()  # denormal weights would be slow
        weighted_sum.addcmul_(weights, shifted[:, :, 1:-1, 1:-1])
        weight_sum += weights
    return substitute_gradient((weighted_sum / weight_sum).clamp(0, 1), images, lambda: images)


FILTERS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "bits": reduce_bit_depth,
    "median": apply_median_filter,
    "gaussian": apply_gaussian_filter,
    "means": apply_non_local_means,
}


def apply_filter(images: Tensor, name: str) -> Tensor:
    """Apply the filter that `name` specifies with its parameter, such as "median-2" or "bits-5"."""
    filter_name, parameter = name.rpartition("/")[2].split("-")
    return FILTERS[filter_name](images, int(parameter))
