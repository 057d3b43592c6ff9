"""The optimiser of Auto-PGD (Croce and Hein 2020): its losses, momentum and step-size control."""

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from nbsupport.attacks.balls import Ball
from nbsupport.attacks.criterion import Criterion, compute_logit_range
from nbsupport.attacks.pixels import broadcast_per_image, normalise_l2

_MOMENTUM = 0.25
_MIN_INCREASE_FRACTION = 0.75  # of the steps between two checkpoints, to keep the step size
_NORMALISED_LOGIT_RANGE = 10.0  # typical of trained classifiers


def compute_targeted_dlr(criterion: Criterion, targets: Tensor, logits: Tensor) -> Tensor:
    """Compute the targeted difference-of-logits-ratio loss (N,), which an attack maximises.

    Its denominator needs 4 classes. With fewer, the loss is the numerator alone.
    """
    _, benign_logits = criterion.split_logits(logits)
    difference = logits.gather(1, targets[:, None])[:, 0] - benign_logits.amax(1)
    if logits.shape[1] < 4:
        return difference
    first, _, third, fourth = logits.topk(4).values.unbind(1)
    return difference / (first - (third + fourth) / 2 + 1e-12)


@cache
def list_checkpoints(steps: int) -> dict[int, int]:
    """Map each step count after which the step size may be halved to the steps since the last."""
    interval, decrement, min_interval = (max(1, steps * percent // 100) for percent in (22, 3, 6))
    checkpoints, step_count = {}, interval
    while step_count < steps:
        checkpoints[step_count] = interval
        interval = max(interval - decrement, min_interval)
        step_count += interval
    return checkpoints


@dataclass
class Runs:
    """The state of a batch of APGD runs. Several runs may attack one image, with other targets."""

    indices: Tensor
    criterion: Criterion
    targets: Tensor | None
    temperature: Tensor
    step_size: Tensor
    point: Tensor
    previous_point: Tensor
    best_point: Tensor
    gradient: Tensor
    best_gradient: Tensor
    loss: Tensor
    best_loss: Tensor
    checkpoint_loss: Tensor  # the best loss at the last checkpoint, or -inf if that halved the step
    increase_count: Tensor
    evasion_direction: Tensor
    evasion_weight: Tensor

    def select_runs(self, mask: Tensor) -> "Runs":
        """Return the state of the runs where `mask` is true."""
        positions = mask.nonzero()[:, 0]
        states = {name: state[positions] for name, state in vars(self).items() if state is not None}
        return replace(self, **states)

    def compute_loss(self, logits: Tensor, batch: slice = slice(None)) -> Tensor:
        """Compute the DLR loss towards `targets`, or else the cross-entropy, for `batch`."""
        criterion, logits = self.criterion[batch], logits / self.temperature[batch]
        if self.targets is None:
            return criterion.compute_log_odds(logits)
        return compute_targeted_dlr(criterion, self.targets[batch], logits)

    def record_loss(self, loss: Tensor, gradient: Tensor) -> None:
        """Record the `loss` and the `gradient` at `point`."""
        self.increase_count += loss > self.loss
        is_best = broadcast_per_image(loss >= self.best_loss)
        self.best_point = self.point.where(is_best, self.best_point)
        self.best_gradient = gradient.where(is_best, self.best_gradient)
        self.loss, self.gradient, self.best_loss = loss, gradient, loss.maximum(self.best_loss)

    def _halve_stalled_steps(self, interval: int) -> None:
        """Halve the step size where the last `interval` steps stalled, and go back to the best."""
        is_oscillating = self.increase_count <= _MIN_INCREASE_FRACTION * interval
        is_stalled = is_oscillating | (self.best_loss <= self.checkpoint_loss)
        self.checkpoint_loss = self.best_loss.masked_fill(is_stalled, -torch.inf)
        self.increase_count.zero_()
        mask = broadcast_per_image(is_stalled)
        self.step_size = (self.step_size / 2).where(mask, self.step_size)
        self.point = self.best_point.where(mask, self.point)
        self.gradient = self.best_gradient.where(mask, self.gradient)

    def take_step(self, ball: Ball, step_count: int, steps: int) -> None:
        """Take a projected steepest-ascent step with momentum, after `step_count` of `steps`."""
        if interval := list_checkpoints(steps).get(step_count):
            self._halve_stalled_steps(interval)
        momentum = _MOMENTUM if step_count else 0
        direction = ball.compute_direction(self.point, self.gradient)
        stepped_point = ball.clip_points(self.point.addcmul(self.step_size, direction))
        mixed_point = stepped_point.lerp_(2 * self.point - self.previous_point, momentum)
        self.previous_point, self.point = self.point, ball.clip_points(mixed_point)

    def add_evasion_direction(
        self, gradient: Tensor, detector_gradient: Tensor, is_on_target: Tensor
    ) -> Tensor:
        """Add the detector's descent direction to the classifier's `gradient`, both of norm 1.

        Its weight is a Lagrange multiplier: it grows while the classifier's constraint holds
        (`is_on_target`), and shrinks otherwise. The direction is only updated where it holds,
        because elsewhere most detectors' gradients point back to the source image.
        """
        mask = broadcast_per_image(is_on_target)
        direction = self.evasion_direction.lerp(-normalise_l2(detector_gradient), 0.5)
        self.evasion_direction = direction.where(mask, self.evasion_direction)
        # Shrinking faster than growing keeps most iterates on the adversarial side.
        weight = torch.where(mask, self.evasion_weight * 1.3, self.evasion_weight / 1.6)
        self.evasion_weight = weight.clamp(0.1, 10)
        return normalise_l2(gradient) + self.evasion_weight * normalise_l2(self.evasion_direction)


def start_runs(
    ball: Ball,
    point: Tensor,
    indices: Tensor,
    criterion: Criterion,
    targets: Tensor | None,
    clean_logits: Tensor,
) -> Runs:
    """Initialise one run for each of `indices`, at its `point` in `ball`."""
    zeros, ones = torch.zeros_like(point), point.new_ones(len(point), 1, 1, 1)
    no_loss = point.new_full((len(point),), -torch.inf, dtype=torch.float64)
    # A temperature makes the cross-entropy independent of the logits' scale.
    logit_range = compute_logit_range(clean_logits[indices])
    temperature = (logit_range / _NORMALISED_LOGIT_RANGE).masked_fill(logit_range == 0, 1)
    return Runs(
        indices=indices,
        criterion=criterion[indices],
        targets=targets,
        temperature=temperature[:, None],
        step_size=2 * ball.eps * ones,
        point=point,
        previous_point=point,
        best_point=point,
        gradient=zeros,
        best_gradient=zeros,
        loss=-no_loss,
        best_loss=no_loss,
        checkpoint_loss=no_loss,
        increase_count=torch.zeros_like(indices),
        evasion_direction=zeros,
        evasion_weight=ones,
    )
