"""The fifth stage: the one table of every image's scores, and the detectors tuned on it."""

from collections.abc import Iterable, Sequence

import pandas as pd
import torch
from torch import Tensor

from nbsupport.attacks.engines import AdversarialSet
from nbsupport.detectors.calibration import PREDICTED, Rule, Signals
from nbsupport.detectors.costs import time_detector, time_forward_pass
from nbsupport.detectors.detector import Detector
from nbsupport.detectors.deviation import build_ensemble_rule
from nbsupport.detectors.fitting import calibrate_detector
from nbsupport.detectors.paper_ensembles import list_ensemble_rules
from nbsupport.detectors.registry import DEFAULT_DETECTOR
from nbsupport.detectors.scorer import Scorer
from nbsupport.errors import get_choice
from nbsupport.evaluation.judge import METADATA_COLUMNS, OPTIONAL_COLUMNS, Judge
from nbsupport.evaluation.tuning import Tuning
from nbsupport.models.network import Network
from nbsupport.progress import show_progress
from nbsupport.storage import Stored
from nbsupport.study.config.settings import Settings
from nbsupport.study.keys import Lazy, defer
from nbsupport.study.stages.attacks import AttackStage
from nbsupport.study.stages.cache import Cache
from nbsupport.study.stages.classifier import ClassifierStage
from nbsupport.study.stages.dataset import HELD_OUT_SPLITS, DatasetStage
from nbsupport.study.stages.fitting import LOW_FPR, LOW_FPR_DETECTOR, FittingStage


class ScorerCandidates(Stored):
    """What a scorer offers to tuning. It is stored apart, since a scorer can be large, or code."""

    rules: list[Rule]
    signal_names: list[str]


def _list_candidates(scorer: Scorer, default_only: bool) -> ScorerCandidates:
    rules = scorer.list_candidate_rules()
    if default_only:
        return ScorerCandidates(rules[:1], rules[0].signals)
    return ScorerCandidates(rules, scorer.list_signal_names())


def _get_images(examples: AdversarialSet) -> Tensor:
    return examples.images


def _score_images(
    network: Network, scorer: Scorer, signal_names: list[str], images: Tensor
) -> pd.DataFrame:
    return pd.DataFrame(scorer.compute_signals_batched(network, images, signal_names))[signal_names]


def _join_scores(scorer_name: str, chunks: list[Lazy[pd.DataFrame]]) -> pd.DataFrame:
    tables = [chunk.load() for chunk in show_progress(chunks, f"Scoring {scorer_name}")]
    return pd.concat(tables, ignore_index=True)


def _select_signals(signals: Signals, rule: Rule) -> Signals:
    """Leave out other detectors' signals, which would only make a key depend on them."""
    return {name: signals[name] for name in (*rule.signals, PREDICTED)}


def _get_description(scorer: Scorer) -> str:
    return scorer.description


def _count_components(space: str) -> int:
    return int(space.removeprefix("pca")) if space.startswith("pca") else 0


