"""The check that two classifiers have the same classes in the same order, from their logits."""

import math

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from nbsupport.errors import require

COMPARED_IMAGES = 300  # enough to find most swaps of two among 1,000 classes
_MAX_COMPARED_CLASSES = 2000  # the assignment problem has their square as its size
_MIN_STANDARD_ERRORS = 3.5
# A model of the same classes agrees in at least one of these senses, however weak it is.
_MIN_KAPPA = 0.15  # the fraction of the way from chance to full agreement
_MIN_CHANCE_RATIO = 10  # for many classes
_MIN_AGREEMENT = 0.75  # for data with one dominant class


def _standardise_logits(logits: Tensor, classes: Tensor) -> Tensor:
    """Return the centred logits of `classes`, each with mean 0 and norm 1 over the images."""
    centred = (logits - logits.mean(1, keepdim=True))[:, classes].double()
    return torch.nn.functional.normalize(centred - centred.mean(0), dim=0)


def find_moved_classes(logits: Tensor, other_logits: Tensor) -> dict[int, int]:
    """Return the output of `other_logits` that stands for each class that is at another index.

    Outputs are matched by their correlation over the images, so a class need not occur in them.
    An output leaves its index only for a significantly higher correlation. A weak model has lower
    correlations everywhere, and so keeps its order.
    """
    classes = logits.log_softmax(1).amax(0).argsort(descending=True)[:_MAX_COMPARED_CLASSES]
    first, second = (_standardise_logits(values, classes) for values in (logits, other_logits))
    fisher_z = (first.T @ second).clamp(-0.99, 0.99).atanh().numpy()
    min_gain = _MIN_STANDARD_ERRORS * math.sqrt(2 / max(len(logits) - 3, 1))
    _, matches = linear_sum_assignment(fisher_z + min_gain * np.eye(len(classes)), maximize=True)
    pairs = zip(classes.tolist(), classes[matches].tolist(), strict=True)
    return {index: output for index, output in pairs if index != output}


def check_same_classes(logits: Tensor, other_logits: Tensor, name: str) -> None:
    """Raise `InputError` unless the model `name` with `other_logits` has the classes of `logits`.

    Both are (N, classes), for the same clean images.
    """
    (image_count, class_count), other_count = logits.shape, other_logits.shape[1]
    require(
        class_count == other_count,
        f"{name} has {other_count:,} classes, but the model has {class_count:,}. They must have "
        "the same classes, in the same order.",
    )
    moved = find_moved_classes(logits, other_logits)
    examples = [f"its output {moved[index]} behaves as class {index}" for index in [*moved][:3]]
    require(
        not moved,
        f"{name} has other classes than the model, or has them in another order: "
        f"{', '.join(examples)}. They must have the same classes, in the same order.",
    )
    predicted, other_predicted = logits.argmax(1), other_logits.argmax(1)
    agreement = float((predicted == other_predicted).double().mean())
    chance = max(float((predicted[:, None] == other_predicted).double().mean()), 1 / class_count)
    bounds = chance + _MIN_KAPPA * (1 - chance), _MIN_CHANCE_RATIO * chance, _MIN_AGREEMENT
    require(
        agreement > min(bounds),
        f"{name} agrees with the model on {agreement:.0%} of {image_count} clean images, and "
        f"chance gives {chance:.0%}. Check that it has the same classes in the same order, its "
        "trained weights, and its own normalisation.",
    )
