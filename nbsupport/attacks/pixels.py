"""Quantisation and norms. Adversarial images are 8-bit, so that saving is lossless."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from nbsupport.batching import Batcher
from nbsupport.inputs import convert_images, dequantise_images
from nbsupport.models.network import BATCHES_PER_CHUNK, Network

T = TypeVar("T")
LEVEL = 1 / 255  # one 8-bit quantisation step


def quantise_images(images: Tensor) -> Tensor:
    """Round `images` to the nearest multiples of 1/255 in [0, 1]."""
    return dequantise_images(images.mul(255).round_().clamp_(0, 255))


def convert_to_pixels(images: Tensor) -> Tensor:
    """Convert float `images` in [0, 1] to uint8."""
    return (255 * images).round().byte()


def run_chunks(
    function: Callable[[slice, Tensor], T], images: Tensor, network: Network
) -> Iterator[tuple[slice, T]]:
    """Yield consecutive slices of a few batches, each with `function(slice, its images)`.

    Those images are float32 on the network's device, and may share memory with `images`. A chunk
    that runs out of memory is halved, and starts again with the same random draws.
    """

    def run_chunk(indices: slice) -> T:
        generator_state = torch.get_rng_state()
        try:
            return function(indices, convert_images(images[indices].to(network.device)))
        except torch.OutOfMemoryError:
            torch.set_rng_state(generator_state)
            raise

    return Batcher(BATCHES_PER_CHUNK * network.batch_size).run_batches(run_chunk, len(images))


def sample_uniform(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Sample from U(-1, 1) with the CPU generator, so that a seed means the same on any device."""
    return torch.empty(shape, dtype=torch.float32, device="cpu").uniform_(-1, 1).to(device)


def sample_noise(images: Tensor) -> Tensor:
    """Sample from U(-1, 1) for each value of `images`. The draws go image by image.

    The host would keep a GPU waiting, so for one it draws only a value for each row and column.
    Their sums modulo 2 are uniform and pairwise independent.
    """
    if images.is_cpu:
        return sample_uniform(images.shape, images.device)
    height, width = images.shape[2:]
    draws = sample_uniform((*images.shape[:2], height + width), images.device)
    return (draws[..., :height, None] + draws[..., None, height:]).remainder_(2).sub_(1)


def broadcast_per_image(values: Tensor) -> Tensor:
    """Reshape `values` from (N,) to (N, 1, 1, 1), to scale or select whole images."""
    return values[:, None, None, None]


def compute_l2_norm(perturbations: Tensor) -> Tensor:
    """Compute the L2 norm over the last three axes of `perturbations` (..., C, H, W)."""
    return perturbations.flatten(-3).norm(dim=-1)


def normalise_l2(directions: Tensor) -> Tensor:
    """Scale each of `directions` (N, C, H, W) to L2 norm 1, without underflow. Zero stays zero."""
    directions = directions / directions.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-37)
    return directions / broadcast_per_image(compute_l2_norm(directions)).clamp(min=1e-37)


def compute_linf_levels(sources: Tensor, images: Tensor) -> Tensor:
    """Compute the L∞ distance (N,) of `images` from `sources`, in integer 1/255 steps."""
    return (255 * (images - sources)).abs().amax((1, 2, 3)).round()


def mask_saturated_pixels(images: Tensor, direction: Tensor) -> Tensor:
    """Zero the components of `direction` that would move a value of `images` outside [0, 1]."""
    return direction * torch.where(direction > 0, images < 1, images > 0)


def compute_perturbation_norms(sources: Tensor, images: Tensor) -> dict[str, Tensor]:
    """Compute the L0, L2 and L∞ norms (N,) of `images - sources`, and L2 over the source's L2."""
    perturbations = images - sources
    l2_norms = compute_l2_norm(perturbations)
    return {
        "l0": perturbations.count_nonzero(dim=(1, 2, 3)),
        "l2": l2_norms,
        "linf": perturbations.abs().amax((1, 2, 3)),
        "relative_l2": l2_norms / compute_l2_norm(sources).clamp(min=LEVEL),
    }