class ScoringStage:
    def __init__(
        self,
        settings: Settings,
        data: DatasetStage,
        cnn: ClassifierStage,
        attacks: AttackStage,
        fitting: FittingStage,
        cache: Cache,
    ) -> None:
        self._settings, self._data, self._cnn = settings, data, cnn
        self._attacks, self._fitting, self._cache = attacks, fitting, cache

    def get_candidates(self, scorer_name: str) -> ScorerCandidates:
        spec = self._fitting.specs.get(scorer_name)
        # Without a tuning split, costly candidates would be scored for nothing.
        default_only = bool(spec and spec.has_costly_candidates and not self._settings.parts.tuning)
        scorer = self._fitting.defer_scorer(scorer_name)
        return self._cache.defer(
            f"rules-{scorer_name}", _list_candidates, scorer, default_only
        ).load()

    def list_image_sets(
        self, suites: Sequence[str] | None = None
    ) -> list[tuple[pd.DataFrame, Lazy[Tensor]]]:
        """Return the rows and the images of each clean split, and of each attack on each split."""
        image_sets = [
            (self._cnn.get_clean_rows(split), self._data.defer_images(split))
            for split in HELD_OUT_SPLITS
            if len(self._data.splits[split])
        ]
        for examples in self._attacks.generate_examples(suites):
            rows = examples.load().rows[[*METADATA_COLUMNS, *OPTIONAL_COLUMNS]]
            image_sets.append((rows, defer(_get_images, examples)))
        return image_sets

    def _get_score_columns(self, scorer_name: str, image_sets: list[Lazy[Tensor]]) -> pd.DataFrame:
        """Cached for each set, so that a new attack adds one, and whole, so that it loads fast."""
        scorer = self._fitting.defer_scorer(scorer_name)
        inputs = self._cnn.lazy_network, scorer, self.get_candidates(scorer_name).signal_names
        chunks = [
            self._cache.defer(f"scores-{scorer_name}", _score_images, *inputs, images)
            for images in image_sets
        ]
        return self._cache.defer(f"columns-{scorer_name}", _join_scores, scorer_name, chunks).load()

    def build_table(
        self, detectors: Iterable[str], suites: Sequence[str] | None = None
    ) -> pd.DataFrame:
        """Return the table of scores: a row for each image, and a column for each signal."""
        rows, images = zip(*self.list_image_sets(suites), strict=True)
        scorer_names = [name for item in detectors for name in self._fitting.list_scorers(item)]
        columns = [
            self._get_score_columns(name, list(images)) for name in dict.fromkeys(scorer_names)
        ]
        return pd.concat([pd.concat(rows, ignore_index=True), *columns], axis=1)

    def _list_rules(self, detector: str, judge: Judge) -> list[Rule]:
        """Return the detector's candidate rules, its untuned default first."""
        measure, spaces = self._fitting.specs[detector].surrogate_measure, self._fitting.spaces
        if measure is None:
            return self.get_candidates(detector).rules
        default_member = "svm" if "svm" in self._fitting.surrogate_members else "lr"
        rules = [build_ensemble_rule(measure, max(spaces, key=_count_components), [default_member])]
        for space in spaces:
            rules += list_ensemble_rules(
                measure, space, judge.calibration_signals["paper"], judge.fp
            )
        return rules

    def tune_detectors(self, names: Iterable[str] | None = None, fp: float | None = None) -> Tuning:
        """Choose the rules of `names`, or of all detectors, on the tuning split.

        A detector that the run leaves out is ignored. `fp` replaces the profile's.
        """
        detectors = self._fitting.list_detectors()
        if names is not None:
            requested = {name: get_choice(self._fitting.specs, name, "detector") for name in names}
            detectors = [name for name in detectors if name in requested]
        table = self.build_table(detectors)
        judge = Judge(table, fp or self._settings.fp, self._attacks.headline_suite)
        return Tuning(judge, {name: self._list_rules(name, judge) for name in detectors})

    def find_scorer(self, detector: str, rule: Rule) -> str:
        """Return the name of the detector's scorer that computes the signals of `rule`."""
        return next(
            name
            for name in self._fitting.list_scorers(detector)
            if rule.signals[0] in self.get_candidates(name).signal_names
        )

    def defer_detector(self, name: str, tuning: Tuning, rule: Rule | None = None) -> Lazy[Detector]:
        judge, rule = tuning.judge, rule or tuning.rules[name]
        return defer(
            calibrate_detector,
            self._cnn.lazy_network,
            self._fitting.defer_scorer(self.find_scorer(name, rule)),
            rule,
            _select_signals(judge.validation_signals, rule),
            _select_signals(judge.calibration_signals["deployed"], rule),
            judge.fp,
        )

    def defer_deployed(self, tuning: Tuning) -> dict[str, Lazy[Detector]]:
        """Return the detector of each row that `tuning` gives summary.csv."""
        detectors = {name: self.defer_detector(name, tuning) for name in tuning.rules}
        if DEFAULT_DETECTOR in detectors and self.supports_low_fpr():
            detectors[LOW_FPR_DETECTOR] = defer(Detector.at, detectors[DEFAULT_DETECTOR], LOW_FPR)
        return detectors

    def describe_detector(self, name: str, tuning: Tuning) -> str:
        """Return what the detector's fit chose. It is cached, since loading may fit a plugin."""
        scorer = self._fitting.defer_scorer(self.find_scorer(name, tuning.rules[name]))
        return self._cache.defer(f"description-{name}", _get_description, scorer).load()

    def get_detector(self, name: str, tuning: Tuning, rule: Rule | None = None) -> Detector:
        """Return the detector as deployed, for new images. `rule` replaces the tuned one."""
        return self.defer_detector(name, tuning, rule).load()

    def measure_costs(self, tuning: Tuning) -> pd.DataFrame:
        """Return the time to fit each scorer with all its candidates, and to score by its rule."""
        images = self._data.defer_images("calibration", 8 * self._cnn.network.batch_size)
        forward_inputs = self._cnn.lazy_network, images, torch.get_num_threads()
        forward_seconds = self._cache.defer("forward-time", time_forward_pass, *forward_inputs)
        rows = []
        for name, rule in tuning.rules.items():
            fit_seconds = self._fitting.defer_fit(self.find_scorer(name, rule)).load().seconds
            inputs = self.defer_detector(name, tuning), images, forward_seconds
            costs = self._cache.defer(f"costs-{name}", time_detector, *inputs).load()
            rows.append({"detector": name, "fit_seconds": fit_seconds} | costs)
        return pd.DataFrame(rows)

    def supports_low_fpr(self) -> bool:
        """Return whether the calibration split can set `LOW_FPR`, under both protocols."""
        return (len(self._cnn.get_correct_indices("calibration")) + 1) * LOW_FPR >= 1
