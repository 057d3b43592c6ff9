"""Targeted PGD on the classifier and on a detector's robust surrogate at once.

A detector scores the class that is predicted, so until that class changes, its gradient defends the
source image. The surrogate is by far the harder model to move, so this attack starts on it at once.
"""

import math

import torch
from torch import Tensor

from nbsupport.attacks.balls import Ball, select_from_ball
from nbsupport.attacks.criterion import AttackedDetector, Criterion
from nbsupport.attacks.pixels import broadcast_per_image, normalise_l2
from nbsupport.attacks.search import Search

_MOMENTUM = 0.6


@torch.enable_grad()
def _compute_surrogate_gradient(
    detector: AttackedDetector, images: Tensor, targets: Tensor
) -> Tensor:
    """Return the gradient of the surrogate's margin for `targets` (N,)."""
    gradients: list[Tensor] = []
    for indices in torch.arange(len(images)).split(detector.network.batch_size):
        batch = images[indices].requires_grad_()
        logits = detector.compute_surrogate_logits(batch)
        assert logits is not None
        margins = Criterion(targets[indices], targeted=True).compute_margin(logits)
        gradients += torch.autograd.grad(margins.sum(), batch)
    return torch.cat(gradients)


def _run_towards_targets(
    search: Search, ball: Ball, indices: Tensor, targets: Tensor, steps: int
) -> None:
    """Run once for each pair of `indices` and `targets`, and record every iterate in `search`."""
    detector, ball = search.criterion.detector, select_from_ball(ball, indices)
    assert detector is not None
    point, velocity = ball.centre, torch.zeros_like(ball.centre)
    weight = torch.full_like(point[:, :1, :1, :1], 0.3)  # of the classifier: a Lagrange multiplier
    for step in range(steps + 1):
        candidates, criterion = ball.project(point), Criterion(targets, targeted=True)
        objective = criterion.bind_objective(Criterion.compute_log_odds)
        logits, (gradient,) = search.network.compute_gradients(candidates, objective)
        detector_gradient = torch.zeros_like(gradient)
        scores = search.score_candidates(indices, candidates, logits, detector_gradient)
        search.record_candidates(indices, candidates, scores)
        is_on_target = broadcast_per_image(criterion.is_adversarial(logits))
        weight = torch.where(is_on_target, weight / 1.3, weight * 1.3).clamp(0.01, 10)
        # On the target, the detector's own gradient covers the surrogate and any other member.
        surrogate_gradient = _compute_surrogate_gradient(detector, candidates, targets)
        evasion = normalise_l2((-detector_gradient).where(is_on_target, surrogate_gradient))
        velocity = _MOMENTUM * velocity + evasion + weight * normalise_l2(gradient)
        step_size = ball.eps * (0.03 + 0.5 * math.cos(math.pi / 2 * step / steps) ** 2)
        point = ball.clip_points(point + step_size * ball.compute_direction(point, velocity))
        if (is_done := search.is_success[indices]).all():
            break
        if is_done.any():
            state = indices, targets, point, velocity, weight
            indices, targets, point, velocity, weight = (item[~is_done] for item in state)
            ball = select_from_ball(ball, ~is_done)


def run_joint_pgd(
    search: Search, ball: Ball, indices: Tensor, target_count: int, steps: int
) -> None:
    """Attack the images at `indices` towards the surrogate's `target_count` nearest classes.

    It does nothing unless `search.criterion` has a detector with a robust surrogate.
    """
    detector = search.criterion.detector
    if detector is None or not len(indices):
        return
    if (logits := detector.compute_surrogate_logits(ball.centre[indices])) is None:
        return
    is_adversarial = search.criterion[indices].compute_class_mask(logits.shape[1])
    adversarial_logits = logits.where(is_adversarial, -torch.inf)
    top_logits, targets = adversarial_logits.topk(min(target_count, logits.shape[1]))
    is_valid = top_logits.isfinite()
    run_indices = indices[:, None].expand_as(targets)[is_valid]
    if len(run_indices):
        _run_towards_targets(search, ball, run_indices, targets[is_valid], steps)
