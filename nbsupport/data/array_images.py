"""Conversion of image arrays, in any usual axis order and value range, to uint8 NCHW."""

import math
from collections.abc import Mapping

import numpy as np

from nbsupport.data.dataset import allocate_images
from nbsupport.data.npz import NpzArray, iterate_chunks
from nbsupport.data.pixel_statistics import check_fractional_maximum, infer_white_level
from nbsupport.data.preprocessing import remove_rounding_error, scale_to_8_bit
from nbsupport.errors import require

Array = NpzArray | np.ndarray


def _is_channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 4 and shape[1] in (1, 3) and shape[3] not in (1, 3)


def _infer_image_shape(array: Array, source: str) -> tuple[int, ...]:
    """Infer (channels, height, width). A flattened image is taken as square and grey."""
    shape = array.shape[1:]
    if len(shape) == 1 and math.isqrt(shape[0]) ** 2 == shape[0]:
        shape = (math.isqrt(shape[0]),) * 2
    if len(shape) == 2:
        shape = (1, *shape)
    elif len(shape) == 3 and not _is_channels_first(array.shape):
        shape = (shape[2], *shape[:2])
    require(
        len(shape) == 3
        and shape[0] in (1, 3)
        and min(array.shape) > 0
        and array.dtype.kind in "biuf",
        f"{source} is {array.dtype} of shape {array.shape}, but must be plain arrays of numbers, "
        "N×H×W, N×H×W×3 or N×3×H×W. Reshape flattened images, and remove an alpha channel.",
    )
    return shape


def _measure_maxima(array: Array, source: str) -> np.ndarray:
    """Compute the maximum of each image, and check that the values are pixel values."""
    maxima, is_integral = [], True
    for chunk in iterate_chunks(array):
        require(
            chunk.min() >= 0,
            f"{source} has the value {chunk.min():g}, but must be 0 to 255 or floats from 0 to 1, "
            "with no normalisation.",
        )
        maxima.append(remove_rounding_error(chunk.reshape(len(chunk), -1).max(1)))
        is_integral = is_integral and (chunk.dtype.kind != "f" or (chunk == chunk.round()).all())
    if not is_integral:
        check_fractional_maximum(max(map(np.max, maxima)), source)
    return np.concatenate(maxima)


def _infer_white_levels(
    arrays: Mapping[str, Array], bit_depth: int | None, source: str
) -> dict[str, int]:
    """Infer the value of white by key. Deep arrays, such as uint16 ones, share one level."""
    levels, maxima = {}, {}
    is_all_uint8 = all(array.dtype == np.uint8 for array in arrays.values())
    for key, array in arrays.items():
        if is_all_uint8 and any(chunk.max() > 1 for chunk in iterate_chunks(array)):
            return dict.fromkeys(arrays, 255)
        image_maxima = _measure_maxima(array, f"{source}: {key}")
        if array.dtype.kind in "bf" and image_maxima.max() <= 1:
            levels[key] = 1
        elif array.dtype == np.uint8 and not is_all_uint8:
            levels[key] = 255
        else:
            maxima[key] = image_maxima
    if maxima:
        level = infer_white_level(np.concatenate(list(maxima.values())), bit_depth, source)
        levels |= dict.fromkeys(maxima, level)
    return levels


def allocate_for_arrays(arrays: Mapping[str, Array], source: str) -> np.ndarray:
    """Allocate one uint8 NCHW array for the images of all `arrays`, from their shapes alone."""
    shapes = {key: _infer_image_shape(array, f"{source}: {key}") for key, array in arrays.items()}
    require(
        len(set(shapes.values())) == 1,
        f"{source}: the images differ in (channels, height, width): {shapes}.",
    )
    image_count = sum(array.shape[0] for array in arrays.values())
    images = allocate_images(source, (image_count, *next(iter(shapes.values()))))
    for key, array in arrays.items():
        require(
            not (isinstance(array, NpzArray) and array.is_decompression_bomb),
            f"{source}: {key} expands to {array.nbytes / 2**30:,.1f} GB at a ratio that only blank "
            "images reach. Check the code that saved it.",
        )
    return images


def copy_images(
    arrays: Mapping[str, Array], output: np.ndarray, bit_depth: int | None, source: str
) -> int:
    """Convert `arrays` into `output`, chunk by chunk. Returns the highest white level."""
    white_levels = _infer_white_levels(arrays, bit_depth, source)
    channel_count, height, width = output.shape[1:]
    start = 0
    for key, array in arrays.items():
        for chunk in iterate_chunks(array):
            images = scale_to_8_bit(chunk, white_levels[key])
            if not _is_channels_first(array.shape):
                images = images.reshape(-1, height, width, channel_count).transpose(0, 3, 1, 2)
            output[start : start + len(images)] = images
            start += len(images)
    return max(white_levels.values())
