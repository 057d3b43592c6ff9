"""The feature spaces and surrogates that cannot take large images or many classes."""

import math

from nbsupport.surrogates.features import MAX_PIXEL_VALUES
from nbsupport.surrogates.svm import MAX_CLASSES


def find_surrogate_limits(image_shape: tuple[int, ...], class_count: int) -> dict[str, str]:
    """Return the reason for each feature space or surrogate that this data rules out."""
    value_count, reasons = math.prod(image_shape), dict[str, str]()
    if value_count > MAX_PIXEL_VALUES:
        excess = f"an image has {value_count:,} values, and the limit is {MAX_PIXEL_VALUES:,}"
        reasons |= dict.fromkeys(("raw", "hog"), f"it has too many features; {excess}")
    if class_count > MAX_CLASSES:
        excess = f"there are {class_count:,} classes, and the limit is {MAX_CLASSES}"
        reasons["svm"] = f"it fits a classifier for every pair of classes; {excess}"
        reasons |= dict.fromkeys(("raw", "hog"), f"it cannot separate so many classes; {excess}")
    if min(image_shape[1:]) < 4:
        reasons["hog"] = "its cells are 4 pixels wide, and the images are narrower"
    return reasons
