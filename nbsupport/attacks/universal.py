"""The universal adversarial perturbation (Moosavi-Dezfooli et al. 2017)."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

from nbsupport.attacks.balls import LinfBall
from nbsupport.attacks.criterion import Criterion
from nbsupport.attacks.deepfool import deepfool
from nbsupport.attacks.jsma import jsma
from nbsupport.attacks.pixels import run_chunks
from nbsupport.attacks.projected import bim, fgsm, pgd
from nbsupport.errors import get_choice, require
from nbsupport.inputs import Array, convert_images
from nbsupport.models.network import Network

_INNER_BATCH_SIZE = 50  # images per inner attack; the original algorithm uses 1
_MAX_BLOCK_SIZE = 1000  # images that evaluate an update. With all, a pass would take quadratic time
_MAX_BLOCK_VALUES = 2**24  # bounds the memory of a block of large images
InnerAttack = Callable[[Network, Tensor, Criterion], Tensor]


def _build_inner_attack(name: str, eps: float) -> InnerAttack:
    """Return the attack `name` with its settings bound. DeepFool and JSMA ignore `eps`."""
    inner_attacks: dict[str, InnerAttack] = {
        "fgsm": partial(fgsm, eps=eps),
        "bim": partial(bim, eps=eps, step=0.01, steps=100, until_success=True),
        "pgd": partial(pgd, eps=eps, step=0.01, steps=100, until_success=True),
        "deepfool": deepfool,
        # Perturbations that only increase values would sum to a uniform brightness shift.
        "jsma": partial(jsma, both_ways=True),
    }
    return get_choice(inner_attacks, name, "inner attack")


def _generate_updates(
    network: Network,
    inner_attack: InnerAttack,
    images: Tensor,
    criterion: Criterion,
    perturbation: Tensor,
    eps: float,
) -> Iterator[tuple[float, Tensor]]:
    """Yield the success rate on `images` and the perturbation: initially, and after each update.

    Each update attacks the next batch of images that are not yet adversarial.
    """
    ball = LinfBall(images, eps)

    def evaluate_perturbation(candidate: Tensor) -> tuple[float, Tensor, Tensor]:
        is_success = criterion.is_adversarial(network(ball.project(images + candidate)))
        return float(is_success.float().mean()), candidate, is_success

    success_rate, perturbation, is_success = evaluate_perturbation(perturbation)
    yield success_rate, perturbation
    pending = torch.arange(len(images), device=images.device)
    while len(pending := pending[~is_success[pending]]):
        indices, pending = pending[:_INNER_BATCH_SIZE], pending[_INNER_BATCH_SIZE:]
        batch = ball.project(images + perturbation)[indices]
        update_sum = (inner_attack(network, batch, criterion[indices]) - batch).sum(0)
        # The sum suits small updates, but large ones would overwrite the fitted perturbation.
        updates = (update_sum / len(indices) ** exponent for exponent in (0, 0.5, 1))
        candidates = ((perturbation + update).clamp(-eps, eps) for update in updates)
        success_rate, perturbation, is_success = max(
            map(evaluate_perturbation, candidates), key=itemgetter(0)
        )
        yield success_rate, perturbation


def add_universal_perturbation(
    network: Network,
    images: Tensor,
    criterion: Criterion,
    *,
    inner: str = "deepfool",
    eps: float = 0.2,
    inner_eps: float = 0.1,
    passes: int = 20,
    enough: float = 0.8,
    fit_images: Array | None = None,
) -> Tensor:
    """Add the same perturbation, of L∞ norm at most `eps`, to every image.

    It is fitted on `fit_images`, or else on `images`. Each of at most `passes` passes adds the
    `inner` attack's perturbations of the images that are not yet adversarial, until the success
    rate reaches `enough`. The perturbation with the highest success rate is used. `images` may
    be uint8 and on any device: they are converted block by block.
    """
    inner_attack, training_images = _build_inner_attack(inner, inner_eps), images
    if fit_images is not None:
        require(
            not criterion.targeted,
            "fit_images must be None with targets: a targeted perturbation is fitted on images.",
        )
        training_images = network.validate_images(fit_images)
        criterion = replace(criterion, classes=network.predict(training_images).to(network.device))
    indices = criterion.compute_class_mask(network.class_count).any(1).nonzero()[:, 0].cpu()
    require(len(indices), "All fit_images are predicted as target_classes: pass other images.")
    perturbation = torch.zeros(network.shape, dtype=torch.float32, device=network.device)
    best_rate, best_perturbation = -1.0, perturbation
    memory_limit = max(_INNER_BATCH_SIZE, _MAX_BLOCK_VALUES // perturbation.numel())
    block_count = math.ceil(len(indices) / min(_MAX_BLOCK_SIZE, memory_limit))
    for _ in range(passes):
        for block in indices[torch.randperm(len(indices), device="cpu")].tensor_split(block_count):
            block_images = convert_images(training_images[block]).to(network.device)
            updates = _generate_updates(
                network, inner_attack, block_images, criterion[block], perturbation, eps
            )
            for success_rate, perturbation in updates:
                if success_rate >= best_rate:
                    best_rate, best_perturbation = success_rate, perturbation
        if best_rate >= enough:
            break
    perturbed = torch.empty(images.shape, dtype=torch.float32, device=images.device)
    for chunk_indices, outputs in run_chunks(
        lambda _, chunk: LinfBall(chunk, eps).project(chunk + best_perturbation), images, network
    ):
        perturbed[chunk_indices] = outputs
    return perturbed
