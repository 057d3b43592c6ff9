"""A descent on a detector's true loss, from where its surrogate gradient has stalled."""

import torch
from torch import Tensor

from nbsupport.attacks.balls import LinfBall, select_from_ball
from nbsupport.attacks.binarisation import restrict_bounds
from nbsupport.attacks.pixels import normalise_l2, quantise_images
from nbsupport.attacks.search import Search
from nbsupport.bpda import use_exact_gradients

_MOMENTUM = 0.8
_STEP_FRACTION = 1 / 16  # of the radius


@use_exact_gradients()
def run_exact_descent(search: Search, ball: LinfBall, indices: Tensor, steps: int) -> None:
    """Improve the flagged candidates that `search` holds at `indices`, by the exact gradient.

    A surrogate gradient makes two models agree on the class, but not on its probability. Here a
    step may also lower the network's confidence. The exact gradient is zero at a binarisation,
    so no pixel may cross 0.5.
    """
    if not len(indices := indices[search.is_flagged[indices]]):
        return
    points, ball = search.best_images[indices], select_from_ball(ball, indices)
    low, high = restrict_bounds(ball, points)
    velocity = torch.zeros_like(points)
    for step_index in range(steps):
        if not (is_active := ~search.is_success[indices]).any():
            break
        active_indices, candidates = indices[is_active], quantise_images(points[is_active])
        gradient, logits = torch.zeros_like(candidates), search.network(candidates)
        scores = search.score_candidates(active_indices, candidates, logits, gradient)
        search.record_candidates(active_indices, candidates, scores)
        velocity[is_active] = normalise_l2(gradient).lerp(velocity[is_active], _MOMENTUM)
        step_size = _STEP_FRACTION * ball.eps * (1 - step_index / steps)
        points = (points - step_size * velocity.sign()).clamp(low, high)
