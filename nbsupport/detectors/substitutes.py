"""The grey-box attack: a particle swarm against the network and a substitute for a detector.

The attacker knows the detector's kind and settings, and fits it on images of its own.
"""

import time
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from nbsupport.attacks.criterion import Criterion
from nbsupport.attacks.engines import AdversarialSet
from nbsupport.attacks.pixels import compute_l2_norm, convert_to_pixels
from nbsupport.attacks.swarm import run_particle_swarm
from nbsupport.detectors.batch import ImageBatch
from nbsupport.detectors.detector import Detector
from nbsupport.detectors.deviation import Deviation, build_ensemble_rule
from nbsupport.detectors.fitting import (
    MAX_VALIDATION_IMAGES,
    calibrate_on_images,
    fit_detector,
    fit_scorer,
)
from nbsupport.detectors.fused import Fused
from nbsupport.detectors.paper_ensembles import flag_by_paper_protocol
from nbsupport.detectors.registry import DETECTORS
from nbsupport.detectors.scorer import Scorer
from nbsupport.inputs import dequantise_images
from nbsupport.models.network import Network
from nbsupport.seeding import use_seed

# The network's class probabilities, the term that the attacker lowers, and the decisions.
Response = tuple[Tensor, Tensor, Tensor]


def _is_accepted(outputs: Tensor, class_mask: Tensor) -> Tensor:
    """Test whether the top class of `outputs` is adversarial. Both have shape (N, classes)."""
    return class_mask.gather(1, outputs.argmax(1, keepdim=True))[:, 0]


@dataclass(frozen=True)
class SubstituteEnsemble:
    """The attacker's fit of a surrogate ensemble, with the paper's loss and protocol."""

    detector: Detector

    def query_model(self, images: Tensor, class_mask: Tensor) -> Response:
        detector, scorer, rule = self.detector, self.detector.scorer, self.detector.rule
        assert isinstance(scorer, Deviation)
        # Labels give the swarm no gradient, so against Prediction Deviation it lowers the distance.
        measure, scale = ("confidence", 1) if scorer.measure == "confidence" else ("distance", 2)
        space, members = scorer.surrogates.features.space, list(scorer.surrogates.models)
        loss_names = build_ensemble_rule(measure, space, members).signals
        names = list(dict.fromkeys(loss_names + rule.signals))
        batch = ImageBatch(detector.network, images)
        values = scorer.compute_signals(batch, names)
        signals = {name: value.numpy() for name, value in zip(names, values, strict=True)}
        flags = flag_by_paper_protocol(rule, signals, {}, detector.calibration_signals, detector.fp)
        penalty = torch.stack(values[: len(loss_names)]).mean(0) / scale
        return batch.probabilities, penalty, torch.from_numpy(flags)


@dataclass(frozen=True)
class SubstituteDetector:
    """The attacker's fit of a detector that the paper's loss does not cover, or of none."""

    network: Network
    detector: Detector | None

    def query_model(self, images: Tensor, class_mask: Tensor) -> Response:
        """The score counts only where `class_mask` accepts the class, which outranks the rest."""
        probabilities = self.network.predict_proba(images)
        is_misclassified = _is_accepted(probabilities, class_mask)
        penalty, flags = torch.zeros_like(probabilities[:, 0]), torch.zeros_like(is_misclassified)
        if self.detector is not None and is_misclassified.any():
            scores = torch.from_numpy(self.detector.score(images[is_misclassified]))
            penalty[is_misclassified] = scores - 1e6
            thresholds = torch.tensor(self.detector.thresholds)
            flags[is_misclassified] = scores > thresholds[probabilities[is_misclassified].argmax(1)]
        return probabilities, penalty, flags


def _get_fused_settings(scorer: Scorer) -> dict[str, Any]:
    """Return the settings that give a copy of a fused `scorer` the same kind of surrogate."""
    if scorer.second_model:
        return {"surrogate": scorer.second_model.network}
    if not isinstance(scorer, Fused):
        return {}
    return {"eps": scorer.robust.eps} if scorer.robust else {"robust_surrogate": False}


def _fit_substitute(
    name: str, defender: Detector, pixels: Tensor, fit_size: int, seed: int
) -> SubstituteEnsemble | SubstituteDetector:
    """Fit the kind of detector that `defender` is on the attacker's uint8 `pixels`."""
    network, spec = defender.network, DETECTORS[name]
    calibration_count = min(len(pixels) // 4, MAX_VALIDATION_IMAGES)
    order = torch.randperm(len(pixels))[: 2 * calibration_count + fit_size]
    boundaries = [calibration_count // 2, calibration_count // 2 + calibration_count]
    validation, calibration, training = dequantise_images(pixels[order]).tensor_split(boundaries)
    scorer = defender.scorer.select_signals(defender.rule.signals)
    if not isinstance(scorer, Deviation):
        train_images = torch.cat([training, validation])
        detector = fit_detector(
            name, network, train_images, calibration, fp=defender.fp, **_get_fused_settings(scorer)
        )
        return SubstituteDetector(network, detector)
    settings = {
        "space": scorer.surrogates.features.space,
        "members": list(scorer.surrogates.models),
        "grids": scorer.surrogates.get_best_parameter_grids(),
        "fit_size": fit_size,
    }
    scorer = fit_scorer(spec.fit, network, training, validation, seed, settings)
    return SubstituteEnsemble(
        calibrate_on_images(network, scorer, defender.rule, validation, calibration, defender.fp)
    )


def attack_substitute(
    network: Network,
    images: Tensor,
    labels: Tensor,
    budget: dict[str, Any],
    seed: int,
    target_classes: list[int] | None = None,
    **substitute_inputs: Any,
) -> AdversarialSet:
    """Run the swarm on `images`, within the `eps`, `block` and `queries` of `budget`.

    `substitute_inputs` are `name`, `defender`, `pixels` and `fit_size`. Without them, the swarm
    attacks the bare network. With `target_classes`, an image must reach one of them.
    """
    class_indices = None if target_classes is None else torch.tensor(target_classes)
    criterion = Criterion(labels, target_classes=class_indices)
    class_mask, model_seconds = criterion.compute_class_mask(network.class_count), 0.0

    def evaluate_candidates(candidates: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the paper's loss, less its constants and with a signed confidence drop."""
        nonlocal model_seconds
        query_start = time.perf_counter()
        probabilities, penalty, flags = substitute.query_model(candidates, class_mask[indices])
        model_seconds += time.perf_counter() - query_start
        # Summed from the adversarial classes, since 1 - p would round to 0.
        confidence_drop = probabilities.where(class_mask[indices], 0).sum(1)
        return confidence_drop - penalty, _is_accepted(probabilities, class_mask[indices]) & ~flags

    with use_seed(seed):
        substitute: SubstituteEnsemble | SubstituteDetector = SubstituteDetector(network, None)
        if substitute_inputs:
            substitute = _fit_substitute(**substitute_inputs, seed=seed)
        start = time.perf_counter()
        result = run_particle_swarm(evaluate_candidates, images, **budget)
        seconds = time.perf_counter() - start
    columns = {
        "fooled": _is_accepted(network(result.images), class_mask),
        "evaded_copy": result.finished,
        "l2": compute_l2_norm(result.images - images),
        "queries": result.queries,
        "iterations": result.iterations,
    }
    rows = pd.DataFrame({name: values.numpy() for name, values in columns.items()})
    rows["in_model"] = 100 * model_seconds / seconds
    return AdversarialSet(rows, convert_to_pixels(result.images), seconds)
