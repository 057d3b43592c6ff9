"""The grey-box stage: the swarm attacks substitutes, and the defender's detectors score it."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from nbsupport.attacks.engines import AdversarialSet
from nbsupport.data import PUBLIC_DATASETS, load_dataset
from nbsupport.detectors.substitutes import attack_substitute
from nbsupport.errors import require
from nbsupport.evaluation.robustness import NO_DETECTOR
from nbsupport.evaluation.tuning import Tuning
from nbsupport.study.config.paths import get_working_directory
from nbsupport.study.config.settings import Settings
from nbsupport.study.stages.cache import Cache
from nbsupport.study.stages.classifier import ClassifierStage
from nbsupport.study.stages.dataset import DatasetStage
from nbsupport.study.stages.scoring import ScoringStage


class SwarmStage:
    def __init__(
        self,
        settings: Settings,
        data: DatasetStage,
        cnn: ClassifierStage,
        scores: ScoringStage,
        cache: Cache,
    ) -> None:
        self._settings, self._data, self._cnn = settings, data, cnn
        self._scores, self._cache = scores, cache

    @cached_property
    def attacker_pixels(self) -> Tensor:
        """The attacker's uint8 images: another data set, or ones that the defender never used."""
        name = self._settings.swarm.attacker_data
        if name is None:
            return self._data.dataset.images[self._data.splits["attacker"]]
        return load_dataset(name, get_working_directory()).images

    @cached_property
    def _matched_pixels(self) -> Tensor:
        """The defender's images that set no weight or threshold, and are not attacked."""
        splits = self._data.splits
        return self._data.dataset.images[torch.cat([splits["attacker"], splits["rest"]])]

    @property
    def _min_image_count(self) -> int:
        return math.ceil(4 / self._settings.fp)  # a quarter of them calibrate the substitute

    @property
    def has_matched_attacker(self) -> bool:
        """Whether the attacker has another data set, and a second one can have the defender's."""
        has_other_data = self._settings.swarm.attacker_data is not None
        return has_other_data and len(self._matched_pixels) >= self._min_image_count

    @property
    def uses_own_file(self) -> bool:
        """Whether the attacker's data is a user's file, whose name does not fix its contents."""
        return self._settings.swarm.attacker_data not in (None, *PUBLIC_DATASETS)

    def check_attacker_data(self) -> None:
        settings, pixels = self._settings, self.attacker_pixels
        require(settings.swarm.images, "swarm.images = 0, but the swarm needs at least 1.")
        require(
            pixels.shape[1:] == self._data.image_shape,
            f"swarm.attacker_data = {settings.swarm.attacker_data!r} has images of shape "
            f"{tuple(pixels.shape[1:])}, but the network takes {self._data.image_shape}.",
        )
        min_count = self._min_image_count
        require(
            len(pixels) >= min_count and settings.swarm.attacker_data != settings.data,
            f"The swarm's attacker needs at least {min_count} images that the defender never used. "
            "Raise parts.attacker, or name another data set in swarm.attacker_data.",
        )

    def _flag_images(self, name: str, tuning: Tuning, images: Tensor) -> np.ndarray:
        """Return the defender's decisions, under the paper's protocol."""
        detector = self._scores.get_detector(name, tuning, tuning.paper_rules[name])
        return tuning.judge.compute_flags(detector.rule, detector.compute_signals(images), "paper")

    def get_examples(self, against: str, tuning: Tuning, matched: bool = False) -> AdversarialSet:
        """Attack the first correctly classified test images that the detector does not flag.

        With `matched`, the substitute is fitted on unseen images of the defender's data set.
        """
        settings, indices = self._settings, self._cnn.get_correct_indices("test")
        substitute_inputs: dict[str, Any] = {}
        if against != NO_DETECTOR:
            self.check_attacker_data()
            is_flagged = self._flag_images(against, tuning, self._cnn.images(indices))
            indices = indices[torch.from_numpy(~is_flagged)]
            substitute_inputs = {
                "name": against,
                "defender": self._scores.defer_detector(
                    against, tuning, tuning.paper_rules[against]
                ),
                "pixels": self._matched_pixels if matched else self.attacker_pixels,
                "fit_size": settings.surrogates.fit_size,
            }
        indices = indices[: settings.swarm.images]
        examples = self._cache.defer(
            f"swarm-{against}",
            attack_substitute,
            self._cnn.lazy_network,
            self._data.defer_images(indices),
            self._cnn.labels(indices),
            settings.swarm.model_dump(include={"queries", "eps", "block"}),
            settings.seed,
            self._data.target_classes,
            **substitute_inputs,
        ).load()
        rows = examples.rows.assign(against=against, source=indices.numpy())
        return AdversarialSet(rows, examples.pixels, examples.seconds)

    def run_attacks(
        self, against: Sequence[str], tuning: Tuning, matched: bool = False
    ) -> pd.DataFrame:
        """Return a row for each attempt, with a column of decisions for each tuned detector."""
        tables = []
        for name in against:
            examples = self.get_examples(name, tuning, matched)
            flags = {key: self._flag_images(key, tuning, examples.images) for key in tuning.rules}
            rows = examples.rows.assign(seconds=examples.seconds, **flags)
            is_detected = flags.get(name, np.zeros(len(rows), bool))
            tables.append(rows.assign(detected=is_detected, undetected=rows.fooled & ~is_detected))
        return pd.concat(tables, ignore_index=True)
