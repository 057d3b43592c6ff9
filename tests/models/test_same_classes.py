"""Two classifiers' class orders are compared from their logits alone."""

import pytest
import torch

from nbsupport import InputError
from nbsupport.models.same_classes import check_same_classes, find_moved_classes


def generate_logits(class_count, noise, image_count=300):
    """Return the logits of a good model, and of one with `noise`. Classes are alike in pairs."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(class_count, (image_count,), generator=generator)
    features, first, second = torch.randn(3, image_count, class_count, generator=generator)
    features[range(image_count), labels] += 5
    features += 0.5 * features[:, (torch.arange(class_count) ^ 1) % class_count]
    return features + 0.5 * first, features + noise * second


@pytest.mark.parametrize("image_count", [20, 300])
@pytest.mark.parametrize(("class_count", "noise"), [(2, 2), (10, 0.5), (10, 4), (1000, 1.8)])
def test_weaker_model_is_accepted_at_any_scale_and_offset(class_count, noise, image_count):
    logits, other = generate_logits(class_count, noise, image_count)
    assert find_moved_classes(logits, other) == {}
    check_same_classes(logits, (30 * other).log_softmax(1), "second")


@pytest.mark.parametrize(
    ("class_count", "cycle"), [(2, [0, 1]), (10, [0, 1]), (10, [2, 5, 9]), (1000, [17, 940])]
)
def test_exchanged_classes_are_found_despite_high_agreement(class_count, cycle):
    logits, other = generate_logits(class_count, 0.5)
    outputs = [*cycle[1:], cycle[0]]
    other[:, outputs] = other[:, cycle]
    assert find_moved_classes(logits, other) == dict(zip(cycle, outputs, strict=True))
    with pytest.raises(InputError, match=r"second has other classes.*another order: its output"):
        check_same_classes(logits, other, "second")


@pytest.mark.parametrize("class_count", [2, 10, 1000])
def test_unrelated_or_constant_model_is_rejected(class_count):
    logits, other = generate_logits(class_count, 0.5)
    for unrelated in (other.roll(1, 0), other[:1].expand_as(other)):
        with pytest.raises(InputError, match=r"agrees with the model on .* chance gives"):
            check_same_classes(logits, unrelated, "second")


def test_other_class_count_is_rejected():
    logits, other = generate_logits(10, 0.5)
    with pytest.raises(InputError, match="second has 9 classes, but the model has 10"):
        check_same_classes(logits, other[:, :9], "second")
