"""The certified radii of test images, which the white-box and the certification stage share."""

import torch
from torch import Tensor

from nbsupport.detectors.detector import Detector
from nbsupport.study.keys import Lazy
from nbsupport.study.stages.cache import Cache
from nbsupport.study.stages.classifier import ClassifierStage


def _certify_levels(detector: Detector, images: Tensor) -> Tensor:
    return torch.from_numpy(255 * detector.certify_radius(images)).round().long()


def load_radii(
    cache: Cache, cnn: ClassifierStage, detectors: dict[str, Lazy[Detector]]
) -> dict[str, Tensor]:
    """Return each detector's radii in steps of 1/255, for the correctly classified test images."""
    images = cnn.images(cnn.get_correct_indices("test"))
    entries = [
        cache.defer(f"radii-{name}", _certify_levels, detector, images)
        for name, detector in detectors.items()
    ]
    return dict(zip(detectors, cache.load_all(entries, "Certifying"), strict=True))
