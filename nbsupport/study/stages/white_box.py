"""The white-box stage: the adaptive attack on each deployed detector."""

from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from nbsupport.attacks.engines import AdversarialSet
from nbsupport.attacks.pixels import compute_perturbation_norms, convert_to_pixels
from nbsupport.attacks.white_box import convert_to_levels
from nbsupport.detectors.calibration import Rule
from nbsupport.detectors.cascade import AttackTask, Examples, compute_evasion_levels
from nbsupport.detectors.evasion import search_minimal_examples, select_closest
from nbsupport.detectors.evasion_checks import check_attack
from nbsupport.errors import get_choice
from nbsupport.evaluation.robustness import NO_DETECTOR
from nbsupport.evaluation.tuning import Tuning
from nbsupport.study.config.settings import Settings
from nbsupport.study.keys import compute_key
from nbsupport.study.stages.attacks import AttackStage
from nbsupport.study.stages.cache import Cache
from nbsupport.study.stages.classifier import ClassifierStage
from nbsupport.study.stages.dataset import DatasetStage
from nbsupport.study.stages.radii import load_radii
from nbsupport.study.stages.scoring import ScoringStage
from nbsupport.study.stages.white_box_rounds import Detectors, Rounds

GUIDE_POOL_SIZE = 1000
MIN_CHECKED_IMAGES, CHECKED_FRACTION = 10, 0.2


