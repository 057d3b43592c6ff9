"""The L2 attack of Carlini and Wagner (2017), adapted to 8-bit images."""

import math

import torch
from torch import Tensor

from nbsupport.attacks.adam import update_moments
from nbsupport.attacks.criterion import Criterion
from nbsupport.attacks.pixels import (
    LEVEL,
    broadcast_per_image,
    compute_l2_norm,
    mask_saturated_pixels,
    quantise_images,
)
from nbsupport.models.network import Network


def cw(
    network: Network,
    images: Tensor,
    criterion: Criterion,
    *,
    confidence: float = 0.0,
    steps: int = 200,
) -> Tensor:
    """Minimise ‖δ‖² + c · max(`confidence` - margin, 0) with `steps` steps of Adam.

    Returns the adversarial 8-bit iterate with the smallest L2 norm, or else the last iterate.
    There is no binary search over whole runs: each image's penalty weight c starts at the value
    for a linear model, increases after each unsuccessful step and decreases after each success.
    """
    objective = criterion.bind_objective(Criterion.compute_margin)
    logits, (gradient,) = network.compute_gradients(images, objective)
    gradient_norm = compute_l2_norm(mask_saturated_pixels(images, gradient)).clamp(min=1e-12)
    max_norm = math.sqrt(images[0].numel())
    margin_deficit = confidence - criterion.compute_margin(logits)
    boundary_distance = (margin_deficit / gradient_norm).clamp(LEVEL, max_norm / 4)
    penalty_weight = 4 * boundary_distance / gradient_norm
    # Adam's steps are of order 1, so δ is in units of each image's expected per-pixel perturbation.
    scale = broadcast_per_image((boundary_distance / max_norm).clamp(min=LEVEL / 2))
    perturbation, moments = images.new_zeros(images.shape), images.new_zeros(2, *images.shape)
    best_images, is_success = images, criterion.is_adversarial(logits, confidence)
    best_norm = torch.zeros_like(gradient_norm).where(is_success, torch.inf)
    for step_index in range(steps):
        active_weight = broadcast_per_image(penalty_weight * ~is_success)
        loss_gradient = 2 * perturbation - active_weight * gradient / scale
        mean, deviation = update_moments(moments, loss_gradient, step_index, (0.8, 0.99))
        learning_rate = 0.01 + math.cos(math.pi / 2 * step_index / steps) ** 2
        perturbation.addcdiv_(mean, deviation, value=-learning_rate)
        perturbation.clamp_(-images / scale, (1 - images) / scale)
        candidates = quantise_images(images + scale * perturbation)
        logits, (gradient,) = network.compute_gradients(candidates, objective)
        is_success = criterion.is_adversarial(logits, confidence)
        norm = compute_l2_norm(candidates - images)
        # Until an image's first success, its latest iterate counts as the best.
        is_better = torch.where(is_success, norm < best_norm, best_norm.isinf())
        best_images = torch.where(broadcast_per_image(is_better), candidates, best_images)
        best_norm = torch.where(is_better & is_success, norm, best_norm)
        growth_factor = torch.where(best_norm.isinf(), 1.2, 1.05).to(penalty_weight.dtype)
        increased_weight = penalty_weight * growth_factor
        penalty_weight = torch.where(is_success, penalty_weight / 1.05, increased_weight)
        penalty_weight.clamp_(max=1e12)
    return best_images
