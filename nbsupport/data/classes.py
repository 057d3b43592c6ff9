"""Class names: their order, their spellings, and their correspondence to a model's outputs."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import torch

from nbsupport.data.dataset import UNLABELLED, Dataset
from nbsupport.errors import InputError, require

MAX_CLASS_COUNT = 1000


def format_names(names: Iterable[object], max_count: int = 8) -> str:
    """Join the first `max_count` of `names`, quoted, and count the others."""
    quoted = [repr(str(name)) for name in names]
    remainder = f" and {len(quoted) - max_count:,} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + remainder or "none"


def check_class_count(class_count: int, source: object) -> None:
    """Raise `InputError` if `source` has more than MAX_CLASS_COUNT classes."""
    require(
        class_count <= MAX_CLASS_COUNT,
        f"{source} has {class_count:,} classes, and the limit is {MAX_CLASS_COUNT:,}.",
    )


def are_integers(names: Iterable[str]) -> bool:
    """Test whether all `names` are decimal integers."""
    return all(re.fullmatch(r"-?\d{1,20}", name) for name in names)


def _normalise_name(name: str) -> str:
    folded = unicodedata.normalize("NFKC", name).casefold().strip()
    return str(int(folded)) if are_integers([folded]) else re.sub(r"[\s_-]+", " ", folded)


def match_names(names: Collection[str], class_names: Sequence[str]) -> dict[str, int]:
    """Map each of `names` that denotes one of `class_names` to its index there.

    Case, Unicode normalisation, word separators and leading zeros are ignored, unless they are
    all that distinguishes two classes, as with the letters `a` and `A`.
    """
    exact_indices = {name: index for index, name in enumerate(class_names)}
    candidates = defaultdict(list)
    for name, index in exact_indices.items():
        if name not in names:
            candidates[_normalise_name(name)].append(index)
    matches = {name: exact_indices[name] for name in names if name in exact_indices}
    for name in names:
        if name not in matches and len(candidates[_normalise_name(name)]) == 1:
            matches[name] = candidates[_normalise_name(name)].pop()
    return matches


def merge_class_names(training_names: Collection[str], test_names: Collection[str]) -> list[str]:
    """List the classes of both sets in the training set's spelling, sorted."""
    matches = match_names(test_names, list(training_names))
    names = sorted([*training_names, *(name for name in test_names if name not in matches)])
    return sorted(names, key=int) if are_integers(names) else names


def _check_spellings(names: Sequence[str]) -> None:
    first_spellings: dict[str, str] = {}
    for name in names:
        first_spelling = first_spellings.setdefault(_normalise_name(name), name)
        require(
            first_spelling == name or len(name) == 1,
            f"The data has the classes {first_spelling!a} and {name!a}, which could be one. Merge "
            "them, or list all classes in model.classes.",
        )


def _check_test_classes(dataset: Dataset) -> None:
    training_labels = dataset.labels[: dataset.training_set_size].unique()
    test_labels = dataset.labels[dataset.training_set_size :].unique()
    test_only = test_labels[~torch.isin(test_labels, training_labels)]
    require(
        not len(test_only),
        f"The test set has the classes {format_names(dataset.class_names[i] for i in test_only)}, "
        "which the training set lacks. The training set has "
        f"{format_names(dataset.class_names[i] for i in training_labels)}. Use the same names in "
        "both, or list all classes in model.classes if these are additional ones.",
    )


def _find_output_indices(names: list[str], classes: Sequence[str], output_count: int) -> list[int]:
    """Find the model's output for each of the data's classes `names`."""
    matches = match_names(names, classes)
    if len(matches) == len(names):
        return [matches[name] for name in names]
    is_in_order = all(matches.get(name, index) == index for index, name in enumerate(names))
    if len(names) == output_count and (is_in_order or are_integers(names)):
        return list(range(output_count))
    if are_integers(names):  # the data has only some of the model's classes
        values = list(map(int, names))
        first_value = 1 if max(values) == output_count else 0
        if first_value <= min(values) and max(values) <= output_count:
            return [value - first_value for value in values]
    unlisted = format_names(name for name in names if name not in matches)
    raise InputError(
        f"The model has {output_count} classes, but the data names {len(names)}"
        + (f", and model.classes lacks {unlisted}. " if classes else f": {unlisted}. ")
        + "List the classes in model.classes, in the order of the model's outputs."
    )


def align_classes(
    dataset: Dataset, classes: Sequence[str] = (), output_count: int | None = None
) -> Dataset:
    """Relabel `dataset` so that each label is the index of a model's output.

    `classes` names the outputs in order, and `output_count` is their number. Without either, the
    model is yet to be trained, and gets the data's classes.
    """
    names = dataset.class_names
    if not classes and output_count is None:
        _check_spellings(names)
        _check_test_classes(dataset)
    output_count = output_count or len(classes or names)
    check_class_count(output_count, "The model")
    require(output_count >= 2, f"A study needs at least 2 classes, but got {format_names(names)}.")
    require(
        len(classes) in (0, output_count),
        f"The model has {output_count} classes, but model.classes names {len(classes)}.",
    )
    output_indices = _find_output_indices(names, classes, output_count)
    if not classes and len(names) < output_count:
        first_value = int(names[0]) - output_indices[0]
        names = [str(first_value + index) for index in range(output_count)]
    labels = torch.tensor([*output_indices, UNLABELLED])[dataset.labels]
    return replace(dataset, labels=labels, class_names=list(classes or names))


def map_class_indices(class_names: Sequence[str]) -> dict[str, int]:
    """Map each class's index, as text, and its name to its index. A name takes precedence."""
    indices = {str(index): index for index in range(len(class_names))}
    return indices | {name: index for index, name in enumerate(class_names)}
