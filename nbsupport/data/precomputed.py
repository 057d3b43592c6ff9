"""Adversarial examples that a user generated elsewhere, in an .npz file."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nbsupport.data.dataset import Dataset
from nbsupport.data.npz import read_arrays
from nbsupport.data.source_order import check_source_order
from nbsupport.errors import require
from nbsupport.inputs import convert_images
from nbsupport.user_code import attribute_errors


def load_precomputed_examples(path: Path, dataset: Dataset) -> tuple[Tensor, Tensor]:
    """Return the images `x_adv` of the file, and the index in `dataset` of each one's source."""
    image_shape = tuple(dataset.images.shape[1:])
    # A data set without a test set is its own test set.
    first_test_index = dataset.training_set_size % len(dataset.images)
    test_set_size = len(dataset.images) - first_test_index
    arrays = read_arrays(path)
    require("x_adv" in arrays, f"{path} has no array x_adv, only: {', '.join(arrays)}.")
    images = arrays["x_adv"]
    images = images[:, None] if images.ndim == 3 else images
    if images.ndim == 4 and images.shape[1:] != image_shape:
        images = images.transpose(0, 3, 1, 2)
    require(
        images.shape[1:] == image_shape,
        f"{path}: x_adv has shape {arrays['x_adv'].shape}, which is not a batch of images of shape "
        f"{image_shape}.",
    )
    require(
        "source" in arrays or len(images) == test_set_size,
        f"{path} has {len(images)} images for a test set of {test_set_size}. Add the array "
        "`source`, with the index in the test set of each image's original.",
    )
    indices = arrays.get("source", np.arange(test_set_size)).ravel()
    require(
        len(indices) == len(images) > 0
        and indices.dtype.kind in "iu"
        and 0 <= indices.min() <= indices.max() < test_set_size,
        f"{path}: `source` must hold one integer from 0 to {test_set_size - 1} for each of the "
        f"{len(images)} images.",
    )
    with attribute_errors(f"Converting x_adv of {path}"):
        examples = convert_images(images)
    source_indices = first_test_index + torch.from_numpy(indices.astype(np.int64))
    check_source_order(f"x_adv of {path}", examples, dataset.images, source_indices)
    return examples, source_indices
