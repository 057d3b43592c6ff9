"""Cheap, differentiable statistics of an image's tone range and of the noise in its flat areas."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_WINDOW_SIZE, _WINDOW_STRIDE = 4, 3
# In units of pixel values. The first selects the flattest window, the second all nearly flat ones.
_SHARP_TEMPERATURE, _SOFT_TEMPERATURE = 0.005, 0.03


def _compute_soft_minimum(values: Tensor, temperature: float) -> Tensor:
    """Return -T log mean exp(-v / T) of each image's `values`: between their minimum and mean."""
    exponents = (-values.flatten(1) / temperature).clamp(min=-80)  # denormals would be slow
    return temperature * (math.log(exponents.shape[1]) - exponents.logsumexp(1))


def _compute_roughness(differences: Tensor) -> Tensor:
    """Return the mean absolute value of `differences` (N, C, H, W) in each window."""
    window = [min(_WINDOW_SIZE, side) for side in differences.shape[2:]]
    return F.avg_pool2d(differences.abs().mean(1, keepdim=True), window, _WINDOW_STRIDE)


def _compute_differences(images: Tensor, axis: int) -> Tensor:
    """Return the differences of neighbouring pixels along `axis`; zeros if its length is 1."""
    return images.diff(dim=axis) if images.shape[axis] > 1 else 0 * images


def estimate_noise(images: Tensor) -> Tensor:
    """Return (N,) the mean absolute mixed second difference in each image's flattest windows.

    That difference is 0 on horizontal and vertical edges and on ramps, and ignores brightness.
    """
    roughness = _compute_roughness(_compute_differences(_compute_differences(images, 2), 3))
    return _compute_soft_minimum(roughness, _SOFT_TEMPERATURE)


def compute_pixel_features(images: Tensor) -> Tensor:
    """Return (N, 15): the black and white levels, and the flat areas' roughness by direction.

    Beside the activations in one Gaussian, they explain what a benign corruption does to those: a
    raised background is expected if the black level is raised too, and not otherwise.
    """
    values = images.flatten(1)
    levels = [values.amin(1), values.amax(1), _compute_soft_minimum(values, _SOFT_TEMPERATURE)]
    vertical, horizontal = _compute_differences(images, 2), _compute_differences(images, 3)
    maps = map(_compute_roughness, (horizontal, vertical, _compute_differences(vertical, 3)))
    roughness = [
        _compute_soft_minimum(roughness_map, temperature)
        for roughness_map in maps
        for temperature in (_SHARP_TEMPERATURE, _SOFT_TEMPERATURE)
    ]
    return torch.stack([*levels, *roughness, *((value + 0.01).log() for value in roughness)], 1)
