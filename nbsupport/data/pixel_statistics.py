"""Bit depth and background of a data set, inferred from all of its images together."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from PIL import Image

from nbsupport.data.image_io import DecodedImage
from nbsupport.data.preprocessing import Preprocessing, Transparency, remove_rounding_error
from nbsupport.errors import require

_WHITE_LEVELS = [2**bit_depth - 1 for bit_depth in (1, 8, 10, 12, 14, 16)]
_MAX_DARK_FRACTION = 0.95
_MAX_LOST_FRACTION = 0.25
_COLOUR_TOLERANCE = 8


def check_fractional_maximum(maximum: float, source: object) -> None:
    """Reject non-integer values that end a little over 1, as after a normalisation."""
    require(
        not 1 < maximum < 64,
        f"{source} has fractional values up to {maximum:g}, but must be 0 to 255 or floats from 0 "
        "to 1, with no normalisation.",
    )


def infer_white_level(maxima: np.ndarray, bit_depth: int | None, source: object) -> int:
    """Infer the value of white from the maximum of each image, unless `bit_depth` gives it.

    It is the lowest usual level that holds all images. `source` names the brightest one.
    """
    maximum = maxima.max()
    levels = [2**bit_depth - 1] if bit_depth else _WHITE_LEVELS
    require(
        maximum <= levels[-1],
        f"{source} has values up to {maximum:g}, but white is at most {levels[-1]} with "
        f"model.bit_depth = {bit_depth}. Set model.bit_depth, or convert the images to 8 bits.",
    )
    level = next(level for level in levels if maximum <= level)
    dark_fraction = (maxima <= level / 16).mean()
    require(
        bit_depth or level <= 255 or dark_fraction <= _MAX_DARK_FRACTION,
        f"{source} has values up to {maximum:g}, but {dark_fraction:.0%} of the images stay under "
        f"{(level + 1) // 16}, so the bit depth is ambiguous. Correct the outliers, or set "
        f"model.bit_depth = {level.bit_length()}.",
    )
    return level


def describe_white_levels(white_levels: Mapping[str, int]) -> list[str]:
    """Return one sentence for each sample type in `white_levels`."""
    return [
        f"In {sample_type} images, {level} is white (model.bit_depth sets another level)."
        for sample_type, level in white_levels.items()
    ]


def _measure_lost_content(image: Image.Image, alpha: Image.Image) -> tuple[Transparency, float]:
    """Measure the fraction of the visible content that has the transparent pixels' colour.

    Dropping `alpha` would lose it. Also returns the background on which it shows.
    """
    stride = math.ceil(max(image.size) / 512)
    colours = np.atleast_3d(np.asarray(image))[::stride, ::stride].astype(np.float32)
    opacity = np.asarray(alpha)[::stride, ::stride] / 255
    is_transparent = opacity < 0.5
    if not is_transparent.any() or not opacity.any():
        return "white", 0.0
    hidden_colour = colours[is_transparent].mean(0)
    is_lost = np.abs(colours - hidden_colour).max(2) <= _COLOUR_TOLERANCE
    lost_fraction = opacity[is_lost].sum() / opacity.sum()
    return "white" if hidden_colour.mean() < 128 else "black", lost_fraction


class PixelStatistics:
    """Accumulates what decides the `Preprocessing` of deep and of transparent image files."""

    def __init__(self) -> None:
        self.maxima = defaultdict[str, dict[str, float]](dict)  # by sample type, then by path
        self.lost_fractions = defaultdict[Transparency, float](float)  # summed, by background
        self.transparent_count = 0
        self.has_fractions = False

    def add_image(self, decoded: DecodedImage) -> bool:
        """Record `decoded`, and return whether its conversion depends on the other images."""
        pixels = decoded.pixels
        if isinstance(pixels, np.ndarray):
            require(np.isfinite(pixels).all(), f"{decoded.path} has NaN or infinite values.")
            self.maxima[pixels.dtype.name][str(decoded.path)] = remove_rounding_error(pixels.max())
            self.has_fractions |= pixels.dtype.kind == "f" and bool((pixels % 1).any())
        elif decoded.alpha is not None:
            background, lost_fraction = _measure_lost_content(pixels, decoded.alpha)
            self.lost_fractions[background] += lost_fraction
            self.transparent_count += 1
        return isinstance(pixels, np.ndarray) or decoded.alpha is not None

    def complete_preprocessing(
        self, preprocessing: Preprocessing, bit_depth: int | None
    ) -> tuple[Preprocessing, list[str]]:
        """Fill in the white levels and an "auto" background, and describe them in sentences."""
        white_levels = {}
        for sample_type, maxima in self.maxima.items():
            brightest_path = max(maxima, key=maxima.__getitem__)
            if sample_type == "float32" and self.has_fractions:
                check_fractional_maximum(maxima[brightest_path], brightest_path)
            values = np.array(list(maxima.values()))
            white_levels[sample_type] = infer_white_level(values, bit_depth, brightest_path)
        notes, transparency = describe_white_levels(white_levels), preprocessing.transparency
        if self.transparent_count:
            mean_lost_fraction = sum(self.lost_fractions.values()) / self.transparent_count
            if transparency == "auto" and mean_lost_fraction > _MAX_LOST_FRACTION:
                transparency = max(self.lost_fractions, key=self.lost_fractions.__getitem__)
            is_ignored = transparency in ("auto", "drop")
            treatment = "without their alpha" if is_ignored else f"on a {transparency} background"
            notes.append(
                f"{self.transparent_count:,} transparent images are read {treatment} "
                "(model.transparency sets another treatment)."
            )
        return replace(preprocessing, white_levels=white_levels, transparency=transparency), notes
