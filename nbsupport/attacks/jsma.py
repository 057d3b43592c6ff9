"""The Jacobian-based saliency map attack (Papernot et al. 2016)."""

import torch
from torch import Tensor

from nbsupport.attacks.criterion import Criterion
from nbsupport.attacks.pixels import quantise_images
from nbsupport.models.network import Network


def jsma(
    network: Network,
    images: Tensor,
    criterion: Criterion,
    *,
    gamma: float = 0.145,
    theta: float = 1.0,
    both_ways: bool = False,
) -> Tensor:
    """Add `theta` to two values per step, modifying at most the fraction `gamma` of the values.

    A value's saliency is the gradient of the criterion's log odds, which compares the target with
    all other classes in one backward pass. `both_ways` also allows adding `-theta`.
    """
    perturbed = images.clone(memory_format=torch.contiguous_format)  # written through a flat view
    values, source_values = perturbed.flatten(1), images.flatten(1)
    # 1 where a value may still increase, and -1 where it may still decrease; 0 elsewhere.
    increase_sign = ((source_values < 1) & (both_ways or theta > 0)).float()
    decrease_sign = -((source_values > 0) & (both_ways or theta < 0)).float()
    indices = torch.arange(len(images), device=images.device)
    remaining_budget = torch.full_like(indices, int(gamma * source_values.shape[1]))[:, None]
    while len(indices):  # terminates, because each value changes monotonically
        batch_criterion = criterion[indices]
        objective = batch_criterion.bind_objective(Criterion.compute_log_odds)
        batch = perturbed.index_select(0, indices)
        logits, (gradient,) = network.compute_gradients(batch, objective)
        gradient = gradient.flatten(1)
        saliency = torch.maximum(
            gradient * increase_sign.index_select(0, indices),
            gradient * decrease_sign.index_select(0, indices),
        )
        is_exhausted = remaining_budget < 1
        if is_exhausted.any():  # values that are already modified cost no further budget
            saliency.masked_fill_(is_exhausted & (values[indices] == source_values[indices]), 0)
        top_saliency, value_indices = saliency.topk(min(2, saliency.shape[1]))
        pair = indices[:, None], value_indices
        old_values, direction = values[pair], gradient.gather(1, value_indices).sign()
        is_unmodified = old_values == source_values[pair]
        is_within_budget = is_unmodified.cumsum(1) <= remaining_budget
        is_success = batch_criterion.is_adversarial(logits)[:, None]
        should_update = (top_saliency > 0) & ~is_success & is_within_budget
        stepped_values = quantise_images(old_values + abs(theta) * direction)
        values[pair] = new_values = torch.where(should_update, stepped_values, old_values)
        increase_sign[pair] *= (new_values < 1) & (new_values >= old_values)
        decrease_sign[pair] *= (new_values > 0) & (new_values <= old_values)
        remaining_budget -= (should_update & is_unmodified).sum(1, keepdim=True)
        is_active = should_update[:, 0]
        indices, remaining_budget = indices[is_active], remaining_budget[is_active]
    return perturbed
