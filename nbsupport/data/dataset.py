"""The record that every loader returns, and its size limits."""

import hashlib
import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from nbsupport.data.preprocessing import Preprocessing
from nbsupport.errors import require
from nbsupport.storage import Stored, compute_hash

MAX_VALUES = 2**32  # 4 GB: 28,000 colour images at 224×224
MAX_IMAGE_COUNT = 5_000_000
UNLABELLED = -1


class Dataset(Stored):
    """The training set's images, then the test set's. An image's position is its sample index."""

    images: Tensor  # uint8, NCHW
    labels: Tensor  # indices into class_names, or UNLABELLED
    training_set_size: int
    class_names: list[str]
    preprocessing: Preprocessing = Preprocessing()
    notes: tuple[str, ...] = ()  # sentences on what the loader read, converted and left out

    @property
    def test_set_size(self) -> int:
        return len(self.images) - self.training_set_size

    @cached_property
    def content_hash(self) -> str:
        return compute_hash(self.images, self.labels, self.training_set_size)

    @cached_property
    def original_indices(self) -> Tensor:
        """For each image, the lowest sample index that has the same pixels."""
        first_indices: dict[bytes, int] = {}
        digests = (hashlib.sha256(image).digest() for image in self.images.contiguous().numpy())
        return torch.tensor(
            [first_indices.setdefault(digest, index) for index, digest in enumerate(digests)]
        )

    @property
    def is_duplicate(self) -> Tensor:
        """The mask of the images that repeat one with a lower sample index."""
        return self.original_indices != torch.arange(len(self.images))


def allocate_images(source: object, shape: tuple[int, ...]) -> np.ndarray:
    """Allocate the uint8 NCHW array for the data `source`, if `shape` is within the limits."""
    require(
        math.prod(shape) <= MAX_VALUES and shape[0] <= MAX_IMAGE_COUNT,
        f"{source} has {shape[0]:,} images of shape {shape[1:]}, or "
        f"{math.prod(shape) / 2**30:,.1f} GB of pixels. The limits are {MAX_IMAGE_COUNT:,} images "
        f"and {MAX_VALUES // 2**30} GB. Use a sample of it, or smaller images.",
    )
    return np.empty(shape, np.uint8)
