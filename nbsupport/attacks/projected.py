"""FGSM, BIM, PGD, MI-FGSM and the sieve paper's descent: one projected-gradient loop."""

from collections.abc import Callable

import torch
from torch import Tensor

from nbsupport.attacks.balls import LinfBall
from nbsupport.attacks.criterion import Criterion
from nbsupport.attacks.stepping import GradientFunction, run_step_loop
from nbsupport.errors import require
from nbsupport.models.network import Network


def run_projected_gradient_ascent(
    network: Network,
    start_images: Tensor,
    criterion: Criterion,
    ball: LinfBall,
    step: float,
    steps: int,
    *,
    objective: Callable[[Criterion, Tensor], Tensor] = Criterion.compute_log_odds,
    use_sign: bool = True,
    decay: float | None = None,
    until_success: bool = False,
) -> Tensor:
    """Repeat x ← clip(x + `step` · sign(∇ `objective`)) in `ball`, then quantise x.

    With `decay`, a momentum of L1-normalised gradients replaces the gradient. With `until_success`,
    each image stops at its first adversarial iterate.
    """

    def take_steps(compute_gradients: GradientFunction) -> Tensor:
        low, high, active_criterion = ball.low, ball.high, criterion
        perturbed = iterate = start_images.clamp(low, high)
        indices = torch.arange(len(iterate), device=iterate.device)
        momentum = iterate.new_zeros(len(iterate), 1, 1, 1)
        for _ in range(steps):
            logits, (gradient,) = compute_gradients(
                iterate, active_criterion.bind_objective(objective)
            )
            if decay is not None:
                l1_norm = gradient.abs().sum((1, 2, 3), keepdim=True).clamp(min=1e-37)
                gradient = momentum = (gradient / l1_norm).add_(momentum, alpha=decay)
            if until_success and (is_success := active_criterion.is_adversarial(logits)).any():
                perturbed[indices[is_success]] = iterate[is_success]
                active_criterion = active_criterion[~is_success]
                states = indices, iterate, gradient, momentum, low, high
                indices, iterate, gradient, momentum, low, high = (x[~is_success] for x in states)
                if is_success.all():
                    break
            iterate.add_(gradient.sign() if use_sign else gradient, alpha=step).clamp_(low, high)
        if iterate is not perturbed:
            perturbed[indices] = iterate
        return perturbed

    sign_steps = steps if use_sign and not until_success else 0
    return ball.project(run_step_loop(network, take_steps, len(start_images), sign_steps))


def _resolve_step(step: float | None, eps: float, steps: int) -> float:
    """Validate the sign-gradient step size `step`, or return its default if it is None."""
    if step is None:
        return max(eps / 10, 2.5 * eps / steps)  # the steps can cross the ε-ball (Madry et al.)
    # A step far beyond the ε-ball only jumps between its corners: it was meant in 8-bit levels.
    is_in_levels = step > max(4 * eps, 0.1) or (step >= 1 and step > eps)
    require(
        not is_in_levels,
        f"step={step:g} is too large for eps={eps:g}. Both are fractions of the range [0, 1]: "
        f"for {step:g} levels, pass step={step:g} / 255.",
    )
    return step


def fgsm(
    network: Network,
    images: Tensor,
    criterion: Criterion,
    source_predictions: Tensor | None = None,
    *,
    eps: float = 8 / 255,
) -> Tensor:
    """Take one step of size `eps` along the sign of the gradient (Goodfellow et al. 2015).

    The classes of `images` are written to `source_predictions` (N,), if that is given.
    """
    ball, objective = LinfBall(images, eps), criterion.bind_objective(Criterion.compute_log_odds)
    logits, (gradient,) = network.compute_gradients(images, objective)
    if source_predictions is not None:
        source_predictions.copy_(logits.argmax(1))
    return ball.project(images.add(gradient.sign(), alpha=eps))


def bim(
    network: Network,
    images: Tensor,
    criterion: Criterion,
    *,
    eps: float = 8 / 255,
    step: float | None = None,
    steps: int = 40,
    until_success: bool = False,
) -> Tensor:
    """Take `steps` sign-gradient steps of size `step` within `eps` in L∞ (Kurakin et al. 2017).

    `step` defaults to `eps / 10`, or to `2.5 * eps / steps` if that is larger. `until_success` is
    meant for the universal attack's inner loop. Elsewhere it yields low-margin examples, which
    inflate the detection rate of every confidence-based detector.
    """
    step = _resolve_step(step, eps, steps)
    return run_projected_gradient_ascent(
        network, images, criterion, LinfBall(images, eps), step, steps, until_success=until_success
    )


def pgd(
    network: Network,
    images: Tensor,
    criterion: Criterion,
    *,
    eps: float = 8 / 255,
    step: float | None = None,
    steps: int = 40,
    until_success: bool = False,
) -> Tensor:
    """Run `bim` from a uniformly random point of the ε-ball (Madry et al. 2018)."""
    step = _resolve_step(step, eps, steps)
    ball = LinfBall(images, eps)
    return run_projected_gradient_ascent(
        network, ball.sample_points(), criterion, ball, step, steps, until_success=until_success
    )


def mifgsm(
    network: Network,
    images: Tensor,
    criterion: Criterion,
    *,
    eps: float = 8 / 255,
    step: float | None = None,
    steps: int = 10,
    decay: float = 1.0,
) -> Tensor:
    """Run `bim` on a momentum of L1-normalised gradients (Dong et al. 2018), which transfers well.

    `step` defaults to `eps / steps`, and each step multiplies the momentum by `decay`.
    """
    step = eps / steps if step is None else _resolve_step(step, eps, steps)
    ball = LinfBall(images, eps)
    return run_projected_gradient_ascent(network, images, criterion, ball, step, steps, decay=decay)


def run_targeted_descent(
    network: Network,
    images: Tensor,
    criterion: Criterion,
    *,
    eps: float = 1.0,
    step: float = 0.01,
    steps: int = 500,
) -> Tensor:
    """Run gradient descent on the target's cross-entropy, with the learning rate `step`.

    This is the sieve paper's attack. The paper calls it FGSM when it is unbounded (`eps=1`), and
    PGD in a smaller ε-ball.
    """
    ball, objective = LinfBall(images, eps), Criterion.compute_log_probability
    return run_projected_gradient_ascent(
        network, images, criterion, ball, step, steps, objective=objective, use_sign=False
    )
