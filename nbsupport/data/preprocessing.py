"""Conversion of a decoded image to a network's 8-bit input, alike for a study and for `scan`."""

import math
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageOps

from nbsupport.data.image_io import MAX_PIXELS, DecodedImage
from nbsupport.errors import InputError, require
from nbsupport.storage import Stored

Transparency = Literal["auto", "drop", "white", "black"]
_TIMM_DEFAULT_CROP_FRACTION = 0.875
# For a sample type that the data set does not have, a file gets the lowest level that it fits.
_FALLBACK_WHITE_LEVELS = {"uint16": [65535], "int32": [255, 65535], "float32": [1, 255, 65535]}


def remove_rounding_error(maxima: Any) -> Any:
    """Round `maxima`, so that a white of 1.0000001 or 255.00002 does not exceed its level."""
    return np.round(np.asarray(maxima, np.float64), 3)


def scale_to_8_bit(values: np.ndarray, white_level: int) -> np.ndarray:
    """Map [0, `white_level`] linearly to the nearest of the uint8 levels."""
    if white_level == 255 and values.dtype == np.uint8:
        return values
    return (values.astype(np.float64) * 255 / white_level).round().astype(np.uint8)


def _add_background(image: Image.Image, alpha: Image.Image, background: str) -> Image.Image:
    return Image.composite(image, Image.new(image.mode, image.size, background), alpha)


class Preprocessing(Stored):
    """How the image files of a data set are read. Runs that saved no record used the defaults.

    `white_levels` maps a sample type deeper than 8 bits, such as "uint16", to the value of white.
    `transparency` is the background colour, or "drop" to ignore alpha, or "auto" to ignore it
    unless the image would be blank. `timm_transform` holds the keywords of timm's
    `create_transform`; without it, an image is scaled to cover the size and cropped at the centre.
    """

    white_levels: dict[str, int] | None = None
    transparency: Transparency = "drop"
    timm_transform: dict[str, Any] | None = None

    def convert_image(self, decoded: DecodedImage, shape: tuple[int, ...]) -> np.ndarray:
        """Convert `decoded` to a uint8 array of `shape`, which is (channels, height, width)."""
        channel_count, height, width = shape
        image = self._reduce_bit_depth(decoded)
        if decoded.alpha is not None and self.transparency != "drop":
            image = self._remove_transparency(image, decoded.alpha)
        image = image.convert("L" if channel_count == 1 else "RGB")
        if self.timm_transform is not None:
            import timm.data  # takes seconds, and most runs never need it

            # timm scales the shorter side before it crops, so a thin strip grows without bound.
            require(
                max(image.size) / min(image.size) * max(shape) ** 2 <= MAX_PIXELS,
                f"{decoded.path} is {image.height}×{image.width}, and would have over "
                f"{MAX_PIXELS:,} pixels when scaled.",
            )
            transform = timm.data.create_transform(
                (channel_count, height, width), normalize=False, **self.timm_transform
            )
            return transform(image).numpy()
        if self.changes_geometry(decoded, shape):
            image = ImageOps.fit(image, (width, height))
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)

    def changes_geometry(self, decoded: DecodedImage, shape: tuple[int, ...]) -> bool:
        """Test whether `convert_image` scales or crops `decoded`."""
        size = scaled_size = tuple(shape[1:])
        if self.timm_transform is not None:
            crop_fraction = self.timm_transform.get("crop_pct", _TIMM_DEFAULT_CROP_FRACTION)
            scaled_size = tuple(math.floor(length / crop_fraction) for length in size)
        return not decoded.shape[1:] == scaled_size == size

    def _reduce_bit_depth(self, decoded: DecodedImage) -> Image.Image:
        values = decoded.pixels
        if isinstance(values, Image.Image):
            return values
        known_level = (self.white_levels or {}).get(values.dtype.name)
        levels = [known_level] if known_level else _FALLBACK_WHITE_LEVELS[values.dtype.name]
        minimum, maximum = values.min(), remove_rounding_error(values.max())
        level = next((level for level in levels if 0 <= minimum <= maximum <= level), None)
        if level is None:
            raise InputError(
                f"{decoded.path} has values from {minimum:g} to {maximum:g}, outside the range "
                f"from 0 (black) to {levels[-1]} (white). Save it as an 8-bit image."
            )
        if values.ndim == 3 and level == 65535:  # as Pillow reads it for a user's training
            return Image.fromarray((values >> 8).astype(np.uint8))
        return Image.fromarray(scale_to_8_bit(values, level))

    def _remove_transparency(self, image: Image.Image, alpha: Image.Image) -> Image.Image:
        opaque = image
        if self.transparency != "auto":
            opaque = _add_background(image, alpha, self.transparency)
        if opaque.getcolors(maxcolors=1) is None:
            return opaque
        # A single colour remains, so the drawing is in the alpha channel.
        is_dark = np.asarray(opaque.convert("L"))[0, 0] < 128
        return _add_background(image, alpha, "white" if is_dark else "black")
