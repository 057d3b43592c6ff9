"""The adaptive white-box attack: Orthogonal PGD (Bryniarski et al. 2022) with a minimal ε."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from nbsupport.attacks.adam import update_moments
from nbsupport.attacks.criterion import Criterion
from nbsupport.attacks.pixels import (
    LEVEL,
    broadcast_per_image,
    compute_linf_levels,
    normalise_l2,
    quantise_images,
    sample_uniform,
)
from nbsupport.errors import require
from nbsupport.models.network import Network
from nbsupport.progress import show_progress

# (candidates, the index of each one's source image) -> (the loss to minimise, the flagged mask)
DetectorLoss = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def convert_to_levels(eps: float | Tensor) -> Tensor:
    """Return the number of whole 1/255 steps within `eps`, or within each of its elements."""
    # 255 * (8 / 255) may round to slightly less than 8.
    return torch.as_tensor(255 * eps + 1e-4).floor().float()


@torch.enable_grad()
def _compute_descent_direction(
    detector_loss: DetectorLoss, images: Tensor, source_indices: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the unit descent direction of `detector_loss` and the flagged mask (N,)."""
    loss, is_flagged = detector_loss(images.requires_grad_(), source_indices)
    if not (loss.requires_grad and is_flagged.any()):  # a decision tree has no gradient
        return torch.zeros_like(images), is_flagged
    (gradient,) = torch.autograd.grad(loss.sum(), images, materialize_grads=True)
    require(gradient.sum().isfinite(), "The detector returned NaN or infinite gradients.")
    return -normalise_l2(gradient), is_flagged


