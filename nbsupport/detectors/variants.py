"""Certificates at one ε for several detectors that share a surrogate, from one pass of bounds."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nbsupport.detectors.detector import Detector
from nbsupport.detectors.robust_surrogate import RobustSurrogate, compute_min_margins
from nbsupport.robust.certified import CertifiedSurrogate
from nbsupport.robust.radius import verify_margins


def certify_variants(
    variants: Sequence[Detector], scorer: RobustSurrogate, images: Tensor, eps: float
) -> np.ndarray:
    """Return (variants, N) booleans: whether each detector certifies each image at `eps`.

    The `variants` differ in their rule or `fp`, and all read the certified surrogate of `scorer`.
    """
    assert isinstance(scorer.surrogate, CertifiedSurrogate)
    classes = variants[0].network.predict(images)
    min_margins = torch.stack(
        [compute_min_margins(variant.find_certified_thresholds(), classes) for variant in variants]
    )
    layers = scorer.surrogate.get_layers(images.device)
    is_verified = verify_margins(layers, images, classes, min_margins, eps).numpy()
    return is_verified & ~np.array([variant.flag(images) for variant in variants])
