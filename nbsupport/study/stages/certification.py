"""The certification stage: each detector's certified radii, and the attacks that test them."""

from dataclasses import replace

import pandas as pd
import torch

from nbsupport.detectors.detector import Detector
from nbsupport.detectors.soundness import attack_certified_images, measure_slack
from nbsupport.errors import SoundnessError
from nbsupport.evaluation.tuning import Tuning
from nbsupport.progress import show_progress
from nbsupport.study.config.settings import Settings
from nbsupport.study.keys import Lazy
from nbsupport.study.stages.cache import Cache
from nbsupport.study.stages.classifier import ClassifierStage
from nbsupport.study.stages.radii import load_radii
from nbsupport.study.stages.scoring import ScoringStage
from nbsupport.study.stages.white_box import WhiteBoxStage

_MIN_STEPS = 10
SOUNDNESS_COLUMNS = [
    "detector", "n_certified", "min_slack", "n_attacked", "n_misclassified", "n_evaded"
]  # fmt: skip


def check_soundness(table: pd.DataFrame) -> None:
    """Raise `SoundnessError` if a row of `attack_certificates` refutes a certificate."""
    for row in table.itertuples():
        if row.n_evaded or row.min_slack <= 0:
            raise SoundnessError(
                f"The certificate of {row.detector} is unsound: an attack evades within the "
                f"certified radius of {row.n_evaded} of {row.n_attacked} images, and min_slack, "
                f"which must be positive, is {row.min_slack:.3g}."
            )


class CertificationStage:
    def __init__(
        self,
        settings: Settings,
        cnn: ClassifierStage,
        scores: ScoringStage,
        white_box: WhiteBoxStage,
        cache: Cache,
    ) -> None:
        self._settings, self._cnn, self._scores = settings, cnn, scores
        self._white_box, self._cache = white_box, cache

    def certify_test_images(self, tuning: Tuning) -> dict[str, pd.Series]:
        """Return each deployed detector's radii in steps of 1/255, indexed by source image.

        The images are the correctly classified ones of the test split.
        """
        sources = self._cnn.get_correct_indices("test")
        radii = load_radii(self._cache, self._cnn, self._scores.defer_deployed(tuning))
        return {name: pd.Series(levels.numpy(), sources.numpy()) for name, levels in radii.items()}

    def _attack_detector(
        self, name: str, detector: Lazy[Detector], levels: pd.Series
    ) -> dict[str, object]:
        sources, radii = torch.tensor(levels.index), torch.tensor(levels.to_numpy()) / 255
        images = self._cnn.images(sources)
        slack = self._cache.defer(f"slack-{name}", measure_slack, detector, images, radii).load()
        if (selection := self._settings.white_box.certificates) == "sample":
            indices = torch.isin(sources, self._white_box.source_indices).nonzero()[:, 0]
        else:
            indices = slack.argsort(stable=True)[:selection]
        counts = {"misclassified": 0, "evaded": 0}
        if len(indices):
            task = replace(
                self._white_box.task,
                images=images[indices],
                labels=self._cnn.labels(sources[indices]),
                radii=radii[indices],
                # Halved for time: without a success, every attacker runs to its last step.
                steps=max(self._settings.white_box.steps // 2, _MIN_STEPS),
                target_classes=None,  # a certificate covers every class
            )
            outcomes = self._cache.defer(
                f"soundness-{name}", attack_certified_images, detector, task
            )
            counts = outcomes.load().sum().to_dict()
        row = {"detector": name, "n_certified": len(sources), "min_slack": float(slack.min())}
        return row | {"n_attacked": len(indices)} | {f"n_{key}": counts[key] for key in counts}

    def attack_certificates(self, tuning: Tuning) -> pd.DataFrame:
        """Return a row of SOUNDNESS_COLUMNS for each detector with a radius above 0.

        `min_slack` is the minimum of `measure_slack` over all `n_certified` such images. The
        setting `white_box.certificates` selects those that get the adaptive attackers.
        """
        detectors, rows = self._scores.defer_deployed(tuning), []
        for name, levels in show_progress(self.certify_test_images(tuning).items(), "Soundness"):
            if levels.any():
                rows.append(self._attack_detector(name, detectors[name], levels[levels > 0]))
        return pd.DataFrame(rows, columns=SOUNDNESS_COLUMNS)
