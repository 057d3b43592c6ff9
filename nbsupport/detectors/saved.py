"""The root record of a detector file, and the check that it belongs to a model."""

from pathlib import Path

from torch import Tensor, nn

from nbsupport.detectors.calibration import PREDICTED, Rule
from nbsupport.detectors.scorer import Scorer
from nbsupport.errors import InputError, require
from nbsupport.models.copying import copy_module
from nbsupport.models.identity import check_probe_logits, check_weights
from nbsupport.models.network import Network
from nbsupport.storage import Stored, store_as


class SavedDetector(Stored):
    """Everything that a `Detector` needs except the model."""

    scorer: Scorer
    rule: Rule
    validation_signals: dict[str, Tensor] = store_as("reference")
    calibration_signals: dict[str, Tensor] = store_as("clean")  # without PREDICTED in format 1
    fp: float
    weights_hash: str = store_as("weights")
    probe_image: Tensor = store_as("probe")  # also records the input shape
    probe_logits: Tensor = store_as("answer")  # distinguish models that differ only in their code

    def build_network(self, model: nn.Module, path: str | Path) -> Network:
        """Wrap `model`, or raise `InputError` if the file `path` was fitted for another one."""
        mismatch = f"{path} was fitted for another model"
        check_weights(model, self.weights_hash, mismatch)
        is_16_bit = any(weight.element_size() == 2 for weight in model.parameters())
        if is_16_bit and PREDICTED not in self.calibration_signals:
            model = copy_module(model).float()  # format 1 was calibrated on a float32 copy
        network = Network(model, self.probe_image)
        logits = network(self.probe_image)
        check_probe_logits(logits, self.probe_logits, mismatch, self.scorer.is_shift_invariant)
        return network

    def attach_surrogate(self, surrogate: nn.Module | None, path: str | Path) -> None:
        """Give the scorer its second model, or raise `InputError` if `surrogate` is not that."""
        if (second_model := self.scorer.second_model) is None:
            require(surrogate is None, f"{path} was fitted without a second model. Omit surrogate.")
        elif surrogate is None:
            raise InputError(
                f"{path} was fitted with a second model, which the file does not hold. Pass it as "
                "surrogate. For a run's detector, nbsupport.load_surrogate(run) returns it."
            )
        else:
            second_model.attach_model(surrogate, f"{path} was fitted with another surrogate")
