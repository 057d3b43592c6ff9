"""The result of an attack, evaluated on its final images."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nbsupport.attacks.criterion import AttackedDetector
from nbsupport.attacks.pixels import run_chunks
from nbsupport.models.network import Network


@dataclass(frozen=True)
class AttackResult:
    """The 8-bit output of an attack, and the model's predictions on it.

    Attributes
    ----------
    images
        The perturbed images (N, C, H, W), as float32 multiples of 1/255.
    predicted
        The model's class index for each image (N,).
    fooled
        Whether each image is misclassified (N,).
    already_misclassified
        Whether each source image was misclassified before the attack (N,).
    unchanged
        Whether each image equals its source (N,), and so is neither a successful nor a failed
        adversarial example.
    hit
        Whether each image is classified as its target, or misclassified as one of
        `target_classes` (N,). None without either.
    evaded
        Whether each image is misclassified, is a hit if there are targets, and is not flagged by
        the detector (N,). None without a detector.
    """

    images: Tensor
    predicted: Tensor
    fooled: Tensor
    already_misclassified: Tensor
    unchanged: Tensor
    hit: Tensor | None
    evaded: Tensor | None = None

    @property
    def successful(self) -> Tensor:
        """Whether each image is misclassified although its source was not (N,)."""
        return self.fooled & ~self.already_misclassified

    @classmethod
    def from_images(
        cls,
        network: Network,
        sources: Tensor,
        images: Tensor,
        labels: Tensor,
        targets: Tensor | None,
        target_classes: Tensor | None = None,
        detector: AttackedDetector | None = None,
        source_predictions: Tensor | None = None,
    ) -> "AttackResult":
        """Classify `images`, the perturbed `sources`. The other parameters are `attack`'s.

        `source_predictions` (N,) has the classes of `sources` where they are known, and else -1.
        """

        def evaluate_chunk(indices: slice, source_chunk: Tensor) -> Tensor:
            chunk = images[indices].to(network.device)
            classes = None if source_predictions is None else source_predictions[indices]
            if classes is None or classes.min() < 0:
                classes = network.predict(source_chunk)
            is_unchanged = (chunk == source_chunk).flatten(1).all(1)
            return torch.stack([network.predict(chunk), classes, is_unchanged])

        outputs = labels.new_empty(3, len(labels), dtype=torch.long)
        for indices, output in run_chunks(evaluate_chunk, sources, network):
            outputs[:, indices] = output
        predicted, unchanged = outputs[0].clone(), outputs[2].bool()
        fooled, already_misclassified = outputs[:2] != labels
        hit = evaded = None
        if targets is not None:
            hit = predicted == targets
        elif target_classes is not None:
            hit = fooled & torch.isin(predicted, target_classes.to(predicted.device))
        if detector is not None:
            is_flagged = torch.as_tensor(detector.flag(images), device=fooled.device)
            evaded = fooled & ~is_flagged if hit is None else fooled & hit & ~is_flagged
        return cls(images, predicted, fooled, already_misclassified, unchanged, hit, evaded)
