"""The search for the largest ε-ball in which a surrogate's margins provably exceed thresholds."""

from collections.abc import Callable

import torch
from torch import Tensor

from nbsupport.robust.crown import compute_crown_bounds
from nbsupport.robust.intervals import build_input_interval, compute_ibp_bounds
from nbsupport.robust.layers import Layers

MAX_LEVEL = 255  # radii are counted in steps of 1/255
# Tolerances for float32 rounding: in the logits and their bounds, and in the ends of the ε-ball.
LOGIT_SLACK, PIXEL_SLACK = 2e-3, 1e-6


@torch.no_grad()
def verify_margins(
    layers: Layers,
    images: Tensor,
    classes: Tensor,
    min_margins: Tensor,
    eps: Tensor | float,
    use_crown: bool = True,
) -> Tensor:
    """Return (..., N) booleans: whether all margins provably exceed `min_margins` in the ε-ball.

    `min_margins` is (..., N, classes), with -inf for each image's own class in `classes`. Leading
    axes hold further sets of thresholds, which share one pass of bounds.
    """
    ball, targets = build_input_interval(images, eps + PIXEL_SLACK), min_margins + LOGIT_SLACK
    if use_crown:
        max_targets = targets.reshape(-1, *targets.shape[-2:]).amax(0)
        bounds = compute_crown_bounds(layers, ball, classes, max_targets)
    else:
        bounds = compute_ibp_bounds(layers, ball, classes)
    return (bounds > targets).all(-1)


def _search_levels(
    verify_levels: Callable[[Tensor, Tensor], Tensor], lower: Tensor, upper: Tensor, step: int
) -> Tensor:
    """Return verified levels from `lower`, which is verified, to below `upper`.

    `verify_levels(indices, levels)` is tried `step` above `lower`, with twice the step each time
    and at most at the midpoint. A level is returned only if it was verified, so the result is sound
    even where `verify_levels` is not monotone: a ball inside a certified ball is certified.
    """
    lower, upper = lower.clone(), upper.clone()
    while len(indices := (upper - lower > 1).nonzero()[:, 0]):
        levels = torch.minimum(lower + step, (lower + upper) // 2)[indices]
        is_verified = verify_levels(indices, levels)
        lower[indices[is_verified]] = levels[is_verified]
        upper[indices[~is_verified]] = levels[~is_verified]
        step *= 2
    return lower


def find_certified_levels(
    layers: Layers, images: Tensor, classes: Tensor, min_margins: Tensor
) -> Tensor:
    """Return for each image the largest certified radius (N,), in steps of 1/255.

    IBP bisects the whole range. CROWN, which costs far more, continues upward from its result.
    """

    def search_interval(lower: Tensor, upper: Tensor, use_crown: bool) -> Tensor:
        def verify_levels(indices: Tensor, levels: Tensor) -> Tensor:
            eps = levels[:, None, None, None] / 255
            return verify_margins(
                layers, images[indices], classes[indices], min_margins[indices], eps, use_crown
            )

        return _search_levels(verify_levels, lower, upper, 2 if use_crown else MAX_LEVEL)

    holds_at_centre = verify_margins(layers, images, classes, min_margins, 0, use_crown=False)
    upper = holds_at_centre * (MAX_LEVEL + 1)
    ibp_levels = search_interval(torch.zeros_like(upper), upper, use_crown=False)
    return search_interval(ibp_levels, upper, use_crown=True)
