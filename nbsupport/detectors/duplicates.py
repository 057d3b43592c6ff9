"""Duplicates are not independent samples, so counting them would overstate a calibration."""

from torch import Tensor

from nbsupport.errors import require
from nbsupport.inputs import convert_images


def index_distinct_images(images: Tensor, batch_size: int) -> dict[int, int]:
    """Map the hash of each distinct image's float32 values to the index of its first occurrence."""
    converted = (image for batch in images.split(batch_size) for image in convert_images(batch))
    first_indices: dict[int, int] = {}
    for index, image in enumerate(converted):
        first_indices.setdefault(hash(image.cpu().numpy().tobytes()), index)
    return first_indices


def find_distinct_indices(
    train_images: Tensor, calibration_images: Tensor, batch_size: int
) -> tuple[list[int], list[int]]:
    """Return the indices of the distinct training images, and of the new calibration images.

    Real data sets hold a few duplicates, so only an overlap of more than 5% is rejected.
    """
    train_indices = index_distinct_images(train_images, batch_size)
    calibration_indices = index_distinct_images(calibration_images, batch_size)
    new_indices = [index for key, index in calibration_indices.items() if key not in train_indices]
    overlap = len(calibration_indices) - len(new_indices)
    require(
        overlap <= 0.05 * len(calibration_indices),
        f"{overlap} of the {len(calibration_indices)} calibration images are also training images, "
        "which would set the threshold too low. Pass calibration_images that are not among "
        "train_images.",
    )
    return list(train_indices.values()), new_indices
