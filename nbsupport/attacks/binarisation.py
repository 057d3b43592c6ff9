"""An attack on a detector that compares the classifier's output with that for a binarised image.

Only the values that can cross 0.5 affect the binarised image, and a straight-through gradient hides
that. So this attack first chooses their sides, and then matches the output that they give.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nbsupport.attacks.adam import update_moments
from nbsupport.attacks.balls import LinfBall, select_from_ball
from nbsupport.attacks.criterion import Criterion
from nbsupport.attacks.pixels import LEVEL, broadcast_per_image, quantise_images
from nbsupport.attacks.search import Search
from nbsupport.models.network import Network

Filter = Callable[[Tensor], Tensor]
_PATTERN_STEP_SIZE = 0.4
_STEP_FRACTION = 1 / 6  # of the radius


def restrict_bounds(ball: LinfBall, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the bounds of the part of `ball` in which each value is binarised as in `images`."""
    low = ball.low.where(images < 0.5, ball.low.clamp(min=128 * LEVEL))
    high = ball.high.where(images > 0.5, ball.high.clamp(max=127 * LEVEL))
    return low, high


def _find_patterns(network: Network, ball: LinfBall, criterion: Criterion, steps: int) -> Tensor:
    """Return the binarised images of `ball` with the highest margins, by PGD on a relaxation."""
    low, high = ball.low.round(), ball.high.round()
    points = best_patterns = ball.centre.round()
    best_margins = criterion.compute_margin(network(points))
    objective = criterion.bind_objective(Criterion.compute_log_odds)
    for step in range(steps):
        _, (gradient,) = network.compute_gradients(points, objective)
        points = points.add(gradient.sign(), alpha=_PATTERN_STEP_SIZE * (1 - step / steps))
        patterns = points.clamp_(low, high).round()
        margins = criterion.compute_margin(network(patterns))
        best_patterns = patterns.where(broadcast_per_image(margins > best_margins), best_patterns)
        best_margins = margins.maximum(best_margins)
    return best_patterns


@torch.enable_grad()
def _compute_mismatch_gradient(
    network: Network, images: Tensor, filters: Sequence[Filter], probabilities: Tensor
) -> Tensor:
    """Differentiate the cross-entropy to `probabilities` of `images` and of each filtered copy."""
    gradients: list[Tensor] = []
    for indices in torch.arange(len(images)).split(network.batch_size):
        batch = images[indices].requires_grad_()
        views = batch, *(apply_filter(batch) for apply_filter in filters)
        log_probabilities = torch.stack([network(view).log_softmax(1) for view in views])
        gradients += torch.autograd.grad(-(probabilities[indices] * log_probabilities).sum(), batch)
    return torch.cat(gradients)


def run_binarisation_attack(
    search: Search,
    ball: LinfBall,
    indices: Tensor,
    targets: Tensor | None,
    filters: Sequence[Filter],
    steps: int,
) -> None:
    """Attack the images at `indices`, and record every iterate in `search`.

    A pattern is sought for each of `targets` (N, K), if given, and the best is kept. The outputs
    for the image and for its copies under the detector's other `filters` are matched to that one's.
    """
    network, run_count = search.network, 1 if targets is None else targets.shape[1]
    run_indices = indices.repeat_interleave(run_count)
    criterion = search.criterion[run_indices]
    run_criterion = criterion if targets is None else Criterion(targets.flatten(), targeted=True)
    patterns = _find_patterns(network, select_from_ball(ball, run_indices), run_criterion, steps)
    best_runs = criterion.compute_margin(network(patterns)).view(-1, run_count).argmax(1)
    patterns = patterns.unflatten(0, (-1, run_count))[torch.arange(len(indices)), best_runs]
    probabilities, ball = network(patterns).softmax(1), select_from_ball(ball, indices)
    low, high = restrict_bounds(ball, patterns)
    points = ball.centre.clamp(low, high)
    moments = points.new_zeros(2, *points.shape)
    for step in range(steps):
        gradient = _compute_mismatch_gradient(network, points, filters, probabilities)
        mean, deviation = update_moments(moments, gradient, step, (0.9, 0.999))
        step_size = _STEP_FRACTION * ball.eps * (1 - step / steps)
        points = (points - step_size * mean / deviation).clamp(low, high)
        search.evaluate_candidates(quantise_images(points), indices)
