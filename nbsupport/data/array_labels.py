"""Conversion of label arrays to class indices and class names."""

import math
from collections.abc import Sequence

import numpy as np

from nbsupport.data.classes import check_class_count, format_names, match_names, merge_class_names
from nbsupport.data.npz import NpzArray
from nbsupport.errors import require


def read_labels(array: NpzArray | np.ndarray, image_count: int, source: str) -> np.ndarray:
    """Read a vector, a column, a row or one-hot rows as `image_count` integers or strings."""
    message = (
        f"{source} must hold one integer class index, class name or one-hot row for each of "
        f"{image_count:,} images, but is {array.dtype} of shape {array.shape}."
    )
    is_one_hot = len(array.shape) == 2 and array.shape[0] == image_count and array.shape[1] > 1
    require(is_one_hot or math.prod(array.shape) == image_count, message)
    if is_one_hot:
        check_class_count(array.shape[1], source)
    labels = np.asarray(array)
    if is_one_hot:
        require(((labels == 1).sum(1) == 1).all() and ((labels != 0).sum(1) == 1).all(), message)
        return labels.argmax(1)
    if labels.dtype.kind in "SU":
        text = np.char.decode(labels, errors="replace") if labels.dtype.kind == "S" else labels
        return text.ravel()
    require(labels.dtype.kind in "biuf" and (np.abs(labels.astype(float)) < 2**63).all(), message)
    require((labels % 1 == 0).all(), message)
    return labels.astype(np.int64).ravel()


def encode_labels(label_arrays: Sequence[np.ndarray], source: str) -> tuple[np.ndarray, list[str]]:
    """Encode the training and test labels as class indices. Also returns the class names."""
    name_lists, inverse_indices = [], []
    for labels in label_arrays:
        values, inverse = np.unique(labels, return_inverse=True)
        check_class_count(len(values), source)
        # -1 often marks an image without a label, except in the binary labels -1 and 1.
        require(
            values.dtype.kind == "U" or values[0] >= 0 or values.tolist() == [-1, 1],
            f"{source} has negative labels: {format_names(values)}. Remove the unlabelled images, "
            "or number the classes from 0.",
        )
        name_lists.append(list(map(str, values)))
        inverse_indices.append(inverse)
    class_names = merge_class_names(name_lists[0], name_lists[-1])
    check_class_count(len(class_names), source)
    encoded = []
    for names, inverse in zip(name_lists, inverse_indices, strict=True):
        indices = match_names(names, class_names)
        encoded.append(np.array([indices[name] for name in names])[inverse])
    return np.concatenate(encoded), class_names
