"""P-values and thresholds for any score, and the rules that combine signals into one score."""

import math
from collections.abc import Mapping
from posixpath import commonpath, dirname

import numpy as np

from nbsupport.errors import require
from nbsupport.storage import Stored

Signals = Mapping[str, np.ndarray]  # signal name -> (N,) scores; higher is more suspicious
PREDICTED = "predicted"  # the key in `Signals` of the images' predicted class indices
MAX_CLASS_RATE_FACTOR = 3  # no predicted class gets a false-positive rate above this times fp


def compute_p_values(scores: np.ndarray, clean_scores: np.ndarray) -> np.ndarray:
    """Return (1 + count of `clean_scores` >= each score) / (n + 1), so ties raise the p-value."""
    lower_counts = np.searchsorted(np.sort(clean_scores), scores)
    return (1 + len(clean_scores) - lower_counts) / (len(clean_scores) + 1)


def check_calibration_size(image_count: int, fp: float) -> None:
    """Raise `InputError` unless `image_count` calibration images allow a p-value of `fp`."""
    require(0 < fp < 1, f"fp must be a rate between 0 and 1, such as 0.05 for 5%, not {fp}.")
    require(
        1 / (image_count + 1) <= fp,
        f"fp={fp:g} needs at least {math.ceil(1 / fp) - 1} calibration images, but there are "
        f"{image_count} distinct ones.",
    )


def compute_threshold(clean_scores: np.ndarray, fp: float) -> float:
    """Return the threshold that a score exceeds if and only if its p-value is at most `fp`."""
    image_count = len(clean_scores)
    check_calibration_size(image_count, fp)
    rank = np.count_nonzero(np.arange(1, image_count + 1) / (image_count + 1) <= fp)
    return float(np.partition(clean_scores, -rank)[-rank])


