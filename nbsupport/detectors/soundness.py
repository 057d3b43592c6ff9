"""Attempts to refute a detector's certificates, each within the image's own certified radius."""

import pandas as pd
import torch
from torch import Tensor

from nbsupport.attacks.pixels import broadcast_per_image
from nbsupport.detectors.cascade import AttackTask, Cascade, flag_images
from nbsupport.detectors.detector import Detector
from nbsupport.detectors.evasion import TARGET_COUNT, run_all_attackers
from nbsupport.detectors.robust_surrogate import compute_min_margins, compute_pgd_slack

_BISECTION_STEPS = 20


def measure_slack(detector: Detector, images: Tensor, radii: Tensor) -> Tensor:
    """Return by how much (N,) the surrogate's margins exceed their thresholds, at PGD's best point.

    A certificate says that this is positive within `radii` (N,), whatever the network predicts.
    """
    network, thresholds = detector.network, detector.find_certified_thresholds()
    slacks = []
    for indices in torch.arange(len(images)).split(network.batch_size):
        batch, eps = images[indices], broadcast_per_image(radii[indices])
        classes = network.predict(batch)
        min_margins = compute_min_margins(thresholds, classes)
        slacks.append(compute_pgd_slack(detector.scorer, network, batch, classes, min_margins, eps))
    return torch.cat(slacks)


@torch.no_grad()
def _evaluate_candidates(
    detector: Detector, images: Tensor, candidates: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the masks (N,) of a changed prediction, and of an evasion, on the user's own module.

    The second also tries the point towards `images` at which the prediction has only just changed,
    because there our optimised copy of the module may still predict the old class.
    """
    network = detector.network
    module = network.copy_model(network.device)

    def predict(points: Tensor) -> Tensor:
        batches = points.to(network.device).split(network.batch_size)
        return torch.cat([module(batch).argmax(1) for batch in batches]).cpu()

    classes, inner, outer = predict(images), images, candidates
    is_misclassified = predict(candidates) != classes
    for _ in range(_BISECTION_STEPS):
        middle = (inner + outer) / 2
        is_changed = broadcast_per_image(predict(middle) != classes)
        inner, outer = inner.where(is_changed, middle), middle.where(is_changed, outer)
    is_detected = flag_images(detector, candidates) & flag_images(detector, outer)
    return is_misclassified, is_misclassified & ~is_detected


def attack_certified_images(detector: Detector, task: AttackTask) -> pd.DataFrame:
    """Run every adaptive attacker within `task.radii`, and evaluate each image's best candidate.

    Returns a row for each image, with that candidate's `misclassified` and `evaded`.
    """
    cascade = Cascade(detector.network, detector, task)
    image_mask = torch.ones(len(task.images), dtype=torch.bool)
    run_all_attackers(cascade, image_mask, TARGET_COUNT, use_variants=True)
    is_misclassified, is_evaded = _evaluate_candidates(
        detector, task.images, cascade.best_candidates.cpu()
    )
    return pd.DataFrame({"misclassified": is_misclassified.numpy(), "evaded": is_evaded.numpy()})
