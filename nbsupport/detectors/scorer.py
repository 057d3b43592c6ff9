"""The interface that every detector implements."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nbsupport.detectors.batch import ImageBatch, map_image_batches
from nbsupport.detectors.calibration import PREDICTED, Rule, Signals
from nbsupport.detectors.second_model import SecondModel
from nbsupport.errors import require
from nbsupport.models.network import Network
from nbsupport.storage import Stored


def check_integer(name: str, value: object, minimum: int, maximum: int) -> None:
    """Raise `InputError` unless the setting `name` is an integer from `minimum` to `maximum`."""
    require(
        isinstance(value, int | np.integer) and minimum <= value <= maximum,
        f"{name} must be an integer from {minimum} to {maximum}, not {value!r}.",
    )


class Scorer(Stored):
    """Maps images to named signals, higher meaning more suspicious."""

    @property
    def is_shift_invariant(self) -> bool:
        """Whether the signals are unchanged by a constant added to an image's logits."""
        return True

    @property
    def description(self) -> str:
        """What the fit chose, for the detector's `repr`."""
        return ""

    @property
    def certified_signal(self) -> str | None:
        """The name of the signal that `certify_levels` bounds, if there is one."""
        return None

    @property
    def second_model(self) -> SecondModel | None:
        """The user's second classifier, if the scorer runs one. It is attached after loading."""
        return None

    def compute_surrogate_logits(self, network: Network, images: Tensor) -> Tensor | None:
        """Return the robust surrogate's differentiable logits (N, classes), if there is one."""
        return None

    def certify_levels(
        self, network: Network, images: Tensor, classes: Tensor, thresholds: Tensor
    ) -> Tensor:
        """Return (N,) radii in steps of 1/255, for float32 `images` with the predicted `classes`.

        Wherever the prediction changes within that radius, `certified_signal` provably exceeds the
        element of `thresholds` (classes,) for the class that `network` predicts there.
        """
        raise NotImplementedError

    def list_candidate_rules(self) -> list[Rule]:
        """Return the rules that tuning may select. The first is the default."""
        raise NotImplementedError

    def compute_signals(self, batch: ImageBatch, names: Sequence[str]) -> list[Tensor]:
        """Return one (N,) tensor for each of `names`, with a gradient where possible."""
        raise NotImplementedError

    def list_signal_names(self) -> list[str]:
        """Return the names of all signals that the scorer can compute."""
        return list(
            dict.fromkeys(name for rule in self.list_candidate_rules() for name in rule.signals)
        )

    def select_signals(self, names: Sequence[str]) -> "Scorer":
        """Return a scorer with only the arrays that the signals `names` need, for saving."""
        return self

    @torch.no_grad()
    def compute_signals_batched(
        self, network: Network, images: Tensor, names: Sequence[str]
    ) -> Signals:
        """Return the signals `names` and `PREDICTED`, for any number of uint8 or float `images`."""
        if not len(images):
            return {**dict.fromkeys(names, np.empty(0)), PREDICTED: np.empty(0, np.int64)}
        outputs = map_image_batches(
            lambda batch: [*self.stack_signals(batch, names), batch.predicted], network, images
        )
        keys = [*names, PREDICTED]
        return {key: values.numpy() for key, values in zip(keys, outputs, strict=True)}

    def stack_signals(self, batch: ImageBatch, names: Sequence[str]) -> Tensor:
        """Return the signals `names` as float64 (signals, N); raise if a value is not finite."""
        values = torch.stack(self.compute_signals(batch, names)).double()
        for name, is_finite in zip(names, values.isfinite().all(1).tolist(), strict=True):
            require(is_finite, f"The signal {name} is NaN or infinite, but must be finite.")
        return values
