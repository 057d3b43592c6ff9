"""Sparse-RS (Croce et al. 2022): a random search for an L0-bounded perturbation."""

import math

import torch
from torch import Tensor

from nbsupport.attacks.criterion import Criterion
from nbsupport.attacks.pixels import sample_uniform
from nbsupport.attacks.search import Search, run_random_search
from nbsupport.errors import require
from nbsupport.models.network import Network

_INITIAL_RESAMPLED_FRACTION = 0.5


def _sample_pixel_indices(is_preferred: Tensor, count: int, channel_count: int) -> Tensor:
    """Sample `count` pixels per image, the `is_preferred` (N, H·W) first, as (N, C, `count`)."""
    priorities = sample_uniform(is_preferred.shape, is_preferred.device) + 4 * is_preferred
    return priorities.topk(count, sorted=False).indices[:, None].expand(-1, channel_count, -1)


def _resample_pixels(sources: Tensor, images: Tensor, max_count: int, reset_count: int) -> Tensor:
    """Reset `reset_count` modified pixels of `images`, then modify others up to `max_count`.

    Both sets are random. A newly modified pixel gets a random corner of the colour cube.
    """
    source_values, values, channel_count = sources.flatten(2), images.flatten(2), images.shape[1]
    indices = _sample_pixel_indices((values != source_values).any(1), reset_count, channel_count)
    values = values.scatter(2, indices, source_values.gather(2, indices))
    indices = _sample_pixel_indices((values != source_values).any(1), max_count, channel_count)
    colours, source_colours = values.gather(2, indices), source_values.gather(2, indices)
    corners = (sample_uniform(indices.shape, images.device) > 0).float()
    corners = torch.where((corners == source_colours).all(1, keepdim=True), 1 - corners, corners)
    is_modified = (colours != source_colours).any(1, keepdim=True)
    return values.scatter_(2, indices, colours.where(is_modified, corners)).view_as(images)


def run_sparse_search(
    network: Network, images: Tensor, criterion: Criterion, *, pixels: int = 12, queries: int = 1000
) -> Tensor:
    """Maximise the margin by setting all channels of at most `pixels` pixels to 0 or 1.

    Each image stops at its first success, or after `queries` candidates.
    """
    pixel_count = math.prod(images.shape[2:])
    require(pixels <= pixel_count, f"pixels must be from 0 to {pixel_count}, not {pixels}.")

    def propose_candidates(
        indices: Tensor, best_images: Tensor, _: Tensor, query_index: int
    ) -> Tensor:
        fraction = _INITIAL_RESAMPLED_FRACTION / (1 + 20 * query_index / queries)
        reset_count = max(1, round(fraction * pixels))
        return _resample_pixels(images[indices], best_images, pixels, reset_count)

    search = Search(network, images, criterion)
    search.evaluate_candidates(images)
    indices = search.find_unsuccessful_indices()
    start_images = _resample_pixels(images, images, pixels, 0)[indices]
    run_random_search(search, indices, start_images, propose_candidates, queries)
    return search.best_images
