"""A user's second classifier as a detector's surrogate. It need not be robust, only different."""

from functools import cached_property
from typing import Self

from torch import Tensor, nn

from nbsupport.detectors.batch import centre_logits
from nbsupport.errors import prefix_errors, require
from nbsupport.models.identity import (
    build_probe_image,
    check_probe_logits,
    check_weights,
    hash_weights,
)
from nbsupport.models.network import Network
from nbsupport.models.same_classes import COMPARED_IMAGES, check_same_classes
from nbsupport.storage import Stored

_MIN_RELATIVE_DIFFERENCE = 1e-3  # between the logits of two models that are not one


def _build_network(model: nn.Module | Network, example: Tensor) -> Network:
    with prefix_errors("surrogate"):
        return model if isinstance(model, Network) else Network(model, example)


def _compare_models(network: Network, surrogate: Network, images: Tensor) -> float:
    """Return their agreement rate on clean `images`, if `surrogate` can check `network`."""
    images = images[:COMPARED_IMAGES]
    logits, surrogate_logits = centre_logits(network(images)), centre_logits(surrogate(images))
    check_same_classes(logits, surrogate_logits, "surrogate")
    require(
        (logits - surrogate_logits).norm() > _MIN_RELATIVE_DIFFERENCE * logits.norm(),
        "surrogate returns the model's own logits, so the two could never disagree. Use another "
        "architecture, or other weights.",
    )
    return float((logits.argmax(1) == surrogate_logits.argmax(1)).double().mean())


class SecondModel(Stored):
    """What identifies the second classifier. A file does not hold it, so loading must attach it."""

    weights_hash: str
    probe_image: Tensor
    probe_logits: Tensor
    agreement_rate: float  # with the network's class, on clean images

    @classmethod
    def fit(cls, network: Network, model: nn.Module | Network, images: Tensor) -> Self:
        """Return the record of `model`, attached, if it has the classes of `network`."""
        surrogate, probe_image = _build_network(model, images), build_probe_image(network.shape)
        agreement_rate = _compare_models(network, surrogate, images)
        weights_hash = hash_weights(surrogate.original)
        record = cls(weights_hash, probe_image, surrogate(probe_image), agreement_rate)
        record.attach_network(surrogate)
        return record

    @cached_property
    def network(self) -> Network:
        """The frozen copy of the second classifier. It is no field, and so is not saved."""
        raise RuntimeError("The second model is not attached: call attach_network first.")

    def attach_network(self, network: Network) -> None:
        """Set `network`, which must be the one that this record identifies."""
        vars(self)["network"] = network

    def attach_model(self, model: nn.Module, mismatch: str) -> None:
        """Attach `model`, or raise an `InputError` that starts with `mismatch` if it is another."""
        check_weights(model, self.weights_hash, mismatch)
        network = _build_network(model, self.probe_image)
        check_probe_logits(network(self.probe_image), self.probe_logits, mismatch)
        self.attach_network(network)

    def compute_logits(self, network: Network, images: Tensor) -> Tensor:
        """Return the second classifier's logits (N, classes). `network` is not needed."""
        return self.network(images)
