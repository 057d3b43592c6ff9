"""The fused detector with a user's second model, which needs no training and suits photographs."""

from collections.abc import Callable
from dataclasses import field
from functools import cache

from torch import Tensor

from nbsupport.detectors.batch import ImageBatch
from nbsupport.detectors.calibration import Rule
from nbsupport.detectors.fused import Fused, SignalFunctions
from nbsupport.detectors.fusion import Fusion, WeightedOr
from nbsupport.detectors.robust_surrogate import RobustSurrogate, compute_disagreement
from nbsupport.detectors.second_model import SecondModel
from nbsupport.detectors.spectrum import SpectrumModel, compute_flat_spectrum

SIGNALS = (
    *("margin", "consensus", "fragility", "drift", "density"),
    *("surrogate", "gap", "recovery", "texture"),
)
SPECTRUM_SIGNAL = "fused/spectrum"
# Its fraction of the false-positive rate. Compression and rescaling raise the fusion's rate, but
# not this signal's, and it alone detects most transferred examples.
SPECTRUM_WEIGHT = 0.6


class PairedFused(Fused):
    """Adds how the two models disagree, and the flat areas' spectrum in place of their noise."""

    robust: RobustSurrogate = field(kw_only=True)
    spectrum: SpectrumModel = field(kw_only=True)

    @property
    def second_model(self) -> SecondModel | None:
        return self.robust.second_model

    def build_fusion(self) -> Fusion:
        names = [f"fused/{name}" for name in SIGNALS]
        names += [SPECTRUM_SIGNAL] * self.spectrum.has_adversarial_classes
        return Fusion(tuple(names), corrupted_signals=self.corrupted_signals)

    def list_candidate_rules(self) -> list[Rule]:
        if not self.spectrum.has_adversarial_classes:
            return [self.build_fusion()]
        weights = SPECTRUM_WEIGHT, 1 - SPECTRUM_WEIGHT
        return [WeightedOr((SPECTRUM_SIGNAL, self.build_fusion()), weights=weights)]

    def _bind_signals(
        self, batch: ImageBatch, get_view_logits: Callable[[], Tensor]
    ) -> SignalFunctions:
        functions, logits = super()._bind_signals(batch, get_view_logits), batch.logits
        get_spectra = cache(lambda: compute_flat_spectrum(batch.images))
        get_second_logits = cache(
            lambda: self.robust.compute_surrogate_logits(batch.network, batch.images)
        )

        def compute_gap() -> Tensor:
            """Good models disagree between classes that both rank high, and seldom otherwise."""
            return logits.amax(1) - logits.gather(1, get_second_logits().argmax(1, True))[:, 0]

        def compute_recovery() -> Tensor:
            """The views undo an attack, and so move the logits toward the second model's belief."""
            direction = get_second_logits().softmax(1) - logits.softmax(1)
            return (direction * (get_view_logits() @ self.view_weights - logits)).sum(1)

        return functions | {
            "surrogate": lambda: compute_disagreement(
                logits, get_second_logits(), self.robust.tie_tolerance
            ),
            "gap": compute_gap,
            "recovery": compute_recovery,
            "texture": lambda: self.spectrum.compute_log_distance(get_spectra()),
            "spectrum": lambda: self.spectrum.compute_log_odds(get_spectra()),
        }

    @property
    def description(self) -> str:
        return self.robust.description
