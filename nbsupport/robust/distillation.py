"""The training loop that teaches a surrogate the network's outputs. It needs no labels."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from nbsupport.errors import require
from nbsupport.inputs import convert_images
from nbsupport.models.network import Network
from nbsupport.models.training import shift_randomly
from nbsupport.progress import show_progress
from nbsupport.storage import Stored

MAX_SCALE_IMAGES = 1000  # the images from which the scale of the logits is estimated
_MAX_GRADIENT_NORM = 5


class Recipe(Stored, tag="SurrogateRecipe"):
    """How a robust surrogate is trained. The network labels augmented images anew."""

    eps: float  # the L∞ radius of the perturbations
    steps: int
    batch_size: int = 128
    learning_rate: float = 0.008
    clean_weight: float = 1.0  # of the loss on clean images; the robust loss has weight 1
    label_margin: float = 3.5  # the soft labels' median gap between the two largest logits
    max_shift: int = 0  # in pixels, for half of the images
    flip: bool = False
    mixup_rate: float = 0.0  # the fraction of images that are blended with another
    # Certified training only:
    bound_weight: float = 0.1  # of the IBP bound in the worst-case margins; the rest is an attack
    width: int = 16
    hidden_units: int = 128
    deep_stages: tuple[int, ...] = ()


def compute_temperature(network: Network, images: Tensor, recipe: Recipe) -> float:
    """Return the divisor that gives the network's logits the recipe's `label_margin`."""
    first, second = network(images[:MAX_SCALE_IMAGES]).topk(2).values.unbind(1)
    return float((first - second).median()) / recipe.label_margin or 1.0


def _augment_images(images: Tensor, recipe: Recipe) -> Tensor:
    shift_draws, flip_draws, mixup_draws, weights = torch.rand(4, len(images), 1, 1, 1).to(images)
    if recipe.max_shift:
        shifted = shift_randomly(images, recipe.max_shift, torch.default_generator)
        images = torch.where(shift_draws < 0.5, shifted, images)
    if recipe.flip:
        images = torch.where(flip_draws < 0.5, images.flip(3), images)
    return images.lerp(images.roll(1, 0), weights / 2 * (mixup_draws < recipe.mixup_rate))


def generate_batches(
    network: Network, images: Tensor, recipe: Recipe
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield float32 images and the network's logits on its device, epoch after shuffled epoch."""
    is_augmented = recipe.max_shift or recipe.flip or recipe.mixup_rate
    cached_logits = torch.empty(len(images), network.class_count)
    is_cached = False
    while True:
        order = torch.randperm(len(images))
        for indices in order.tensor_split(max(1, len(images) // recipe.batch_size)):
            batch = convert_images(images[indices]).to(network.device)
            if is_augmented:
                batch = _augment_images(batch, recipe)
            with torch.no_grad():
                logits = cached_logits[indices] if is_cached else network(batch)
            if not is_augmented:
                cached_logits[indices] = logits.cpu()
            yield batch.contiguous(memory_format=torch.channels_last), logits.to(network.device)
        is_cached = not is_augmented


@torch.enable_grad()
def minimise_loss(
    groups: list[dict[str, Any]], compute_loss: Callable[[float], Tensor], recipe: Recipe
) -> None:
    """Run AdamW on the parameter `groups`. `compute_loss` takes the fraction of steps done."""
    optimiser = torch.optim.AdamW(
        groups, recipe.learning_rate, betas=(0.9, 0.99), weight_decay=0.02, fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser,
        lambda step: min(30 * (step + 1) / recipe.steps, 1, (1 - step / recipe.steps) / 0.6),
    )
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    for step in show_progress(range(recipe.steps), "Training the robust surrogate"):
        compute_loss((step + 1) / recipe.steps).backward()
        torch.nn.utils.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    require(
        all(parameter.isfinite().all() for parameter in parameters),
        "The robust surrogate's training diverged: its weights are NaN or infinite.",
    )