class Calibration:
    """Conformal p-values that hold `fp` overall, and 3 · `fp` within each predicted class.

    An image's p-value is the larger of its pooled p-value and a third of its p-value among the
    calibration images of its predicted class. Above all of that class's scores, the pooled one
    applies alone, so that every class can be flagged. A class with n calibration images therefore
    has an expected false-positive rate of at most max(3 · fp, 1 / (n + 1)).

    `scores` and `classes` are the (n,) scores and predicted classes of the calibration images.
    If `classes` is None, all p-values are pooled, and `predicted` is ignored.
    """

    def __init__(self, scores: np.ndarray, classes: np.ndarray | None) -> None:
        self.scores, self.classes = scores, classes
        self._class_scores = {
            int(label): np.sort(scores[classes == label])
            for label in ([] if classes is None else np.unique(classes))
        }

    def compute_p_values(self, scores: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return the (N,) p-values of images with these `scores` and `predicted` classes."""
        p_values = compute_p_values(scores, self.scores)
        for label in self._class_scores.keys() & set(predicted.tolist()):
            class_scores = self._class_scores[label]
            mask = (predicted == label) & (scores <= class_scores[-1])
            lower_bounds = compute_p_values(scores[mask], class_scores) / MAX_CLASS_RATE_FACTOR
            p_values[mask] = np.maximum(p_values[mask], lower_bounds)
        return p_values

    def compute_thresholds(self, fp: float, class_count: int) -> np.ndarray:
        """Return for each class the threshold that a score exceeds if and only if p <= `fp`."""
        thresholds = np.full(class_count, compute_threshold(self.scores, fp))
        for label, class_scores in self._class_scores.items():
            rank_count = len(class_scores) + 1
            lower_bounds = np.arange(1, rank_count + 1) / rank_count / MAX_CLASS_RATE_FACTOR
            rank = max(1, int(np.count_nonzero(lower_bounds <= fp)))
            if rank < rank_count and label < class_count:
                thresholds[label] = max(thresholds[label], class_scores[-rank])
        return thresholds

    def flag(self, scores: np.ndarray, predicted: np.ndarray, fp: float) -> np.ndarray:
        """Return (N,) booleans: whether each p-value is at most `fp`."""
        check_calibration_size(len(self.scores), fp)
        return self.compute_p_values(scores, predicted) <= fp

    def list_undersampled_classes(self, fp: float, class_count: int) -> list[int]:
        """Return the classes with too few calibration images for the bound of 3 · `fp`."""
        return [
            label
            for label in range(class_count)
            if 1 / (len(self._class_scores.get(label, ())) + 1) / MAX_CLASS_RATE_FACTOR > fp
        ]


class NegativeLogP:
    """Maps scores to -log p, interpolated between `clean_scores` and extrapolated above them.

    Without extrapolation, strong attacks would tie with the highest clean score and go undetected.
    """

    def __init__(self, clean_scores: np.ndarray) -> None:
        self._knots, tie_counts = np.unique(_flush_tiny_values(clean_scores), return_counts=True)
        self._values = -np.log((1 + tie_counts[::-1].cumsum()[::-1]) / (len(clean_scores) + 1))
        tail = self._knots[-max(2, len(self._knots) // 10) :]  # modelled as exponential
        self._tail_scale = (tail - tail[0]).mean() or 1

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        scores = _flush_tiny_values(scores)
        extrapolation = np.maximum(scores - self._knots[-1], 0) / self._tail_scale
        return np.interp(scores, self._knots, self._values) + extrapolation


def _flush_tiny_values(scores: np.ndarray) -> np.ndarray:
    """Saturated probabilities leave intervals so small that an interpolation would overflow."""
    return np.where(np.abs(scores) < 1e-100, 0, scores)


class Reference(dict[str, np.ndarray]):
    """Clean signals that keep what one rule and its nested rules fit on them, to score faster."""

    def __init__(self, signals: Signals) -> None:
        super().__init__(signals)
        self.normalisers: dict[tuple[str, ...], list[NegativeLogP]] = {}


class Rule(Stored):
    """A k-of-n vote as a score: -log of the k-th smallest member p-value, with k = `votes`.

    Members are signal names or nested rules. With `same_scale`, the score is the k-th largest raw
    member score instead. In all methods, `reference` holds the signals of clean validation images.
    """

    members: tuple["str | Rule", ...]
    votes: int = 1
    same_scale: bool = False

    @property
    def signals(self) -> list[str]:
        """The names of all signals that the rule reads, including those of nested rules."""
        names = (
            name
            for member in self.members
            for name in ([member] if isinstance(member, str) else member.signals)
        )
        return list(dict.fromkeys(names))

    @property
    def sufficient_signals(self) -> list[str]:
        """The signals that have a false-positive rate of their own, apart from the others'."""
        return []

    @property
    def needs_reference(self) -> bool:
        """Whether member scores are converted to p-values against `reference`."""
        return len(self.members) > 1 and not self.same_scale

    def fit_normalisers(self, reference: Signals) -> list[NegativeLogP]:
        """Return the map of each member's scores to -log p."""
        return list(map(NegativeLogP, self.compute_member_scores(reference, reference)))

    def compute_member_scores(self, signals: Signals, reference: Signals) -> list[np.ndarray]:
        """Return the raw (N,) scores of each member."""
        return [
            signals[member] if isinstance(member, str) else member.score(signals, reference)
            for member in self.members
        ]

    def normalise_member_scores(self, signals: Signals, reference: Signals) -> np.ndarray:
        """Return the member scores on a common scale, with shape (members, N)."""
        scores = self.compute_member_scores(signals, reference)
        if not self.needs_reference:
            return np.array(scores)
        fitted = reference.normalisers if isinstance(reference, Reference) else {}
        if (key := (type(self).__name__, *map(str, self.members))) not in fitted:
            fitted[key] = self.fit_normalisers(reference)
        return np.array(
            [normalise(row) for normalise, row in zip(fitted[key], scores, strict=True)]
        )

    def score(self, signals: Signals, reference: Signals) -> np.ndarray:
        """Return the (N,) combined scores."""
        return np.sort(self.normalise_member_scores(signals, reference), axis=0)[-self.votes]

    def find_top_member(self, signals: Signals, reference: Signals) -> np.ndarray:
        """Return, for each image, the name of the member with the highest normalised score."""
        member_names = np.array(list(map(str, self.members)))
        return member_names[self.normalise_member_scores(signals, reference).argmax(0)]

    def __str__(self) -> str:
        names = list(map(str, self.members))
        if len(names) == 1:
            return names[0]
        prefix = commonpath([dirname(name) for name in names])
        suffixes = ", ".join(name.removeprefix(f"{prefix}/") for name in names)
        return f"{self.votes} of {prefix}/{{{suffixes}}}"
