"""The record that describes a detector to `fit_detector` and to a study."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from nbsupport.detectors.scorer import Scorer


@dataclass(frozen=True)
class DetectorSpec:
    """How a detector is fitted, on what, with which settings, and within which limits.

    Attributes
    ----------
    fit
        `(network, training_images, validation_images, *, settings) -> Scorer`. The images are
        on the CPU, and uint8 or float32.
    group
        The notebook that introduces it selects it by this name.
    max_training_images
        The most training images that are passed to `fit`.
    needs_adversarial_images
        Whether a study passes the tuning split's successful examples as `adversarial_images`.
    takes_second_model
        Whether a study passes its `surrogate`, if it has one. That replaces every other setting,
        `member` and `max_image_values`, which are about training a surrogate.
    surrogate_measure
        For a detector of the surrogate paper, its measure. These share their fitted surrogates.
    get_tuning_settings
        From the channel count, the settings under which `fit` offers every candidate rule.
    get_profile_settings
        From a study's `eps`, and its data set's name if it uses the shipped network, more settings.
    study_keys
        For each setting of `fit` that a study exposes, its key among the study's baselines.
    has_costly_candidates
        A study without a tuning split scores only its default rule.
    max_image_values
        A study skips the detector on images with more values than this.
    member
        Another detector that `fit` trains on that one's images, unless it is given its scorer as
        the setting of the same name. A study passes its own, so that it is trained once.
    find_member_limit
        From the counts of an image's values, the classes and the training images, the reason why
        `fit` does not train `member`, or None.
    """

    fit: Callable[..., Scorer]
    group: Literal["surrogate", "control", "baseline", "sieve", "robust", "ours"] = "baseline"
    max_training_images: int = 20_000
    needs_adversarial_images: bool = False
    takes_second_model: bool = False
    surrogate_measure: str | None = None
    get_tuning_settings: Callable[[int], dict[str, Any]] = lambda channel_count: {}
    get_profile_settings: Callable[[float, str | None], dict[str, Any]] = lambda eps, dataset: {}
    study_keys: Mapping[str, str] = field(default_factory=dict)
    has_costly_candidates: bool = False
    max_image_values: int | None = None
    member: str | None = None
    find_member_limit: Callable[[int, int, int], str | None] = lambda *counts: None

    def get_member(
        self, image_shape: Sequence[int], class_count: int, image_count: int
    ) -> str | None:
        """Return `member`, or None if the data is outside its limits."""
        limit = self.find_member_limit(math.prod(image_shape), class_count, image_count)
        return None if limit else self.member
