"""Loading of a data set from named arrays."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from nbsupport.data.array_images import Array, allocate_for_arrays, copy_images
from nbsupport.data.array_labels import encode_labels, read_labels
from nbsupport.data.classes import align_classes, are_integers, format_names
from nbsupport.data.dataset import Dataset
from nbsupport.data.pixel_statistics import describe_white_levels
from nbsupport.data.preprocessing import Preprocessing
from nbsupport.data.subset_names import ROLES, describe_origins, parse_subset_name
from nbsupport.errors import require

_IMAGE_WORDS = {"x", "image", "images", "img", "imgs", "data", "features", "inputs"}
_LABEL_WORDS = {"y", "label", "labels", "lbl", "lbls", "target", "targets"}
_CLASS_NAME_KEYS = ("class_names", "classes", "label_names", "target_names")


def _classify_keys(arrays: Mapping[str, Array], source: str) -> dict[tuple[str, str], str]:
    """Map (role, "images" or "labels") to keys such as `x_train`, `testY` or `val_images`."""
    keys: dict[tuple[str, str], str] = {}
    for key in arrays:
        role, qualifiers = parse_subset_name(key)
        words = set(qualifiers) - {"set", "dataset"}
        if words <= _IMAGE_WORDS | _LABEL_WORDS and (role or words):
            content = "labels" if words & _LABEL_WORDS else "images"
            purpose = (role or "all", content)
            require(
                keys.setdefault(purpose, key) == key,
                f"{source}: both {keys[purpose]} and {key} could be the {content}. Remove one.",
            )
    return keys


def _select_keys(arrays: Mapping[str, Array], source: str) -> dict[str, str]:
    """Map the key of the training images, then of any test images, to the key of their labels."""
    keys = _classify_keys(arrays, source)
    present = [role for role in ("training", "all", *ROLES[1:]) if (role, "images") in keys]
    require(
        present,
        f"{source} has no array x_train, only {format_names(arrays)}. Save it with "
        "np.savez(path, x_train=..., y_train=..., x_test=..., y_test=...).",
    )
    test_roles = [role for role in present if role in ROLES[1:]]
    roles = present[:1] if present == test_roles else [present[0], *test_roles[:1]]
    for role in roles:
        require(
            (role, "labels") in keys,
            f"{source} has no labels for {keys[role, 'images']}, only the arrays "
            f"{format_names(arrays)}. Add them, named as in x_test and y_test, or remove it.",
        )
    selected = {keys[role, "images"]: keys[role, "labels"] for role in roles}
    image_shape = arrays[keys[roles[0], "images"]].shape[1:]
    unrecognised = [
        key
        for key, array in arrays.items()
        if image_shape and array.shape[1:] == image_shape and key not in keys.values()
    ]
    require(
        len(selected) == 2 or not unrecognised,
        f"{source} has no x_test, but {format_names(unrecognised)} could be a test set. Name its "
        "arrays x_test and y_test, or remove them.",
    )
    return selected


def _find_class_name_key(arrays: Mapping[str, Array], label_names: list[str]) -> str | None:
    """Find an array with one name for each of the integer labels `label_names`."""
    candidates = (
        key
        for key in _CLASS_NAME_KEYS
        if key in arrays
        and arrays[key].dtype.kind == "U"
        and arrays[key].shape == (len(label_names),)
    )
    return next(candidates, None) if are_integers(label_names) else None


def build_dataset(
    arrays: Mapping[str, Array],
    source: str,
    class_names: Sequence[str] = (),
    bit_depth: int | None = None,
) -> Dataset:
    """Build a data set from the `arrays` of the file `source`.

    Integer labels are named by `class_names`, or by an array of names, or else by their values.
    `bit_depth` overrides the inferred depth of images with values over 255.
    """
    keys = _select_keys(arrays, source)
    image_arrays = {key: arrays[key] for key in keys}
    images = allocate_for_arrays(image_arrays, source)
    label_arrays = [
        read_labels(arrays[label_key], arrays[image_key].shape[0], f"{source}: {label_key}")
        for image_key, label_key in keys.items()
    ]
    labels, label_names = encode_labels(label_arrays, source)
    white_level = copy_images(image_arrays, images, bit_depth, source)
    white_levels = {"uint16": white_level} if white_level > 255 else {}

    name_key = _find_class_name_key(arrays, label_names)
    if name_key and not class_names:
        class_names = np.asarray(arrays[name_key]).tolist()
    used_keys = {*keys, *keys.values(), name_key}
    notes = [describe_origins([f"{key} with {label_key}" for key, label_key in keys.items()])]
    if unused_keys := [key for key in arrays if key not in used_keys]:
        notes.append(f"Left out: the arrays {format_names(unused_keys)}.")
    dataset = Dataset(
        torch.from_numpy(images),
        torch.from_numpy(labels),
        len(label_arrays[0]),
        label_names,
        Preprocessing(white_levels, "auto"),
        (*notes, *describe_white_levels(white_levels)),
    )
    return align_classes(dataset, class_names) if class_names else dataset
