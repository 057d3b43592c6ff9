"""A wrong class order or normalisation is found from the recall of each class."""

import numpy as np
import pytest

from nbsupport import InputError
from nbsupport.evaluation.class_order import check_class_recalls, find_permuted_classes

CLASS_NAMES = ["ok", "scratch", "crack"]


def check_confusion(confusion):
    labels, predictions = np.indices(np.shape(confusion)).reshape(2, -1)
    counts = np.ravel(confusion)
    check_class_recalls(labels.repeat(counts), predictions.repeat(counts), CLASS_NAMES)


def test_swapped_rare_classes_are_rejected_despite_high_accuracy():
    with pytest.raises(InputError, match=r"class order.*85 of 88 images of 'scratch'.*'crack'"):
        check_confusion([[990, 5, 5], [2, 1, 85], [2, 20, 0]])


def test_constant_majority_prediction_is_rejected_as_near_chance():
    with pytest.raises(InputError, match=r"33\.3%.*near chance"):
        check_confusion([[900, 0, 0], [80, 0, 0], [20, 0, 0]])


@pytest.mark.parametrize(
    "confusion",
    [
        [[890, 10, 0], [20, 60, 0], [20, 0, 0]],  # it never finds a crack
        [[890, 10, 0], [20, 60, 0], [0, 20, 0]],  # it takes every crack for a scratch
        [[90, 0, 0], [0, 0, 1], [0, 1, 0]],  # two errors are no evidence
    ],
)
def test_weak_class_is_not_reported_as_permuted(confusion):
    assert find_permuted_classes(np.array(confusion)) == {}


def test_cycle_among_many_classes_is_found():
    outputs = np.arange(100)
    outputs[[3, 50, 7]] = 50, 7, 3
    assert find_permuted_classes(5 * np.eye(100, dtype=int)[outputs]) == {3: 50, 50: 7, 7: 3}
