"""The surrogate paper's detectors (Feldsar, Mayer and Rauber 2023).

Each measure maps the CNN's and a surrogate's probabilities, both (N, classes), to (N,) scores.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nbsupport.bpda import substitute_agreement_gradient
from nbsupport.detectors.batch import ImageBatch
from nbsupport.detectors.calibration import Rule, Signals
from nbsupport.detectors.scorer import Scorer, check_integer
from nbsupport.errors import require
from nbsupport.models.network import Network, compute_channel_means
from nbsupport.storage import store_as
from nbsupport.surrogates import MAX_IMAGES, Grid, SurrogateEnsemble, fit_surrogates


def compute_prediction_deviation(cnn: Tensor, surrogate: Tensor) -> Tensor:
    """Return a score that exceeds 1 if and only if the two predicted classes differ.

    Ties are broken by the surrogate's probability of the classes other than the CNN's. For trees
    and k-NN that is often exactly 1, and then by the CNN's confidence.
    """
    confidence, labels = cnn.max(1)
    other_probability = surrogate.scatter(1, labels[:, None], 0).sum(1)
    is_mismatch = surrogate.argmax(1) != labels
    scores = is_mismatch * (1 + 1e-9 * confidence) + other_probability
    return substitute_agreement_gradient(scores, cnn, surrogate)


def compute_distance_deviation(cnn: Tensor, surrogate: Tensor) -> Tensor:
    """Return the paper's d_score: the L1 distance between the probability vectors, in [0, 2]."""
    return substitute_agreement_gradient((cnn - surrogate).abs().sum(1), cnn, surrogate)


def compute_confidence_drop(cnn: Tensor, surrogate: Tensor) -> Tensor:
    """Return 1 - the surrogate's top probability, as the sum of the others to keep precision."""
    return surrogate.scatter(1, surrogate.argmax(1, keepdim=True), 0).sum(1)


MEASURES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "prediction": compute_prediction_deviation,
    "distance": compute_distance_deviation,
    "confidence": compute_confidence_drop,
}
SURROGATE_DETECTORS = {
    "prediction_deviation": "prediction",
    "distance_deviation": "distance",
    "confidence_drop": "confidence",
    "joint": "joint",
}


class SurrogateSignal(NamedTuple):
    """A key of `MEASURES`, applied to the surrogate `member` on the feature `space`."""

    measure: str
    space: str
    member: str

    @property
    def name(self) -> str:
        return "/".join(self)


def index_signals(spaces: Iterable[str], members: Iterable[str]) -> dict[str, SurrogateSignal]:
    """Return every signal of these surrogates, by name."""
    signals = map(SurrogateSignal._make, product(MEASURES, spaces, members))
    return {signal.name: signal for signal in signals}


class Joint(Rule):
    """Combines two members: a Prediction Deviation vote and a Confidence Drop rule.

    Images with a label mismatch rank above all others, so Confidence Drop gets only the part of
    the false-positive rate that the mismatches leave unused.
    """

    @property
    def prediction_rule(self) -> Rule:
        rule = self.members[0]
        assert isinstance(rule, Rule)
        return rule

    def is_label_mismatch(self, signals: Signals) -> np.ndarray:
        """Return (N,) booleans: whether at least `votes` surrogates predict another class."""
        return self.prediction_rule.score(signals, {}) > 1

    def score(self, signals: Signals, reference: Signals) -> np.ndarray:
        prediction_scores, confidence_scores = (
            scores / (1 + scores) for scores in self.compute_member_scores(signals, reference)
        )
        return np.where(self.is_label_mismatch(signals), 1 + prediction_scores, confidence_scores)

    def find_top_member(self, signals: Signals, reference: Signals) -> np.ndarray:
        return np.where(self.is_label_mismatch(signals), *map(str, self.members))

    def __str__(self) -> str:
        return " or ".join(map(str, self.members))


def build_ensemble_rule(measure: str, space: str, members: Sequence[str], votes: int = 1) -> Rule:
    """Return a vote of `members` on a key of `MEASURES`, or a `Joint` rule for "joint"."""
    if measure == "joint":
        prediction_rule = build_ensemble_rule("prediction", space, members, votes)
        confidence_rule = build_ensemble_rule("confidence", space, members)
        return Joint((prediction_rule, confidence_rule))
    # A label mismatch scores above 1 for every member, so raw scores reproduce the paper's vote.
    names = tuple(SurrogateSignal(measure, space, member).name for member in members)
    return Rule(names, votes, same_scale=measure == "prediction")


class Deviation(Scorer):
    """Compares the CNN with its surrogates. Signal names are measure/space/surrogate."""

    surrogates: SurrogateEnsemble = store_as("panel")
    measure: str = store_as("kind", default="distance")
    votes: int = 1

    def _index_signals(self) -> dict[str, SurrogateSignal]:
        return index_signals([self.surrogates.features.space], self.surrogates.models)

    def list_candidate_rules(self) -> list[Rule]:
        space, members = self.surrogates.features.space, list(self.surrogates.models)
        return [build_ensemble_rule(self.measure, space, members, self.votes)]

    def list_signal_names(self) -> list[str]:
        return list(self._index_signals())

    def select_signals(self, names: Sequence[str]) -> "Deviation":
        members = {signal.member for name, signal in self._index_signals().items() if name in names}
        models = {name: model for name, model in self.surrogates.models.items() if name in members}
        return replace(self, surrogates=replace(self.surrogates, models=models, search=None))

    def compute_signals(self, batch: ImageBatch, names: Sequence[str]) -> list[Tensor]:
        last_layer = self.surrogates.features.find_layer(batch.network)
        activations = batch.get_activations([last_layer], compute_channel_means)[last_layer]
        features = self.surrogates.features(batch.images, activations.double())
        predict_proba = cache(lambda member: self.surrogates.predict_proba(member, features))
        cnn, signals = batch.probabilities, map(self._index_signals().__getitem__, names)
        return [MEASURES[measure](cnn, predict_proba(member)) for measure, _, member in signals]


def fit(
    measure: str,
    network: Network,
    training: Tensor,
    validation: Tensor,
    *,
    space: str = "pca64",
    members: Sequence[str] = ("svm",),
    votes: int = 1,
    fit_size: int = 5000,
    grids: Mapping[str, Grid] | None = None,
) -> Deviation:
    """Fit the surrogates `members`. The default is the paper's untuned one: an SVM on pca64."""
    members = [members] if isinstance(members, str) else list(dict.fromkeys(members))
    require(members, "members is empty, but must name at least one surrogate.")
    check_integer("votes", votes, 1, len(members))
    check_integer("fit_size", fit_size, 2, MAX_IMAGES)
    surrogates = fit_surrogates(network, training[:fit_size], validation, space, members, grids)
    return Deviation(surrogates, measure, votes)
