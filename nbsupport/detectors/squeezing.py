"""Feature Squeezing (Xu, Evans and Qi 2018): the largest L1 change of the softmax when squeezed."""

from collections.abc import Sequence
from functools import partial
from itertools import product

from torch import Tensor

from nbsupport.attacks.binarisation import Filter
from nbsupport.bpda import substitute_agreement_gradient
from nbsupport.detectors.batch import ImageBatch
from nbsupport.detectors.calibration import Rule
from nbsupport.detectors.filters import apply_filter
from nbsupport.detectors.scorer import Scorer
from nbsupport.errors import require
from nbsupport.models.network import Network

BINARISED_SIGNAL = "squeezing/bits-1"


class Squeezing(Scorer):
    """The fields are the squeezer parameters of the default rule; 0 disables a squeezer."""

    bits: int
    median: int
    means: int

    def list_candidate_rules(self) -> list[Rule]:
        grid = product(range(6), (0, 2, 3), (0, 2, 12))
        rules = []
        for settings in dict.fromkeys([(self.bits, self.median, self.means), *grid]):
            squeezers = zip(("bits", "median", "means"), settings, strict=True)
            if members := tuple(f"squeezing/{name}-{value}" for name, value in squeezers if value):
                rules.append(Rule(members, same_scale=True))
        return rules

    def compute_signals(self, batch: ImageBatch, names: Sequence[str]) -> list[Tensor]:
        original = batch.probabilities
        squeezed_probabilities = (
            batch.network.predict_proba(apply_filter(batch.images, name)) for name in names
        )
        return [
            substitute_agreement_gradient((original - squeezed).abs().sum(1), original, squeezed)
            for squeezed in squeezed_probabilities
        ]


def list_other_squeezers(rule: Rule) -> list[Filter]:
    """Return the squeezers of `rule`, except the one that binarises."""
    return [partial(apply_filter, name=name) for name in rule.signals if name != BINARISED_SIGNAL]


def fit(
    network: Network,
    training: Tensor,
    validation: Tensor,
    *,
    bits: int | None = None,
    median: int = 2,
    means: int | None = None,
) -> Squeezing:
    """Return the scorer. Defaults follow the paper: 1 bit, or 5 bits and `means` for colour."""
    is_greyscale = network.shape[0] == 1
    bits = (1 if is_greyscale else 5) if bits is None else bits
    means = (0 if is_greyscale else 2) if means is None else means
    require(
        bits in range(8) and median in range(8) and means in range(256) and bits + median + means,
        "bits and median must be integers from 0 to 7, and means from 0 to 255, not all 0. "
        f"Got bits={bits}, median={median} and means={means}.",
    )
    return Squeezing(int(bits), int(median), int(means))
