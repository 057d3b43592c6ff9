"""Every detector, by name. One that is listed here appears in all tables of a study."""

from functools import partial
from typing import Any

from nbsupport.detectors import (
    deviation,
    fused_fitting,
    lid,
    magnet,
    mahalanobis,
    max_softmax,
    pixeldefend,
    robust_fitting,
    sieve,
    squeezing,
    subset_scanning,
)
from nbsupport.detectors.spec import DetectorSpec

DEFAULT_DETECTOR = "fused"


def _get_magnet_tuning_settings(channel_count: int) -> dict[str, Any]:
    """Return both of the authors' noise levels, the one for this kind of image first."""
    return {"noise": [0.1, 0.025] if channel_count == 1 else [0.025, 0.1]}


DETECTORS: dict[str, DetectorSpec] = {
    **{
        name: DetectorSpec(partial(deviation.fit, measure), "surrogate", surrogate_measure=measure)
        for name, measure in deviation.SURROGATE_DETECTORS.items()
    },
    "max_softmax": DetectorSpec(max_softmax.fit, "control", max_training_images=0),
    "feature_squeezing": DetectorSpec(
        squeezing.fit, max_training_images=0, has_costly_candidates=True
    ),
    "magnet": DetectorSpec(
        magnet.fit,
        get_tuning_settings=_get_magnet_tuning_settings,
        study_keys={"steps": "magnet_steps"},
    ),
    "pixeldefend": DetectorSpec(
        pixeldefend.fit,
        study_keys={
            "steps": "pixelcnn_steps",
            "width": "pixelcnn_width",
            "depth": "pixelcnn_depth",
        },
        max_image_values=96 * 96 * 3,  # it needs 256 logits for each value
    ),
    "subset_scanning": DetectorSpec(subset_scanning.fit, max_training_images=0),
    "mahalanobis": DetectorSpec(mahalanobis.fit),
    "lid": DetectorSpec(
        lid.fit,
        max_training_images=lid.MAX_REFERENCE_IMAGES + lid.MAX_EXAMPLES,
        needs_adversarial_images=True,
    ),
    "sieve_gaussian": DetectorSpec(partial(sieve.fit, "gaussian"), "sieve", max_training_images=0),
    "sieve_median": DetectorSpec(partial(sieve.fit, "median"), "sieve", max_training_images=0),
    "robust_surrogate": DetectorSpec(
        robust_fitting.fit,
        "robust",
        max_training_images=robust_fitting.MAX_IMAGES,
        takes_second_model=True,
        get_profile_settings=robust_fitting.get_profile_settings,
        study_keys={"steps": "robust_surrogate_steps"},
        max_image_values=robust_fitting.MAX_IMAGE_VALUES,
    ),
    "fused": DetectorSpec(
        fused_fitting.fit,
        "ours",
        max_training_images=fused_fitting.MAX_IMAGES,
        takes_second_model=True,
        member="robust_surrogate",
        find_member_limit=fused_fitting.find_surrogate_limit,
    ),
}
