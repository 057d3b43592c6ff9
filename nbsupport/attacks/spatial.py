"""The worst rotation and translation on a grid (Engstrom et al. 2019), which is not additive."""

import math
from itertools import product

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from nbsupport.attacks.criterion import Criterion
from nbsupport.attacks.pixels import quantise_images
from nbsupport.attacks.search import Search
from nbsupport.errors import require
from nbsupport.models.network import Network


def transform_images(images: Tensor, degrees: float, right: float, down: float) -> Tensor:
    """Rotate `images` anticlockwise about their centre, shift them in pixels, and pad with 0."""
    height, width = images.shape[2:]
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    # The inverse transform, in coordinates that run from -1 to 1 along each axis.
    matrix = [
        [cos, -sin * height / width, -2 * (cos * right - sin * down) / width],
        [sin * width / height, cos, -2 * (sin * right + cos * down) / height],
    ]
    grid = F.affine_grid(images.new_tensor([matrix]), [1, 1, height, width], align_corners=False)
    planes = images.reshape(1, -1, height, width)  # as channels, all images share one grid
    return quantise_images(F.grid_sample(planes, grid, align_corners=False).view_as(images))


def _list_grid_values(limit: float, count: int) -> list[float]:
    """List up to `count` distinct, evenly spaced values from `-limit` to `limit`."""
    return np.unique(np.linspace(-limit, limit, count)).tolist() if count > 1 else [0.0]


def run_spatial_search(
    network: Network,
    images: Tensor,
    criterion: Criterion,
    *,
    max_degrees: float = 30.0,
    max_shift: float = 3.0,
    angle_count: int = 31,
    shift_count: int = 5,
) -> Tensor:
    """Return the rotation and translation of each image that has the highest margin.

    The grid has `angle_count` angles within ±`max_degrees`, and `shift_count` shifts within
    ±`max_shift` pixels along each axis. The untransformed image is a candidate too.
    """
    max_side = max(images.shape[2:])
    require(max_shift < max_side, f"max_shift must be under {max_side} pixels, not {max_shift}.")
    search = Search(network, images, criterion)
    search.evaluate_candidates(quantise_images(images))
    shifts = _list_grid_values(max_shift, shift_count)
    for degrees, right, down in product(
        _list_grid_values(max_degrees, angle_count), shifts, shifts
    ):
        search.evaluate_candidates(transform_images(images, degrees, right, down))
    return search.best_images
