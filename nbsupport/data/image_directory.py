"""Loading of a data set from image files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nbsupport.data.classes import check_class_count, format_names, match_names, merge_class_names
from nbsupport.data.dataset import UNLABELLED, Dataset, allocate_images
from nbsupport.data.image_io import decode_image
from nbsupport.data.layout import LayoutParser, Subset
from nbsupport.data.pixel_statistics import PixelStatistics
from nbsupport.data.preprocessing import Preprocessing, Transparency
from nbsupport.data.subset_names import describe_origins
from nbsupport.errors import InputError, require
from nbsupport.progress import show_progress


def _read_images(
    directory: Path,
    paths: Sequence[Path],
    channel_count: int | None,
    size: tuple[int, int] | None,
    preprocessing: Preprocessing,
    bit_depth: int | None,
) -> tuple[np.ndarray, Preprocessing, list[str]]:
    """Decode `paths` into one uint8 NCHW array. Also returns how they were read, with notes."""
    first_shape = decode_image(paths[0]).shape
    shape = (channel_count or first_shape[0], *(size or first_shape[1:]))
    images = allocate_images(directory, (len(paths), *shape))
    statistics, deferred_indices = PixelStatistics(), []
    for index, path in enumerate(show_progress(paths, "Reading images")):
        decoded = decode_image(path)
        if not size and decoded.shape[1:] != first_shape[1:]:
            raise InputError(
                f"{path} has the height and width {decoded.shape[1:]}, but {paths[0]} has "
                f"{first_shape[1:]}. Set model.size to the [height, width] to scale all images to."
            )
        if not channel_count and decoded.shape[0] > shape[0]:  # the first colour image
            shape, grey_images = (3, *shape[1:]), images[:index]
            images = allocate_images(directory, (len(paths), *shape))
            images[:index] = grey_images
            del grey_images
        if statistics.add_image(decoded):
            deferred_indices.append(index)
        else:
            images[index] = preprocessing.convert_image(decoded, shape)
    preprocessing, notes = statistics.complete_preprocessing(preprocessing, bit_depth)
    for index in show_progress(deferred_indices, "Converting images"):
        images[index] = preprocessing.convert_image(decode_image(paths[index]), shape)
    return images, preprocessing, notes


def _label_directories(subset: Subset, class_names: Sequence[str]) -> list[int]:
    """Find the class index of each class directory of `subset`."""
    indices = match_names(subset.class_directories, class_names)
    unlisted = [name for name in subset.class_directories if name not in indices]
    require(
        not unlisted,
        f"{subset.origin} has the class directories {format_names(unlisted)}, which are not in "
        f"model.classes: {format_names(class_names)}.",
    )
    return [indices[name] for name in subset.class_directories]


def _label_paths(paths: Sequence[Path], root: Path, class_names: Sequence[str]) -> list[int]:
    """Label each file by the outermost directory under `root` that names a class, if any."""
    parent_names = [path.relative_to(root).parts[:-1] for path in paths]
    indices = match_names({name for names in parent_names for name in names}, class_names)
    return [
        next((indices[name] for name in names if name in indices), UNLABELLED)
        for names in parent_names
    ]


def load_image_directory(
    directory: Path,
    channel_count: int | None = None,
    size: tuple[int, int] | None = None,
    classes: Sequence[str] = (),
    labelled: bool = True,
    *,
    bit_depth: int | None = None,
    transparency: Transparency = "auto",
    timm_transform: dict[str, Any] | None = None,
) -> Dataset:
    """Load the images under `directory`, which has a directory for each class.

    `channel_count` and `size`, which is (height, width), default to those of the files. `classes`
    lists the class directories in label order; by default they are sorted. Unless `labelled`, an
    image outside those directories is kept, as UNLABELLED. `bit_depth` overrides the inferred depth
    of 16-bit and 32-bit files. `Preprocessing` explains the other parameters.
    """
    parser = LayoutParser(classes)
    subsets = (parser.find_subsets if labelled else parser.find_unlabelled_subsets)(directory)
    if labelled:
        classes = classes or merge_class_names(
            subsets[0].class_directories, subsets[-1].class_directories
        )
        check_class_count(len(classes), directory)
    directories = [path for subset in subsets for path in subset.class_directories.values()]
    path_lists = parser.tree.collect_images(directories)
    paths = [path for path_list in path_lists for path in path_list]
    require(paths, f"{directory} holds no image files.")
    if labelled:
        indices = [index for subset in subsets for index in _label_directories(subset, classes)]
        labels = np.repeat(indices, list(map(len, path_lists)))
    else:
        labels = np.array(_label_paths(paths, directory, classes))
    training_set_size = sum(map(len, path_lists[: len(subsets[0].class_directories)]))

    initial = Preprocessing(transparency=transparency, timm_transform=timm_transform)
    images, preprocessing, pixel_notes = _read_images(
        directory, paths, channel_count, size, initial, bit_depth
    )
    notes = (
        describe_origins([subset.origin for subset in subsets]),
        *parser.tree.describe_exclusions(directory, directories),
        *pixel_notes,
    )
    return Dataset(
        torch.from_numpy(images),
        torch.from_numpy(labels),
        training_set_size,
        list(classes),
        preprocessing,
        notes,
    )
