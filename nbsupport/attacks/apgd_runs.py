"""The step loops of Auto-PGD: for the highest margin, or until each image's first success."""

from functools import partial

import torch
from torch import Tensor

from nbsupport.attacks.apgd_state import Runs, start_runs
from nbsupport.attacks.balls import Ball, LinfBall, select_from_ball
from nbsupport.attacks.pixels import broadcast_per_image
from nbsupport.attacks.search import Search
from nbsupport.attacks.stepping import GradientFunction, run_step_loop


def _maximise_margin(
    runs: Runs, ball: Ball, steps: int, compute_gradients: GradientFunction
) -> Tensor:
    """Take all `steps`, and return each run's iterate with the highest margin."""
    best_images, best_margin = runs.point, runs.best_loss.float()
    for step_count in range(steps + 1):
        candidates = ball.project(runs.point)
        logits, (gradient,) = compute_gradients(candidates, runs.compute_loss)
        margin = runs.criterion.compute_margin(logits)
        best_images = candidates.where(broadcast_per_image(margin >= best_margin), best_images)
        best_margin = margin.maximum(best_margin)
        runs.record_loss(runs.compute_loss(logits).double(), gradient)
        runs.take_step(ball, step_count, steps)
    return best_images


def _run_until_success(runs: Runs, ball: Ball, steps: int, search: Search) -> None:
    """Record every iterate in `search`, and drop the runs whose image has a success."""
    for step_count in range(steps + 1):
        candidates = ball.project(runs.point)
        logits, (gradient,) = search.network.compute_gradients(candidates, runs.compute_loss)
        loss = runs.compute_loss(logits).double()
        if search.criterion.detector is None:
            scores = search.score_candidates(runs.indices, candidates, logits)
        else:
            detector_gradient = torch.zeros_like(gradient)
            scores = search.score_candidates(runs.indices, candidates, logits, detector_gradient)
            is_on_target = runs.criterion.is_adversarial(logits)
            if runs.targets is not None:
                is_on_target &= logits.argmax(1) == runs.targets
            gradient = runs.add_evasion_direction(gradient, detector_gradient, is_on_target)
            loss = scores.where(is_on_target, loss.atan())
        search.record_candidates(runs.indices, candidates, scores)
        runs.record_loss(loss, gradient)
        if (is_done := search.is_success[runs.indices]).any():
            if is_done.all():
                break
            runs, ball = runs.select_runs(~is_done), select_from_ball(ball, ~is_done)
        runs.take_step(ball, step_count, steps)


def run_apgd(
    search: Search,
    ball: Ball,
    indices: Tensor,
    targets: Tensor | None,
    clean_logits: Tensor,
    steps: int,
    until_success: bool,
) -> None:
    """Run APGD from a random start for each of `indices`, and record the best iterates in `search`.

    The loss is the DLR loss towards `targets`, or else the cross-entropy. It is evaluated at the
    8-bit projection of each point, so that every iterate is a valid result. Only a search
    `until_success` evades a detector.
    """
    if not len(indices):
        return
    ball = select_from_ball(ball, indices)
    point = ball.clip_points(ball.sample_points())
    create_runs = partial(start_runs, ball, point, indices, search.criterion, targets, clean_logits)
    if until_success:
        _run_until_success(create_runs(), ball, steps, search)
        return
    best_images = run_step_loop(
        search.network,
        lambda compute_gradients: _maximise_margin(create_runs(), ball, steps, compute_gradients),
        len(indices),
        sign_steps=steps if isinstance(ball, LinfBall) else 0,
    )
    search.evaluate_candidates(best_images, indices)
