"""Attacks are plain batched functions: (network, images, criterion, *, settings) -> images."""

from collections.abc import Set
from typing import Any

import torch
from torch import Tensor, nn

from nbsupport.attacks.criterion import (
    AttackedDetector,
    Criterion,
    compute_logit_range,
    estimate_min_logit_range,
    sample_random_targets,
)
from nbsupport.attacks.pixels import run_chunks
from nbsupport.attacks.registry import ATTACKS, AttackSpec, convert_settings
from nbsupport.attacks.result import AttackResult
from nbsupport.errors import require
from nbsupport.inputs import Array, check_images, convert_labels
from nbsupport.models.network import Network
from nbsupport.seeding import convert_seed, use_seed
from nbsupport.torch_state import use_torch_defaults

__all__ = ["ATTACKS", "AttackResult", "attack"]


def _check_detector(detector: AttackedDetector, network: Network, sources: Tensor) -> None:
    """Raise `InputError` unless `detector` was fitted for the function that `network` computes."""
    require(
        isinstance(detector, AttackedDetector),
        f"detector must be a result of fit_detector or load_detector, not {detector!r:.80}.",
    )
    message = "detector was fitted for another model: pass that model, or fit the detector again."
    require(detector.network.class_count == network.class_count, message)
    probe = detector.network.validate_images(sources[:8])
    logits = network(probe)
    # The range of the difference ignores a constant, and the tolerance allows for another device.
    error = compute_logit_range(detector.network(probe) - logits).max()
    require(error <= 5e-3 * compute_logit_range(logits).max(), message)


def _convert_target_classes(target_classes: Array | Set[int], class_count: int) -> Tensor:
    """Validate `target_classes`, and convert them to int64 class indices."""
    classes = list(target_classes) if isinstance(target_classes, Set | range) else target_classes
    is_sequence = isinstance(classes, list | tuple) or getattr(classes, "ndim", 0) == 1
    require(
        is_sequence and len(classes),
        f"target_classes must list at least one class index, not {target_classes!r:.80}.",
    )
    return convert_labels(classes, len(classes), class_count, "target_classes")


def _run_attack(
    spec: AttackSpec,
    network: Network,
    sources: Tensor,
    criterion: Criterion,
    settings: dict[str, Any],
    source_predictions: Tensor,
) -> Tensor:
    """Return the perturbed `sources` as float32 on their device, converting chunk by chunk.

    A single-pass attack also fills in `source_predictions` (N,), which saves the result a pass.
    """
    if spec.needs_whole_set:
        return spec.function(network, sources, criterion, **settings)

    def attack_chunk(indices: slice, chunk: Tensor) -> Tensor:
        chunk, chunk_criterion = chunk.clone(), criterion[indices]
        # An image whose true class is the only one of target_classes has no adversarial class.
        mask = chunk_criterion.compute_class_mask(network.class_count).any(1)
        if mask.all():
            outputs = [source_predictions[indices]] if spec.is_single_pass else []
            return spec.function(network, chunk, chunk_criterion, *outputs, **settings)
        if mask.any():
            chunk[mask] = spec.function(network, chunk[mask], chunk_criterion[mask], **settings)
        return chunk

    perturbed = torch.empty(sources.shape, dtype=torch.float32, device=sources.device)
    for indices, chunk in run_chunks(attack_chunk, sources, network):
        perturbed[indices] = chunk
    return perturbed


@use_torch_defaults()
@torch.inference_mode(False)
def attack(
    name: str,
    model: nn.Module | Network,
    images: Array,
    labels: Array,
    *,
    targets: Array | None = None,
    target_classes: Array | Set[int] | None = None,
    detector: AttackedDetector | None = None,
    seed: int = 0,
    **settings: Any,
) -> AttackResult:
    """Generate 8-bit adversarial examples for a classifier.

    Parameters
    ----------
    name
        The attack: a key of `ATTACKS`, such as "pgd", "apgd", "square" or "autoattack".
    model
        A module that maps images in [0, 1] to logits, or a `Network` of one. It is not modified.
    images
        The source images (N, C, H, W), as floats in [0, 1] or as uint8.
    labels
        The true class index of each image (N,).
    targets
        The target class index of each image (N,), which makes the attack targeted. Without it or
        `target_classes`, JSMA samples a random wrong class for each image.
    target_classes
        Class indices, of which each image must reach any one other than its true class. It
        excludes `targets`.
    detector
        A detector that was fitted for `model`. It makes the attack adaptive: an image is a success
        only if the detector does not flag it.
    seed
        The seed of all random draws.
    **settings
        The keyword-only parameters of `ATTACKS[name].function`.

    Returns
    -------
    AttackResult
        The perturbed images and their predictions, on the device of `images`.

    Raises
    ------
    InputError
        If an argument or a setting is invalid, if the attack needs a gradient that the model does
        not have, or if it cannot use `detector`.
    """
    settings, seed = convert_settings(name, settings), convert_seed(seed)
    spec = ATTACKS[name]
    adaptive_names = ", ".join(key for key, other in ATTACKS.items() if other.accepts_detector)
    require(
        detector is None or spec.accepts_detector,
        f"{name} cannot use a detector. Omit detector, or choose from: {adaptive_names}.",
    )
    require(targets is None or target_classes is None, "Pass targets or target_classes, not both.")
    has_targets = targets is not None or target_classes is not None
    require(has_targets or not spec.needs_targets, f"{name} is a targeted attack: pass targets.")
    sources, network = check_images(images), model
    if not isinstance(network, Network):
        network = Network(network, sources, single_pass=spec.is_single_pass)
    if detector is not None:
        _check_detector(detector, network, sources)
    image_count, class_count = len(sources), network.class_count
    labels = convert_labels(labels, image_count, class_count).to(sources.device)
    if targets is not None:
        targets = convert_labels(targets, image_count, class_count, "targets").to(sources.device)
    elif spec.samples_targets and not has_targets:
        targets = sample_random_targets(labels, class_count, seed)
    class_indices = None
    if target_classes is not None:
        class_indices = _convert_target_classes(target_classes, class_count).to(network.device)
    criterion = Criterion(
        (labels if targets is None else targets).to(network.device),
        targeted=targets is not None,
        target_classes=class_indices,
        detector=detector,
        min_logit_range=estimate_min_logit_range(network),
    )
    source_predictions = torch.full_like(criterion.classes, -1)
    with use_seed(seed):
        perturbed = _run_attack(spec, network, sources, criterion, settings, source_predictions)
    return AttackResult.from_images(
        network, sources, perturbed, labels, targets, class_indices, detector, source_predictions
    )
