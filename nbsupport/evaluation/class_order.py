"""Finding a wrong class order or normalisation from the recall of each class.

Accuracy would miss both on imbalanced data, where predicting the majority class is enough.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.stats import binomtest

from nbsupport.errors import InputError, require

MAX_P_VALUE = 0.01


def _list_cycles(permutation: np.ndarray) -> Iterator[np.ndarray]:
    visited: set[int] = set()
    for index in range(len(permutation)):
        cycle = []
        while index not in visited:
            visited.add(index)
            cycle.append(index)
            index = int(permutation[index])
        if len(cycle) > 1:
            yield np.array(cycle)


def find_permuted_classes(confusion: np.ndarray) -> dict[int, int]:
    """Return the output that stands for each class that is not at its own index.

    `confusion[label, predicted]` holds counts. Classes count as permuted only if each one's recall
    would rise, and significantly for them together, so a merely weak class is not reported.
    """
    recalls = confusion / confusion.sum(1, keepdims=True).clip(min=1)
    _, outputs = linear_sum_assignment(recalls + 1e-9 * np.eye(len(recalls)), maximize=True)
    permuted: dict[int, int] = {}
    for cycle in _list_cycles(outputs):
        correct, moved = confusion[cycle, cycle], confusion[cycle, outputs[cycle]]
        if (moved > correct).all():
            test = binomtest(int(moved.sum()), int((moved + correct).sum()), alternative="greater")
            if test.pvalue < MAX_P_VALUE:
                permuted |= dict(zip(cycle.tolist(), outputs[cycle].tolist(), strict=True))
    return permuted


def check_class_recalls(
    labels: np.ndarray, predictions: np.ndarray, class_names: Sequence[str]
) -> None:
    """Raise `InputError` if the outputs are in another order than the classes, or near chance."""
    class_count = len(class_names)
    confusion = np.zeros((class_count, class_count), int)
    np.add.at(confusion, (labels, predictions), 1)
    sizes = confusion.sum(1)
    if permuted := find_permuted_classes(confusion):
        examples = [
            f"{confusion[label, output]} of {sizes[label]} images of {class_names[label]!r} are "
            f"predicted as {class_names[output]!r}"
            for label, output in sorted(permuted.items())[:3]
        ]
        raise InputError(
            f"The class order of the model's outputs differs from the data's: "
            f"{'; '.join(examples)}. List the classes in model.classes, in output order."
        )
    mean_recall = (confusion.diagonal()[sizes > 0] / sizes[sizes > 0]).mean()
    chance = 1 / class_count
    require(
        mean_recall > min(2 * chance, chance + 0.1 * (1 - chance)),
        f"The model's mean recall over the classes is {mean_recall:.1%} on {len(labels):,} "
        "held-out images, which is near chance. Check model.weights, model.mean, model.std, and "
        "the class order in model.classes.",
    )
