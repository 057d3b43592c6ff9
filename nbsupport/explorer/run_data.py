"""What the explorer reads from a run: its test rows, their images, and each detector's rules."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from nbsupport.attacks.engines import AdversarialSet
from nbsupport.detectors.calibration import PREDICTED, Rule
from nbsupport.detectors.detector import Detector
from nbsupport.detectors.deviation import Joint, build_ensemble_rule, index_signals
from nbsupport.evaluation.judge import Judge, Protocol, extract_signals
from nbsupport.inputs import dequantise_images
from nbsupport.storage import load_file
from nbsupport.study.output.metrics import read_table
from nbsupport.study.study import Study

ADAPTIVE_SUITE, ADAPTIVE_ATTACK = "adaptive", "adaptive (white box)"


@dataclass(frozen=True)
class Ensemble:
    """One or more `surrogates` on a feature `space`, of which `votes` must agree."""

    space: str
    surrogates: tuple[str, ...]
    votes: int = 1


class RunData:
    """The test `rows` of one run, with the adaptive attack's examples as one more attack.

    The `family` of an adaptive example is the detector that it was made against. It has only that
    detector's signals, and 0 for all others.
    """

    def __init__(self, study: Study) -> None:
        self.study, self.class_names = study, study.data.dataset.class_names
        self.spaces, self.surrogates = study.fitting.spaces, study.fitting.surrogate_members
        self._surrogate_signals = index_signals(self.spaces, self.surrogates)
        saved_names = set(read_table(study.directory, "summary").get("detector", []))
        names = [name for name in study.fitting.list_detectors() if name in saved_names]
        self.tuning = study.scores.tune_detectors(names or None)
        self.detectors = list(self.tuning.defaults)

        path = study.directory / "white_box_examples.safetensors"
        self._adaptive_sets: dict[str, AdversarialSet] = load_file(path) if path.exists() else {}
        judge = self.tuning.judge
        attacked_names = [name for name in self.detectors if name in self._adaptive_sets]
        table = pd.concat([judge.table, *map(self._score_adaptive_set, attacked_names)])
        self.judge = Judge(table, judge.fp, judge.suite)
        self.rows = self.judge.test.rows
        self.lowest_fp = 1 / (len(judge.calibration_signals["paper"][PREDICTED]) + 1)
        self.is_adaptive = (self.rows.attack == ADAPTIVE_ATTACK).to_numpy()
        attacked = self.rows[self.judge.test.is_attack].drop_duplicates("attack")
        self.attacks = list(attacked.attack)
        self.suites = attacked.groupby("suite", sort=False).attack.agg(tuple).to_dict()
        self._example_indices = self.rows.groupby(["attack", "family"]).cumcount().to_numpy()
        # Comparing categories is many times as fast as comparing strings.
        self._categories = self.rows[["attack", "family", "outcome"]].astype("category")

    def _score_adaptive_set(self, detector: str) -> pd.DataFrame:
        """Return the rows of the table of scores for the examples against `detector`."""
        study, table = self.study, self.tuning.judge.table
        examples = self._adaptive_sets[detector]
        signals: dict[str, np.ndarray | float] = dict.fromkeys(extract_signals(table), 0.0)
        for scorer in map(study.fitting.get_scorer, study.fitting.list_scorers(detector)):
            names = [name for name in scorer.list_signal_names() if name in table]
            signals |= scorer.compute_signals_batched(study.cnn.network, examples.pixels, names)
        metadata = examples.rows[["source", "label", "outcome"]].reset_index(drop=True)
        metadata = metadata.assign(
            part="test", suite=ADAPTIVE_SUITE, family=detector, attack=ADAPTIVE_ATTACK
        )
        return pd.concat([metadata, pd.DataFrame(signals)], axis=1)

    @cached_property
    def deployed_detectors(self) -> dict[str, Detector]:
        return {name: self.study.scores.get_detector(name, self.tuning) for name in self.detectors}

    def get_measure(self, detector: str) -> str | None:
        return self.study.fitting.specs[detector].surrogate_measure

    def get_rule(self, detector: str, ensemble: Ensemble | None, protocol: Protocol) -> Rule:
        """Return the rule of `ensemble`, or else the one that summary.csv has for `protocol`."""
        if ensemble and (measure := self.get_measure(detector)):
            return build_ensemble_rule(measure, ensemble.space, ensemble.surrogates, ensemble.votes)
        return (self.tuning.paper_rules if protocol == "paper" else self.tuning.rules)[detector]

    def find_ensemble(self, rule: Rule) -> Ensemble | None:
        """Return the surrogates that `rule` reads, or None if it reads other signals."""
        rule = rule.prediction_rule if isinstance(rule, Joint) else rule
        if not self._surrogate_signals.keys() >= set(rule.signals):
            return None
        signals = [self._surrogate_signals[name] for name in rule.signals]
        return Ensemble(signals[0].space, tuple(signal.member for signal in signals), rule.votes)

    def select_clean_rows(self, protocol: Protocol) -> np.ndarray:
        """Return the indices of the rows on which `protocol` counts false positives."""
        return (self.judge.test.fp if protocol == "paper" else self.judge.test.fp_all).rows

    def select_attacked_rows(
        self, attacks: Sequence[str], outcome: str, against: str | None
    ) -> np.ndarray:
        """Return the indices of the rows of `attacks`. `against` selects the adaptive ones."""
        rows = self._categories
        is_relevant = (rows.attack != ADAPTIVE_ATTACK) | (rows.family == against)
        return np.flatnonzero(rows.attack.isin(attacks) & (rows.outcome == outcome) & is_relevant)

    def load_images(self, indices: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the source images and the scored images of the rows at `indices`."""
        rows = self.rows.iloc[indices]
        sources = self.study.cnn.images(torch.tensor(rows.source.tolist()))
        images = sources.clone()
        for (attack, family), positions in rows.groupby(["attack", "family"]).indices.items():
            if attack == "clean":
                continue
            if attack == ADAPTIVE_ATTACK:
                examples = self._adaptive_sets[family]
            else:
                examples = self.study.attacks.get_examples(attack)
            pixels = examples.pixels[self._example_indices[indices[positions]]]
            images[positions] = dequantise_images(pixels)
        return sources, images
