"""The description of a data set that a run prints, and the check for duplicate images."""

from collections.abc import Mapping

import torch
from torch import Tensor

from nbsupport.data.classes import format_names
from nbsupport.data.dataset import UNLABELLED, Dataset
from nbsupport.errors import require

_MAX_LISTED_CLASSES = 50


def _count_leaked_images(dataset: Dataset) -> int:
    """Count the test images that are also in the training set."""
    test_originals = dataset.original_indices[dataset.training_set_size :]
    return int((test_originals < dataset.training_set_size).sum())


def check_duplicates(dataset: Dataset) -> None:
    """Raise `InputError` if the test set or a class is mostly a copy of other images.

    A few duplicates are usual, and `split_dataset` uses one image of each group.
    """
    leaked_count = _count_leaked_images(dataset)
    require(
        leaked_count <= dataset.test_set_size / 2,
        f"{leaked_count:,} of the {dataset.test_set_size:,} test images are also in the training "
        "set, so false-positive rates on them would be too low. Remove the duplicates from one of "
        "the sets, or use the training set alone.",
    )
    original_labels = dataset.labels[dataset.original_indices]
    is_relabelled = (original_labels != dataset.labels) & (original_labels != UNLABELLED)
    for label in dataset.labels[is_relabelled & (dataset.labels != UNLABELLED)].unique():
        is_in_class = dataset.labels == label
        other_labels = original_labels[is_in_class & is_relabelled]
        require(
            len(other_labels) <= is_in_class.sum() / 2,
            f"{len(other_labels):,} of the {int(is_in_class.sum()):,} images of the class "
            f"{dataset.class_names[label]!r} are duplicates of images of "
            f"{format_names(dataset.class_names[other] for other in other_labels.unique())}. Keep "
            "each image in one class.",
        )


def _describe_classes(dataset: Dataset) -> list[str]:
    """Format one line for each class, with its image counts in the training and the test set."""
    names = [*dataset.class_names, "(unlabelled)"]
    subsets = dataset.labels.remainder(len(names)).split(
        [dataset.training_set_size, dataset.test_set_size]
    )
    counts = torch.stack([labels.bincount(minlength=len(names)) for labels in subsets], 1)
    lines = [
        f"  {names[index]!r}: {training_count:,}"
        + (f" training, {test_count:,} test" if dataset.test_set_size else "")
        for index, (training_count, test_count) in enumerate(counts.tolist())
        if training_count or test_count
    ]
    if len(lines) > _MAX_LISTED_CLASSES:
        sizes = counts.sum(1)[counts.any(1)][_MAX_LISTED_CLASSES:]
        remainder = f"  and {len(sizes):,} more, of {sizes.min():,} to {sizes.max():,} images"
        lines[_MAX_LISTED_CLASSES:] = [remainder]
    return lines


def describe_dataset(dataset: Dataset, name: str, splits: Mapping[str, Tensor]) -> str:
    """Describe the classes, the counts, the origin, the omissions and the `splits`, as text."""
    shape = "×".join(map(str, dataset.images.shape[1:]))
    lines = [
        f"Data: {name}, {len(dataset.images):,} images of {shape} in "
        f"{len(dataset.class_names):,} classes.",
        *_describe_classes(dataset),
        *dataset.notes,
    ]
    if duplicate_count := int(dataset.is_duplicate.sum()):
        lines.append(
            f"Left out (duplicates): {duplicate_count:,} images, of which "
            f"{_count_leaked_images(dataset):,} are test images that are in the training set."
        )
    sizes = ", ".join(f"{split} {len(indices):,}" for split, indices in splits.items())
    return "\n".join([*lines, f"Splits: {sizes}."])
