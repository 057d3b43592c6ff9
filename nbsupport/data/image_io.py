"""Decoding of image files, with their full bit depth and their transparency."""

import re
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from nbsupport.errors import InputError, require

MAX_PIXELS = 150_000_000
# Data sets come with as many of these as images, and probing each would take minutes.
_ANNOTATION_SUFFIXES = (".csv", ".json", ".mat", ".npy", ".txt", ".xml")


class NotAnImageError(InputError):
    """Neither the contents nor the suffix of a file are those of an image."""


@dataclass(frozen=True)
class DecodedImage:
    """The first frame of a file, upright."""

    path: Path
    # An 8-bit L or RGB image, or an (H, W) or (H, W, 3) array of uint16, int32 or float32.
    pixels: Image.Image | np.ndarray
    alpha: Image.Image | None  # None unless the opacity varies

    @property
    def shape(self) -> tuple[int, int, int]:
        """(channels, height, width)."""
        if isinstance(self.pixels, Image.Image):
            return len(self.pixels.getbands()), self.pixels.height, self.pixels.width
        height, width, channel_count = np.atleast_3d(self.pixels).shape
        return channel_count, height, width


@cache
def _get_formats() -> dict[str, str]:
    """Map suffixes to Pillow's formats, except EPS, which runs Ghostscript, and non-images."""
    suffixes = Image.registered_extensions()
    readable = set(Image.OPEN) - {"EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF", "IPTC"}
    return {suffix: name for suffix, name in suffixes.items() if name in readable}


def _has_image_suffix(path: Path) -> bool:
    # On other file systems, macOS stores the attributes of a.png in ._a.png.
    suffix = path.suffix.lower()
    return (suffix in _get_formats() or suffix == ".heic") and not path.name.startswith("._")


def _open_image(file: BinaryIO) -> ImageFile.ImageFile:
    # Given a path, Pillow maps a raw TIFF into memory, and scrambles a rotated one.
    return Image.open(file, formats=list(dict.fromkeys(_get_formats().values())))


def is_image_file(path: Path) -> bool:
    """Test whether `path` is an image by its suffix or its header. It may still be corrupt."""
    if _has_image_suffix(path):
        return True
    if path.suffix.lower() in _ANNOTATION_SUFFIXES:
        return False
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            _open_image(file)
    except Exception as error:  # Pillow's decoders share no base class
        return not isinstance(error, UnidentifiedImageError)
    return True


def _get_raw_mode(image: ImageFile.ImageFile) -> str:
    """Return the sample layout in the file, such as "RGB;16B". Loading `image` discards it."""
    arguments = image.tile[0].args if image.tile else None
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _read_low_bytes(file: BinaryIO, raw_mode: str) -> np.ndarray:
    """Decode 16-bit colour in the opposite byte order, since Pillow keeps only the high bytes."""
    image = _open_image(file)
    swapped = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")
    image.tile = [
        tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
        for tile in image.tile
    ]
    return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))


def _decode_file(file: BinaryIO) -> tuple[Image.Image | np.ndarray, Image.Image | None]:
    image = _open_image(file)
    require(image.width * image.height <= MAX_PIXELS, f"it has over {MAX_PIXELS:,} pixels")
    raw_mode = _get_raw_mode(image)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I"):
        return np.asarray(image).astype(np.uint16), None
    if image.mode in ("I", "F"):
        return np.asarray(image), None

    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if alpha is not None and len(set(alpha.getextrema())) == 1:
        alpha = None
    pixels = image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")
    if not re.fullmatch(r"(RGB[AX]?|LA);16[BLN]", raw_mode):
        return pixels, alpha
    # Pillow has only one byte order for grey with alpha.
    low_bytes = 0 if raw_mode.startswith("LA") else _read_low_bytes(file, raw_mode)
    return np.asarray(pixels).astype(np.uint16) << 8 | low_bytes, alpha


def decode_image(path: Path) -> DecodedImage:
    """Decode the file `path`. Raises `NotAnImageError`, or `InputError` for a corrupt image."""
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            return DecodedImage(path, *_decode_file(file))
    except Exception as error:  # Pillow's decoders share no base class
        is_unidentified = isinstance(error, UnidentifiedImageError)
        if is_unidentified and not _has_image_suffix(path):
            raise NotAnImageError(f"{path} is not an image.") from error
        cause = "its format is unknown" if is_unidentified else error
        raise InputError(f"{path} cannot be read as an image: {cause}") from error
