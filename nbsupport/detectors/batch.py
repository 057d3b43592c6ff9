"""One batch of images, with the network's outputs cached for every scorer that reads them."""

from collections.abc import Callable, Sequence

from torch import Tensor

from nbsupport.batching import map_batches
from nbsupport.inputs import convert_images
from nbsupport.models.network import LOGITS, Network

Summary = Callable[[Tensor], Tensor]  # reduces a layer's input to (N, features)


def centre_logits(logits: Tensor) -> Tensor:
    """Subtract each image's mean logit, which the softmax ignores."""
    return logits - logits.mean(1, keepdim=True)


class ImageBatch:
    """Float32 `images` (N, C, H, W), and their lazily computed logits and activations.

    Request activations before `logits`, since one forward pass then provides both.
    """

    def __init__(self, network: Network, images: Tensor) -> None:
        self.network, self.images = network, images
        self._logits: Tensor | None = None
        self._activations: dict[tuple[str, Summary], Tensor] = {}

    @property
    def logits(self) -> Tensor:
        """The logits, with shape (N, classes)."""
        if self._logits is None:
            self._logits = self.network(self.images)
        return self._logits

    @property
    def probabilities(self) -> Tensor:
        """The softmax in float64, because in float32 it is exactly 1 from a logit gap of 17."""
        return self.logits.double().softmax(1)

    @property
    def predicted(self) -> Tensor:
        """The predicted class indices, with shape (N,)."""
        return self.logits.argmax(1)

    def get_activations(self, layers: Sequence[str], summary: Summary) -> dict[str, Tensor]:
        """Return `summary` of the input of each distinct layer of `layers`, by layer name."""
        if missing := [layer for layer in layers if (layer, summary) not in self._activations]:
            outputs = self.network.get_activations(self.images, missing, summary, logits=True)
            self._logits = outputs.pop(LOGITS)
            self._activations |= {(layer, summary): values for layer, values in outputs.items()}
        return {layer: self._activations[layer, summary] for layer in layers}


def map_image_batches(
    function: Callable[[ImageBatch], Sequence[Tensor]], network: Network, images: Tensor
) -> list[Tensor]:
    """Return the (N, ...) outputs of `function`, converting one batch of `images` at a time."""

    def apply_function(chunk: Tensor) -> Sequence[Tensor]:
        return function(ImageBatch(network, convert_images(chunk.cpu())))

    return map_batches(apply_function, images, 4 * network.batch_size)
