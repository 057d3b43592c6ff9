"""The adaptive white-box attack on a detector: which attackers run, and in which order."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nbsupport.attacks.pixels import LEVEL
from nbsupport.attacks.white_box import compute_texture_mask
from nbsupport.detectors.cascade import (
    AttackTask,
    Cascade,
    Examples,
    compute_evasion_levels,
    flag_images,
)
from nbsupport.detectors.detector import Detector
from nbsupport.models.network import Network
from nbsupport.seeding import use_seed

TARGET_COUNT, LONG_TARGET_COUNT = 3, 9
QUERIES_PER_STEP = 5  # a query of Square costs about a third of a gradient step
# An image gets every variant of the search if its ε exceeds this multiple of the bare network's.
_LOOSE_RATIO = 1.5


def _search_by_square(cascade: Cascade) -> None:
    """Halve the radius from 255 levels, for each image until Square fails."""
    is_active = torch.ones(len(cascade.images), dtype=torch.bool)
    for level in (255, 128, 64, 32, 16, 8, 4, 2, 1):
        is_attacked = is_active & (cascade.levels > level)
        queries = QUERIES_PER_STEP * cascade.task.steps
        cascade.run_square("square", is_attacked, queries, LEVEL * level)
        # A detector may flag every large perturbation, so only a failure after a success ends it.
        is_active &= (cascade.levels <= level) | cascade.levels.isinf()


def search_minimal_examples(
    network: Network,
    detector: Detector | None,
    task: AttackTask,
    undefended_levels: Tensor | None = None,
    use_variants: bool = True,
) -> Examples:
    """Search for each image's evading example with the smallest L∞ norm, whatever `task.eps` is.

    `undefended_levels` (N,) are the smallest norms without a detector, in steps of 1/255. A
    detector cannot lower them, so an image's search ends when it gets there.
    """
    cascade = Cascade(network, detector, task)
    min_levels = torch.ones(len(task.images))
    if undefended_levels is not None:
        min_levels = undefended_levels.nan_to_num(posinf=1)
    texture_mask = compute_texture_mask(cascade.images)

    def run_search(name: str, ratio: float, **options: Any) -> None:
        is_loose = cascade.levels > ratio * min_levels
        cascade.run_orthogonal(name, is_loose, min_levels=min_levels, **options)

    def refine_best(learning_rate: float) -> None:
        start = cascade.best_images
        mask = texture_mask | (start != cascade.images)
        run_search("restart", 1, start=start, learning_rate=learning_rate, mask=mask)

    with use_seed(task.seed):
        if not network.has_gradient:
            _search_by_square(cascade)
            return cascade.collect_examples()
        run_search("orthogonal", 1)
        if use_variants:
            run_search("targeted", _LOOSE_RATIO, target_count=TARGET_COUNT)
            if detector is not None:
                run_search("masked", _LOOSE_RATIO, mask=texture_mask)
                run_search("smooth", _LOOSE_RATIO, smooth=True)
                run_search("feature", _LOOSE_RATIO, guided=True, learning_rate=0.1)
            refine_best(0.07)
            refine_best(0.025)
    return cascade.collect_examples()


def run_gradient_attackers(cascade: Cascade, mask: Tensor, target_count: int) -> None:
    """Run the gradient attackers within `eps`, cheapest first, on the unbroken images of `mask`."""
    cascade.run_joint("joint", mask, target_count)
    # Its search needs only the network's passes, so it affords every target.
    cascade.run_binarisation("binarisation", mask & cascade.is_unbroken, LONG_TARGET_COUNT)
    cascade.run_apgd("apgd", mask & cascade.is_unbroken)
    if cascade.detector is not None:
        is_pending, eps = mask & cascade.is_unbroken, cascade.task.budget
        cascade.run_orthogonal(
            "random_start", is_pending, target_count, eps=eps, learning_rate=0.3, noise=0.25
        )
    cascade.run_apgd("targeted_apgd", mask & cascade.is_unbroken, target_count)


def _run_variant_attackers(cascade: Cascade, mask: Tensor) -> None:
    """Run the variants of Orthogonal PGD within `eps`, on the unbroken images of `mask`."""
    variants: dict[str, dict[str, Any]] = {
        "masked": {"mask": compute_texture_mask(cascade.images)},
        "smooth": {"smooth": True},
        "feature": {"guided": True},
    }
    for name, options in variants.items():
        cascade.run_orthogonal(name, mask & cascade.is_unbroken, eps=cascade.task.budget, **options)


def run_all_attackers(
    cascade: Cascade, mask: Tensor, target_count: int, use_variants: bool
) -> None:
    """Run each attacker that applies to the network within `eps`, on the images of `mask`."""
    has_gradient, queries = cascade.network.has_gradient, QUERIES_PER_STEP * cascade.task.steps
    with use_seed(cascade.task.seed):
        if has_gradient:
            run_gradient_attackers(cascade, mask, target_count)
        else:
            queries *= 2 * QUERIES_PER_STEP  # Square gets the gradient attackers' budget too
        if has_gradient and cascade.detector is not None:
            if use_variants:
                _run_variant_attackers(cascade, mask)
            cascade.run_exact_descent("exact", mask & cascade.is_unbroken)
        cascade.run_square("square", mask & cascade.is_unbroken, queries)


def attack_within_budget(
    network: Network, detector: Detector | None, task: AttackTask, mask: Tensor, is_long: bool
) -> Examples:
    """Attack the images of `mask` (N,) within `task.eps`, each until its first evading example.

    `is_long` adds targets and attackers, doubles the steps, and draws other random starts.
    """
    if is_long:
        task = replace(task, steps=2 * task.steps, seed=task.seed + 1)
    cascade = Cascade(network, detector, task)
    run_all_attackers(cascade, mask, LONG_TARGET_COUNT if is_long else TARGET_COUNT, is_long)
    suffix = "_long" if is_long else ""
    return {name + suffix: images for name, images in cascade.collect_examples().items()}


def select_closest(images: Tensor, candidates: Iterable[Tensor]) -> Tensor:
    """Return, for each of `images`, its closest example among the `candidates`, or itself."""
    closest = images.clone()
    for examples in candidates:
        min_levels = compute_evasion_levels(images, closest)
        is_closer = compute_evasion_levels(images, examples) < min_levels
        closest[is_closer] = examples[is_closer]
    return closest


def select_transferred_examples(
    detector: Detector | None, images: Tensor, own_examples: Tensor, candidates: list[Tensor]
) -> Tensor:
    """Return the adversarial `candidates` that evade `detector` closer than `own_examples`."""
    own_levels = compute_evasion_levels(images, own_examples)
    closer = [compute_evasion_levels(images, examples) < own_levels for examples in candidates]
    best = images.clone()
    if not any(mask.any() for mask in closer):
        return best
    examples = torch.cat(
        [examples[mask] for examples, mask in zip(candidates, closer, strict=True)]
    )
    positions = torch.cat([mask.nonzero()[:, 0] for mask in closer])
    is_evading = ~flag_images(detector, examples)
    examples, positions = examples[is_evading], positions[is_evading]
    levels = compute_evasion_levels(images[positions], examples)
    for index in levels.argsort(descending=True, stable=True):  # the closest is written last
        best[positions[index]] = examples[index]
    return best