class WhiteBoxStage:
    def __init__(
        self,
        settings: Settings,
        data: DatasetStage,
        cnn: ClassifierStage,
        attacks: AttackStage,
        scores: ScoringStage,
        cache: Cache,
    ) -> None:
        self._settings, self._data, self._cnn = settings, data, cnn
        self._attacks, self._scores, self._cache = attacks, scores, cache
        self._results: dict[str, dict[str, Examples]] = {}  # by the key of the set of detectors

    @cached_property
    def source_indices(self) -> Tensor:
        return self._cnn.get_correct_indices("test")[: self._settings.white_box.images]

    @cached_property
    def images(self) -> Tensor:
        return self._cnn.images(self.source_indices)

    @cached_property
    def task(self) -> AttackTask:
        """The attacked images, and the attacker's criterion and budget."""
        return AttackTask(
            self.images,
            self._cnn.labels(self.source_indices),
            self._data.defer_images("training", GUIDE_POOL_SIZE).load(),
            self._settings.eps,
            self._settings.white_box.steps,
            self._data.target_classes,
            self._settings.seed,
        )

    def _load_oblivious_examples(self) -> list[Tensor]:
        """Return each oblivious attack's successes, and the source image where it has none."""
        positions = {index: position for position, index in enumerate(self.source_indices.tolist())}
        target_classes = self._data.target_classes or range(self._data.class_count)
        sets = []
        for name in self._attacks.list_attacks():
            examples = self._attacks.get_examples(name)
            rows = examples.rows.query("outcome == 'successful'")
            rows = rows[rows.source.isin(positions) & rows.predicted.isin(target_classes)]
            rows = rows.drop_duplicates("source")
            sets.append(self.images.clone())
            sets[-1][rows.source.map(positions).tolist()] = examples.images[rows.index.tolist()]
        return sets

    def _defer_detectors(self, tuning: Tuning) -> Detectors:
        detectors: Detectors = {NO_DETECTOR: None}
        return detectors | {
            name: self._scores.defer_detector(name, tuning) for name in tuning.rules
        }

    def _find_certified_images(self, tuning: Tuning) -> dict[str, Tensor]:
        """Return for each detector the mask of the attacked images that it certifies at `eps`."""
        radii = load_radii(self._cache, self._cnn, self._scores.defer_deployed(tuning))
        # Examples are 8-bit, so a radius of the whole steps within `eps` covers them all.
        min_levels = convert_to_levels(self.task.eps)
        return {name: levels[: len(self.images)] >= min_levels for name, levels in radii.items()}

    def _get_results(self, tuning: Tuning) -> dict[str, Examples]:
        detectors = self._defer_detectors(tuning)
        if (key := compute_key(detectors)) not in self._results:
            rounds = Rounds(self._cache, self._cnn.lazy_network, detectors, self.task)
            rounds.run_rounds(self._load_oblivious_examples(), self._find_certified_images(tuning))
            self._results[key] = rounds.examples
        return self._results[key]

    def _build_rows(self, against: str, examples: Examples) -> pd.DataFrame:
        tables = []
        for attacker, images in examples.items():
            levels = compute_evasion_levels(self.images, images)
            predicted = torch.full_like(self.source_indices, -1)
            if (is_found := levels.isfinite()).any():
                predicted[is_found] = self._cnn.network.predict(images[is_found])
            columns = {"against": against, "source": self.source_indices.numpy()}
            columns |= {"attacker": attacker, "levels": levels.numpy()}
            tables.append(pd.DataFrame(columns).assign(predicted=predicted.numpy()))
        return pd.concat(tables)

    def run_attacks(self, tuning: Tuning) -> pd.DataFrame:
        """Return a row for each detector (`against`), `attacker` and `source` image.

        `levels` is the L∞ norm of the evading example in steps of 1/255, and `predicted` its class.
        They are inf and -1 where the attacker found none, or was not needed.
        """
        results = self._get_results(tuning)
        return pd.concat([self._build_rows(*item) for item in results.items()], ignore_index=True)

    def get_examples(self, against: str, tuning: Tuning) -> AdversarialSet:
        """Return each source's closest example that evades `against`, or else the source itself."""
        examples = get_choice(self._get_results(tuning), against, "detector")
        closest = select_closest(self.images, examples.values())
        attempts = self._build_rows(against, examples).sort_values("levels", kind="stable")
        rows = attempts.drop_duplicates("source").sort_index()
        is_found, labels = np.isfinite(rows.levels), self.task.labels.numpy()
        norms = compute_perturbation_norms(self.images, closest)
        rows = rows.assign(
            attacker=rows.attacker.where(is_found, ""),
            label=labels,
            predicted=rows.predicted.where(is_found, labels),
            outcome=np.where(is_found, "successful", "unchanged"),
            **{name: values.numpy() for name, values in norms.items()},
        )
        return AdversarialSet(rows, convert_to_pixels(closest), seconds=0.0)

    def check_attacks(self, tuning: Tuning) -> pd.DataFrame:
        """Return a row of `check_attack` for each detector, on the first of the attacked images."""
        sample = slice(max(MIN_CHECKED_IMAGES, int(CHECKED_FRACTION * len(self.images))))
        undefended = self.get_examples(NO_DETECTOR, tuning).images[sample]
        detectors, task = self._defer_detectors(tuning), self.task.select_images(sample)
        network = self._cnn.lazy_network
        entries = [
            self._cache.defer(f"checks-{name}", check_attack, network, detector, task, undefended)
            for name, detector in detectors.items()
        ]
        rows = self._cache.load_all(entries, "Checks")
        table = pd.concat(rows, keys=list(detectors), names=["against", None])
        table = table.reset_index("against")
        return table.reset_index(drop=True)

    def attack_each_signal(self, name: str, tuning: Tuning) -> pd.DataFrame:
        """Attack each signal of a detector by itself. One that resists may mask its gradient."""
        undefended = self._get_results(tuning)[NO_DETECTOR]
        levels = compute_evasion_levels(
            self.images, select_closest(self.images, undefended.values())
        )
        signals, entries = tuning.rules[name].signals, []
        for signal in signals:
            detector = self._scores.defer_detector(name, tuning, Rule((signal,)))
            inputs = self._cnn.lazy_network, detector, self.task, levels, False
            entries.append(self._cache.defer(f"white-box-{name}", search_minimal_examples, *inputs))
        results = [undefended, *self._cache.load_all(entries, "Each signal alone")]
        tables = map(self._build_rows, [NO_DETECTOR, *signals], results)
        return pd.concat(tables, ignore_index=True)
