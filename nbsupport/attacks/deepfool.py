"""DeepFool (Moosavi-Dezfooli et al. 2016), adapted to 8-bit images."""

from functools import partial

import torch
from torch import Tensor

from nbsupport.attacks.criterion import Criterion
from nbsupport.attacks.pixels import (
    LEVEL,
    broadcast_per_image,
    compute_l2_norm,
    mask_saturated_pixels,
    quantise_images,
)
from nbsupport.models.network import Network

_CANDIDATE_PERIOD = 8  # in steps. The first two of each period compare all candidates
_MAX_LINE_SEARCH_STEPS = 4
_MAX_SCALE_RATIO = 0.98  # a smaller reduction of the norm is not worth a forward pass


def _compute_excess_margin(criterion: Criterion, logits: Tensor) -> Tensor:
    """Compute the margin (N,) less its tolerance, which is positive exactly for a success."""
    return criterion.compute_margin(logits) - criterion.compute_tolerance(logits)


def _compute_candidate_margins(count: int, criterion: Criterion, logits: Tensor) -> Tensor:
    """Compute the margins (N, `count`) of the adversarial classes with the highest logits."""
    adversarial_logits, benign_logits = criterion.split_logits(logits)
    return adversarial_logits.topk(count).values - benign_logits.amax(1, keepdim=True)


def _find_nearest_boundary(margins: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distance and unit direction, from `margins` (N, k) and `gradients` (k, N, ...)."""
    gradient_norms = compute_l2_norm(gradients).clamp(min=1e-20)
    distance, candidate_index = (margins.T.abs() / gradient_norms).min(0)
    nearest = candidate_index, torch.arange(len(margins), device=margins.device)
    return distance, gradients[nearest] / broadcast_per_image(gradient_norms[nearest])


def _shorten_perturbations(
    network: Network,
    sources: Tensor,
    images: Tensor,
    criterion: Criterion,
    margins: Tensor,
    overshoot: float,
) -> Tensor:
    """Move the adversarial `images` back to `overshoot` beyond the boundary, by a line search.

    `margins` (2, N) are those of `sources` and `images`. A step from a flat region of the model
    can end far beyond the boundary. The results are 8-bit images, and stay adversarial.
    """
    shortened = quantise_images(images)
    scales = torch.stack([torch.zeros_like(margins[0]), torch.ones_like(margins[0])])
    for _ in range(_MAX_LINE_SEARCH_STEPS):
        # On a convex margin the secant alone would stall near the source, so it at least bisects.
        secant_root = (margins[0] / (margins[0] - margins[1])).clamp(min=0.5)
        scale = (1 + overshoot) * scales[0].lerp(scales[1], secant_root)
        is_bracketed = (margins[0] < 0) & (margins[1] > 0)
        indices = (is_bracketed & (scale < _MAX_SCALE_RATIO * scales[1])).nonzero()[:, 0]
        if not len(indices):
            break
        scale = scale[indices]
        points = quantise_images(sources[indices].lerp(images[indices], broadcast_per_image(scale)))
        margin = _compute_excess_margin(criterion[indices], network(points))
        shortened[indices[margin > 0]] = points[margin > 0]
        side = (margin > 0).long()
        scales[side, indices], margins[side, indices] = scale, margin
    return shortened


def deepfool(
    network: Network,
    images: Tensor,
    criterion: Criterion,
    *,
    overshoot: float = 0.02,
    steps: int = 100,
    candidates: int = 3,
) -> Tensor:
    """Step to the nearest linearised decision boundary until the 8-bit image is adversarial.

    There are at most `steps` steps, each lengthened by the fraction `overshoot`. A half step comes
    before them, since the linearisation at the source image is the least accurate. The first steps
    compare the `candidates` wrong classes with the highest logits, and most others the top one.
    """
    max_candidates = int(criterion.compute_class_mask(network.class_count).sum(1).max())
    points, margins = images.clone(), images.new_zeros(2, len(images))
    indices, candidate_images = torch.arange(len(images), device=images.device), images
    for step_index in range(steps + 1):
        count = min(candidates, max_candidates) if step_index % _CANDIDATE_PERIOD < 2 else 1
        batch_criterion, batch = criterion[indices], points[indices]
        compute_margins = partial(_compute_candidate_margins, count)
        objective = batch_criterion.bind_objective(compute_margins)
        logits, gradients = network.compute_gradients(candidate_images, objective)
        margin = _compute_excess_margin(batch_criterion, logits)
        margins[min(step_index, 1) :, indices] = margin
        if not (is_active := margin <= 0).any():
            break
        distance, direction = _find_nearest_boundary(
            compute_margins(batch_criterion, logits), mask_saturated_pixels(batch, gradients)
        )
        # A step that quantisation removes would stall the attack just before the boundary.
        min_distance = LEVEL / 4 / direction.abs().amax((1, 2, 3)).clamp(min=1e-20)
        distance = (distance if step_index else distance / 2).maximum(min_distance)
        batch = batch + direction * broadcast_per_image((1 + overshoot) * distance)
        indices, batch = indices[is_active], batch[is_active].clamp_(0, 1)
        points[indices], candidate_images = batch, quantise_images(batch)
    shortened = _shorten_perturbations(network, images, points, criterion, margins, overshoot)
    return shortened.where(broadcast_per_image(margins[0] <= 0), images)
