"""Benign corruptions. A detector that flags these responds to any perturbation, not to attacks."""

from collections.abc import Callable
from io import BytesIO

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from nbsupport.attacks.pixels import LEVEL, convert_to_pixels, quantise_images
from nbsupport.inputs import dequantise_images


def add_uniform_noise(images: Tensor) -> Tensor:
    """Add uniform integer noise from -8/255 to 8/255."""
    noise_levels = torch.randint(-8, 9, images.shape)  # on the CPU, whose generator is seeded
    return quantise_images(images + LEVEL * noise_levels.to(images.device))


def compress_jpeg(images: Tensor, quality: int = 75) -> Tensor:
    """Encode each image as a JPEG of that `quality`, and decode it."""
    decoded = []
    for image in convert_to_pixels(images.cpu()).permute(0, 2, 3, 1):
        buffer = BytesIO()
        Image.fromarray(image.squeeze(2).numpy()).save(buffer, "JPEG", quality=quality)
        decoded.append(np.atleast_3d(np.asarray(Image.open(buffer))))
    pixels = torch.from_numpy(np.stack(decoded)).permute(0, 3, 1, 2).contiguous()
    return dequantise_images(pixels).to(images.device)


def resample_images(images: Tensor, scale: float = 0.75) -> Tensor:
    """Downsample bilinearly by the factor `scale`, and upsample to the original size."""
    downsampled = F.interpolate(images, scale_factor=scale, mode="bilinear", antialias=True)
    return quantise_images(F.interpolate(downsampled, images.shape[2:], mode="bilinear"))


def increase_brightness(images: Tensor) -> Tensor:
    """Add 16/255 to every pixel value."""
    return quantise_images(images + 16 * LEVEL)


CONTROLS: dict[str, Callable[[Tensor], Tensor]] = {
    "noise": add_uniform_noise,
    "jpeg": compress_jpeg,
    "resize": resample_images,
    "brightness": increase_brightness,
}
