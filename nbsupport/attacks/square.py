"""Square Attack (Andriushchenko et al. 2020): a random search that needs only the logits."""

import math
import random
from bisect import bisect_left
from functools import lru_cache

import torch
from torch import Tensor

from nbsupport.attacks.balls import Ball, L2Ball, LinfBall, build_ball, select_from_ball
from nbsupport.attacks.criterion import Criterion
from nbsupport.attacks.pixels import normalise_l2, sample_uniform
from nbsupport.attacks.search import Search, run_random_search
from nbsupport.models.network import Network

STANDARD_QUERIES = 5000
_INITIAL_AREA_FRACTION = 0.8
_HALVING_QUERY_INDICES = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
Window = tuple[slice, slice, slice, slice]


def _compute_side(shape: torch.Size, query_index: int, queries: int) -> int:
    """Compute the square's side in pixels. Fewer `queries` than standard compress the schedule."""
    schedule_index = query_index * max(1, STANDARD_QUERIES / queries)
    area_fraction = _INITIAL_AREA_FRACTION / 2 ** bisect_left(
        _HALVING_QUERY_INDICES, schedule_index
    )
    return max(1, round(math.sqrt(area_fraction * shape[2] * shape[3])))


def _sample_window(shape: torch.Size, side: int) -> Window:
    """Sample the position of a square. All images share it, so that an update is one slice."""
    side = min(side, *shape[2:])
    top, left = (random.randint(0, length - side) for length in shape[2:])
    return slice(None), slice(None), slice(top, top + side), slice(left, left + side)


def _sample_signs(images: Tensor, width: int = 1) -> Tensor:
    """Sample ±1 with shape (N, C, 1, `width`)."""
    return sample_uniform((*images.shape[:2], 1, width), images.device).sign()


@lru_cache(maxsize=32)
def _build_l2_pattern(side: int) -> Tensor:
    """Build the paper's L2 update (side, side) of norm 1: two peaks of opposite sign."""
    halves = []
    for sign, height in ((1, side // 2), (-1, side - side // 2)):
        rows, columns = (
            (torch.arange(length, device="cpu") - length // 2).abs() for length in (height, side)
        )
        ring_weights = torch.arange(1, side // 2 + 2, device="cpu").float() ** -2
        ring_heights = ring_weights.flip(0).cumsum(0).flip(0)
        peak = ring_heights[rows[:, None].maximum(columns)]
        halves.append(sign * peak / peak.norm())
    pattern = torch.cat(halves)
    return pattern / pattern.norm()


def _sample_l2_pattern(images: Tensor, side: int) -> Tensor:
    """Sample the L2 update (N, C, side, side), with random signs and a random orientation."""
    pattern = _build_l2_pattern(side).to(images.device)
    return _sample_signs(images) * (pattern.T if random.random() < 0.5 else pattern)


def _sample_start(ball: Ball) -> Tensor:
    """Sample the initial images: vertical stripes in L∞, and a 5×5 grid of updates in L2."""
    images = ball.centre
    height, width = images.shape[2:]
    if isinstance(ball, LinfBall):
        return torch.where(_sample_signs(images, width) > 0, ball.high, ball.low)
    side, perturbations = max(1, min(height, width) // 5), torch.zeros_like(images)
    for top in range(height % side // 2, height - side + 1, side):
        for left in range(width % side // 2, width - side + 1, side):
            tile = _sample_l2_pattern(images, side)
            perturbations[..., top : top + side, left : left + side] = tile
    return ball.project(images + ball.eps * normalise_l2(perturbations))


def _propose_linf(ball: LinfBall, indices: Tensor, images: Tensor, side: int) -> Tensor:
    """Move each channel of one square of `images` to a random side of the ball, in place."""
    window = _sample_window(images.shape, side)
    low, high = ball.low[window][indices], ball.high[window][indices]
    is_positive = _sample_signs(images) > 0
    is_unchanged = (high.where(is_positive, low) == images[window]).all((1, 2, 3), keepdim=True)
    images[window] = high.where(is_positive ^ is_unchanged, low)  # no query is wasted
    return images


def _propose_l2(ball: L2Ball, indices: Tensor, images: Tensor, side: int) -> Tensor:
    """Move the perturbation's norm from one square, and the unused budget, into another square."""
    sources = ball.centre[indices]
    perturbations = images - sources
    side = min(max(3, side | 1), *images.shape[2:])
    window, donor_window = (_sample_window(images.shape, side) for _ in range(2))

    def compute_channel_norms(values: Tensor) -> Tensor:
        return values.norm(dim=(2, 3), keepdim=True)

    old_update = perturbations[window] / (compute_channel_norms(perturbations[window]) + 1e-12)
    update = _sample_l2_pattern(images, side) + old_update
    old_energy = compute_channel_norms(perturbations).square()
    unused_energy = (ball.eps**2 - old_energy.sum(1, keepdim=True)).clamp(min=0)
    perturbations[window] = perturbations[donor_window] = 0
    freed_energy = (old_energy - compute_channel_norms(perturbations).square()).clamp(min=0)
    update_norms = (freed_energy + unused_energy / images.shape[1]).sqrt()
    perturbations[window] = update * update_norms / (compute_channel_norms(update) + 1e-12)
    return L2Ball(sources, ball.eps).project(sources + perturbations)


def _propose_shrinkage(ball: Ball, images: Tensor, side: int) -> Tensor:
    """Scale down the perturbation in one square of `images`, which `ball` has the sources of."""
    window = _sample_window(images.shape, side)
    images[window] = images[window].lerp(ball.centre[window], random.choice((0.25, 0.5, 1.0)))
    return ball.project(images)


def run_square(
    search: Search, ball: Ball, indices: Tensor, queries: int, min_queries: int | None = None
) -> None:
    """Run Square on the images at `indices`, and record the results in `search`.

    An image whose best candidate is adversarial but flagged continues from that candidate.
    `queries` and `min_queries` are those of `run_random_search`.
    """
    if not len(indices):
        return

    def propose_candidates(
        indices: Tensor, images: Tensor, is_flagged: Tensor, query_index: int
    ) -> Tensor:
        side = _compute_side(images.shape, query_index, queries)
        # The paper's updates stay on the ball's surface, where detectors find them most easily.
        should_shrink = query_index % 2 and is_flagged.any()
        if should_shrink:
            flagged_ball = select_from_ball(ball, indices[is_flagged])
            shrunk_images = _propose_shrinkage(flagged_ball, images[is_flagged], side)
        if isinstance(ball, LinfBall):
            candidates = _propose_linf(ball, indices, images, side)
        else:
            candidates = _propose_l2(ball, indices, images, side)
        if should_shrink:
            candidates[is_flagged] = shrunk_images
        return candidates

    start_images = _sample_start(select_from_ball(ball, indices))
    is_flagged = search.is_flagged[indices]
    start_images[is_flagged] = search.best_images[indices[is_flagged]]
    run_random_search(search, indices, start_images, propose_candidates, queries, min_queries)


def square(
    network: Network,
    images: Tensor,
    criterion: Criterion,
    *,
    eps: float | None = None,
    norm: float = math.inf,
    queries: int = STANDARD_QUERIES,
) -> Tensor:
    """Maximise the margin within `eps` in the L2 or L∞ `norm`, by random square-shaped updates.

    Each image stops at its first success, or after `queries` candidates.
    """
    ball, search = build_ball(images, eps, norm), Search(network, images, criterion)
    search.evaluate_candidates(ball.project(images))
    run_square(search, ball, search.find_unsuccessful_indices(), queries)
    return search.best_images