def _compute_direction(
    network: Network,
    candidates: Tensor,
    criterion: Criterion,
    detector_loss: DetectorLoss | None,
    source_indices: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the unit direction of each candidate's next step, and the success mask (N,)."""
    logits, (gradient,) = network.compute_gradients(
        candidates, criterion.bind_objective(Criterion.compute_log_odds)
    )
    direction, is_success = normalise_l2(gradient), criterion.is_adversarial(logits)
    if detector_loss is not None and is_success.any():
        for batch in is_success.nonzero()[:, 0].split(network.batch_size):
            descent, is_flagged = _compute_descent_direction(
                detector_loss, candidates[batch], source_indices[batch]
            )
            dot_product = (descent * direction[batch]).sum((1, 2, 3), keepdim=True)
            opposing_component = dot_product.clamp(max=0) * direction[batch]
            direction[batch] = normalise_l2(descent - opposing_component)
            is_success[batch] = ~is_flagged
    direction[is_success] = 0  # the projection onto the smaller ε-ball moves these images
    return direction, is_success


def _apply_box_blur(direction: Tensor) -> Tensor:
    """Apply a 3×3 mean filter twice."""
    for _ in range(2):
        direction = F.avg_pool2d(direction, 3, 1, 1)
    return direction


def run_orthogonal_pgd(
    network: Network,
    images: Tensor,
    criterion: Criterion,
    *,
    eps: float | Tensor | None = None,
    steps: int = 80,
    learning_rate: float = 0.2,
    targets: Tensor | None = None,
    start: Tensor | None = None,
    noise: float = 0.0,
    smooth: bool = False,
    mask: Tensor | None = None,
    min_levels: Tensor | None = None,
    detector_loss: DetectorLoss | None = None,
) -> Tensor:
    """Search for an adversarial 8-bit image that `criterion.detector` does not flag.

    A step follows the classifier's gradient until the image is adversarial. From then on it
    descends the detector's loss, without the component that opposes the classifier's gradient.

    Parameters
    ----------
    network : Network
        The classifier.
    images : Tensor
        The source images (N, C, H, W), in [0, 1].
    criterion : Criterion
        The adversarial classes, on the network's device, and the detector, if there is one.
    eps : float or Tensor, optional
        A fixed L∞ radius, or one for each image, within which an image stops at its first success.
        By default it grows until the first success and shrinks after each, to find the smallest.
    steps : int
        The iteration count.
    learning_rate : float
        The first step size, as a fraction of the radius.
    targets : Tensor, optional
        Adversarial class indices (N, K). Each image is then attacked once for each, in one batch.
    start : Tensor, optional
        The initial iterates. The default is `images`.
    noise : float
        The amplitude of a uniform random start, as a fraction of the radius.
    smooth : bool
        Whether to blur the direction of the early steps.
    mask : Tensor, optional
        True for the pixel values that a step may change.
    min_levels : Tensor, optional
        For each image, the L∞ norm in steps of 1/255 at which its search stops. The default is 1.
    detector_loss : DetectorLoss, optional
        Replaces the detector's own `compute_evasion_loss`.

    Returns
    -------
    Tensor
        The adversarial images. An image without a success is returned unchanged.

    Raises
    ------
    InputError
        If `steps` is less than 1, or the detector's gradient is not finite.
    """
    require(steps >= 1, f"steps must be at least 1, not {steps}.")
    detector, device = criterion.detector, network.device
    if detector_loss is None and detector is not None:
        detector_loss = lambda batch, _: detector.compute_evasion_loss(batch)  # noqa: E731
    image_count, run_count = len(images), 1 if targets is None else targets.shape[1]
    source_indices = torch.arange(image_count, device=device).repeat_interleave(run_count)
    if targets is not None:
        criterion = Criterion(targets.flatten(), True, min_logit_range=criterion.min_logit_range)
    sources = images.to(device)[source_indices]
    iterates = sources.clone() if start is None else start.to(device)[source_indices]
    best_images, best_levels = sources.clone(), sources.new_full((len(sources),), torch.inf)
    radius_levels = compute_linf_levels(sources, iterates).clamp(min=1)
    final_levels: Tensor | int = 1 if min_levels is None else min_levels.to(device)
    if eps is not None:
        final_levels = convert_to_levels(eps).to(device).expand(image_count)
        radius_levels = final_levels[source_indices]
    if noise:
        amplitude = broadcast_per_image(noise * LEVEL * radius_levels)
        iterates += amplitude * sample_uniform(iterates.shape, device)
    moments = sources.new_zeros(2, *sources.shape)
    growth_factor = 255 ** (1.5 / steps)  # the radius is 255 levels for the last third of the steps
    for step in show_progress(range(steps), "Evading"):
        is_active = best_levels.view(image_count, run_count).amin(1) > final_levels
        indices = is_active[source_indices].nonzero()[:, 0]
        if not len(indices):
            break
        # The extra 0.49 levels admit every value that rounds into the ε-ball.
        radius = broadcast_per_image(LEVEL * (radius_levels[indices].floor() + 0.49))
        centres = sources[indices]
        points = iterates[indices].clamp(centres - radius, centres + radius).clamp_(0, 1)
        candidates = quantise_images(points)
        direction, is_success = _compute_direction(
            network, candidates, criterion[indices], detector_loss, source_indices[indices]
        )
        levels = compute_linf_levels(centres, candidates)
        is_improved = is_success & (levels < best_levels[indices])
        best_images[indices[is_improved]] = candidates[is_improved]
        best_levels[indices[is_improved]] = levels[is_improved]
        if eps is None:
            radius_levels = torch.where(
                best_levels.isinf(), radius_levels * growth_factor, 0.9 * best_levels
            ).clamp(1, 255)
            radius = broadcast_per_image(LEVEL * (radius_levels[indices].floor() + 0.49))

        if smooth:
            blurred = _apply_box_blur(direction)
            direction = normalise_l2(blurred.lerp(direction, (step / steps) ** 2))
        if mask is not None:
            direction = normalise_l2(direction * mask[source_indices[indices]])
        active_moments = moments[:, indices]
        mean, deviation = update_moments(active_moments, direction, step, (0.5, 0.95))
        moments[:, indices] = active_moments
        step_size = learning_rate * (0.1 + math.cos(math.pi / 2 * step / steps) ** 2)
        iterates[indices] = points + step_size * radius * mean / deviation
    best_runs = best_levels.view(image_count, run_count).argmin(1)
    first_runs = run_count * torch.arange(image_count, device=device)
    return best_images[first_runs + best_runs].to(images.device)


def compute_texture_mask(images: Tensor) -> Tensor:
    """Mark the values whose 3×3 neighbourhood has a larger range than the image's median range.

    A perturbation is harder to detect in textured regions.
    """
    local_ranges = F.max_pool2d(images, 3, 1, 1) + F.max_pool2d(-images, 3, 1, 1)
    return local_ranges > broadcast_per_image(local_ranges.flatten(1).median(1).values)
