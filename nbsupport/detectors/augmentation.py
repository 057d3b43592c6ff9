"""Random benign corruptions: what another camera, exposure or resampling does to an image."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nbsupport.attacks.controls import compress_jpeg, resample_images
from nbsupport.attacks.pixels import quantise_images

MAX_LEVEL_SHIFT = 0.15  # of the black and the white level, outward or inward
MAX_LOG_GAMMA = 0.35
MAX_COLOUR_GAIN = 0.1
MAX_BLUR_WEIGHT = 0.3  # of each neighbour along an axis; a negative weight sharpens
MAX_NOISE_STD = 0.07
MIN_SCALE, MIN_JPEG_QUALITY = 0.5, 50


def _sample_uniform(images: Tensor, low: float, high: float, channel_count: int = 1) -> Tensor:
    return torch.empty(len(images), channel_count, 1, 1).uniform_(low, high)


def _resample_randomly(images: Tensor) -> Tensor:
    """Blur or sharpen, and shift by a fraction of a pixel, with a separable 3×3 kernel."""
    weight = _sample_uniform(images, -MAX_BLUR_WEIGHT / 3, MAX_BLUR_WEIGHT)
    images = F.pad(images, (1, 1, 1, 1), mode="replicate")
    for axis in (2, 3):
        before, centre, after = images.unfold(axis, 3, 1).unbind(-1)
        skew = weight * _sample_uniform(images, -1, 1)
        images = centre + (weight + skew) * (before - centre) + (weight - skew) * (after - centre)
    return images


def _change_tone_randomly(images: Tensor) -> Tensor:
    """Change the gamma, the black and white levels, and the colour balance."""
    gamma = _sample_uniform(images, -MAX_LOG_GAMMA, MAX_LOG_GAMMA).exp()
    black = _sample_uniform(images, -MAX_LEVEL_SHIFT, MAX_LEVEL_SHIFT)
    white = 1 + _sample_uniform(images, -2 * MAX_LEVEL_SHIFT, MAX_LEVEL_SHIFT)
    gains = 1 + _sample_uniform(images, -MAX_COLOUR_GAIN, MAX_COLOUR_GAIN, images.shape[1])
    return gains * black.lerp(white, images**gamma)


def _add_noise_randomly(images: Tensor) -> Tensor:
    """Add Gaussian noise, whose variance is part constant and part proportional to the value."""
    read_std, shot_std = (_sample_uniform(images, 0, MAX_NOISE_STD) for _ in range(2))
    return images + (read_std**2 + shot_std**2 * images).sqrt() * torch.randn_like(images)


def corrupt_randomly(images: Tensor) -> Tensor:
    """Return 8-bit copies of float32 `images` on the CPU, each with a random mild corruption.

    Each of resampling, a tone curve and noise is applied with a probability of one half.
    """
    for corrupt in (_resample_randomly, _change_tone_randomly, _add_noise_randomly):
        is_applied = _sample_uniform(images, 0, 1) < 0.5
        images = torch.where(is_applied, corrupt(images).clamp(0, 1), images)
    return quantise_images(images)


def compress_randomly(images: Tensor) -> Tensor:
    """Return copies of float32 `images` that are each rescaled and restored, or saved as JPEG."""
    can_rescale = min(images.shape[2:]) * MIN_SCALE >= 1

    def compress_image(image: Tensor) -> Tensor:
        choice, strength = torch.rand(2).tolist()
        if choice < 0.5 or not can_rescale:
            return compress_jpeg(image, round(100 - strength * (100 - MIN_JPEG_QUALITY)))
        return resample_images(image, 1 - strength * (1 - MIN_SCALE))

    return torch.cat([compress_image(image) for image in images.split(1)])
