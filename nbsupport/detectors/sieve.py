"""The high-frequency sieve (arXiv 1908.01469): the effect of a low-pass filter on confidence."""

from collections.abc import Sequence

from torch import Tensor

from nbsupport.bpda import substitute_agreement_gradient
from nbsupport.detectors.batch import ImageBatch
from nbsupport.detectors.calibration import Rule
from nbsupport.detectors.filters import apply_filter
from nbsupport.detectors.scorer import Scorer
from nbsupport.errors import require
from nbsupport.models.network import Network
from nbsupport.storage import store_as


class Sieve(Scorer):
    """Scores the absolute change in the predicted class's probability under filtering."""

    filter_name: str = store_as("kind")
    size: int

    def list_candidate_rules(self) -> list[Rule]:
        return [
            Rule((f"sieve/{self.filter_name}-{size}",)) for size in dict.fromkeys((self.size, 3, 5))
        ]

    def compute_signals(self, batch: ImageBatch, names: Sequence[str]) -> list[Tensor]:
        original, labels = batch.probabilities, batch.predicted[:, None]
        filtered_probabilities = (
            batch.network.predict_proba(apply_filter(batch.images, name)) for name in names
        )
        return [
            substitute_agreement_gradient(
                (original - filtered).gather(1, labels).abs()[:, 0], original, filtered
            )
            for filtered in filtered_probabilities
        ]


def fit(
    filter_name: str,
    network: Network,
    training: Tensor,
    validation: Tensor,
    *,
    size: int | None = None,
) -> Sieve:
    """Return the scorer. The defaults are the paper's: DSG is a 3×3 Gaussian, DSM a 5×5 median."""
    size = {"gaussian": 3, "median": 5}[filter_name] if size is None else size
    require(size in (3, 5, 7, 9), f"size must be 3, 5, 7 or 9, not {size}.")
    return Sieve(filter_name, int(size))
