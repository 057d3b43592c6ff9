"""Running an `AttackVariant` on its engine, and the table rows that describe the result."""

import time
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from nbsupport.attacks import ATTACKS, AttackResult, art, attack
from nbsupport.attacks.art_catalogue import get_attack_spec
from nbsupport.attacks.controls import CONTROLS
from nbsupport.attacks.pixels import compute_perturbation_norms, convert_to_pixels
from nbsupport.attacks.plugin import quantise_within_norms, run_plugin_attack
from nbsupport.attacks.suites import AttackVariant
from nbsupport.inputs import dequantise_images
from nbsupport.models.network import Network
from nbsupport.seeding import use_seed
from nbsupport.storage import Stored


class AdversarialSet(Stored):
    """The examples of one attack, with a row of metadata for each."""

    rows: pd.DataFrame
    pixels: Tensor  # uint8
    seconds: float

    @property
    def images(self) -> Tensor:
        return dequantise_images(self.pixels)


def needs_gradient(variant: AttackVariant) -> bool:
    """Return whether `variant` differentiates the network under attack, as far as is known."""
    if variant.engine == "art":
        return get_attack_spec(variant.method).needs_gradient
    return variant.engine == "torch" and ATTACKS[variant.method].needs_gradient


def _run_engine(
    variant: AttackVariant,
    network: Network,
    images: Tensor,
    labels: Tensor,
    targets: Tensor | None,
    target_classes: Tensor | None,
    seed: int,
    inputs: dict[str, Any],
) -> Tensor:
    method, settings = variant.method, variant.settings
    match variant.engine:
        case "torch" | "transfer":
            source_network = inputs.pop("source_network", network)
            targeting = (
                {"target_classes": target_classes} if targets is None else {"targets": targets}
            )
            options: dict[str, Any] = settings | inputs | targeting
            return attack(method, source_network, images, labels, seed=seed, **options).images
        case "art":
            model = network.copy_model(network.device)
            estimator = art.build_classifier(model, network.shape, network.class_count)
            return art.generate_examples(
                method, settings, estimator, images, labels, targets=targets, seed=seed, **inputs
            )
        case "control":
            return CONTROLS[method](images)
        case "plugin":
            return run_plugin_attack(
                variant.name, inputs["plugin"], network, images, labels, settings
            )
        case "file":
            return quantise_within_norms(images, inputs["precomputed_images"])


def generate_adversarial_set(
    variant: AttackVariant,
    network: Network,
    images: Tensor,
    labels: Tensor,
    targets: Tensor | None,
    target_classes: Tensor | None,
    seed: int,
    **inputs: Any,
) -> AdversarialSet:
    """Attack `images`, and return the examples with their outcomes and perturbation norms.

    With `target_classes`, only a misclassification as one of those is a success. `inputs` are what
    the engine needs besides: `fit_images`, `source_network`, `plugin` or `precomputed_images`.
    """
    start = time.perf_counter()
    with use_seed(seed):
        examples = _run_engine(
            variant, network, images, labels, targets, target_classes, seed, inputs
        )
    seconds = time.perf_counter() - start
    result = AttackResult.from_images(network, images, examples, labels, targets)
    columns = {
        "label": labels,
        "target": torch.full_like(labels, -1) if targets is None else targets,
        "predicted": result.predicted,
    } | compute_perturbation_norms(images, examples)
    is_successful = result.fooled
    if target_classes is not None:
        is_successful = is_successful & torch.isin(result.predicted, target_classes)
    conditions = [result.unchanged.numpy(), is_successful.numpy()]
    rows = pd.DataFrame({name: values.numpy() for name, values in columns.items()})
    rows["outcome"] = np.select(conditions, ["unchanged", "successful"], "failed")
    return AdversarialSet(rows, convert_to_pixels(examples), seconds)
