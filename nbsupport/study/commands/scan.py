"""The `scan` command: a run's network and one of its detectors, applied to image files."""

import csv
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import torch

from nbsupport.data.classes import format_names
from nbsupport.data.image_io import NotAnImageError, decode_image
from nbsupport.data.paths import walk_files
from nbsupport.detectors.loading import load_detector
from nbsupport.detectors.saved import SavedDetector
from nbsupport.errors import InputError, get_choice, require
from nbsupport.progress import show_progress
from nbsupport.storage import load_record
from nbsupport.study.output import saved
from nbsupport.study.output.tables import escape_cell

COLUMNS = [
    "file",
    "predicted",
    "p_value",
    "flagged",
    "class",
    "reason",
    "resized",
    "certified_radius",
]


class ScannedImage(NamedTuple):
    path: Path
    pixels: np.ndarray  # uint8, (C, H, W)
    is_resized: bool


@dataclass
class ScanCounts:
    """File counts by outcome. `on_error` receives each read error as it occurs."""

    on_error: Callable[[Exception], None]
    image_count: int = 0
    error_count: int = 0
    repeated_count: int = 0
    resampled_count: int = 0  # images that were resized although they had the network's size
    non_image_paths: list[str] = field(default_factory=list)

    def add_error(self, error: Exception) -> None:
        self.error_count += 1
        self.on_error(error)

    def format_summary(self) -> str:
        summary = f"Checked {self.image_count:,} images; {self.error_count:,} could not be read."
        if self.non_image_paths:
            summary += (
                f" Skipped {len(self.non_image_paths):,} files that are not images: "
                f"{format_names(self.non_image_paths, max_count=3)}."
            )
        if self.repeated_count:
            summary += f" Skipped {self.repeated_count:,} further paths to the same files."
        if self.resampled_count:
            summary += (
                f" {self.resampled_count:,} images already had the network's size, and timm's "
                "transform still scaled and cropped them. For saved adversarial examples, pass "
                "--preprocessed."
            )
        return summary


def _find_files(paths: Sequence[Path], counts: ScanCounts) -> Iterator[Path]:
    """Yield each file at or under `paths` once, however many arguments or links lead to it."""
    visited_directories, visited_files = set[Path](), set[str]()
    for path in paths:
        files = walk_files(path, visited_directories, counts.add_error) if path.is_dir() else [path]
        for file in files:
            real_path = os.path.realpath(file)
            if real_path in visited_files:
                counts.repeated_count += 1
            else:
                visited_files.add(real_path)
                yield file


class Scanner:
    """Reads image files as the run in `run_directory` read its data, and scores them.

    With `is_preprocessed`, an image that has the network's size skips timm's transform. Without
    `certify`, every certified radius is 0, which is always true and costs nothing.
    """

    def __init__(
        self,
        run_directory: Path,
        detector_name: str = "fused",
        is_preprocessed: bool = False,
        certify: bool = True,
    ) -> None:
        self.is_preprocessed, self._certify = is_preprocessed, certify
        saved.read_run_settings(run_directory)
        files = {path.stem: path for path in sorted(run_directory.glob("detectors/*.safetensors"))}
        require(files, f"{run_directory} has no saved detector yet. Run its notebook 09 first.")
        detector_path = get_choice(files, detector_name, "saved detector in this run named")
        model, surrogate = saved.load_model(run_directory), None
        if load_record(SavedDetector, detector_path, "saved detector").scorer.second_model:
            surrogate = saved.load_surrogate(run_directory)
        self.detector = load_detector(detector_path, model, surrogate=surrogate)
        saved_model = saved.read_saved_model(run_directory)
        self.class_names, self.preprocessing = saved_model.class_names, saved_model.preprocessing

    def _read_image(self, path: Path, counts: ScanCounts) -> ScannedImage:
        decoded, shape = decode_image(path), self.detector.network.shape
        preprocessing, has_network_size = self.preprocessing, decoded.shape[1:] == shape[1:]
        if self.is_preprocessed and has_network_size:
            preprocessing = replace(preprocessing, timm_transform=None)
        pixels = preprocessing.convert_image(decoded, shape)
        is_resized = preprocessing.changes_geometry(decoded, shape)
        counts.resampled_count += is_resized and has_network_size
        return ScannedImage(path, pixels, is_resized)

    def _read_images(self, paths: Sequence[Path], counts: ScanCounts) -> Iterator[ScannedImage]:
        named_paths = set(paths)
        for path in _find_files(paths, counts):
            try:
                yield self._read_image(path, counts)
            except InputError as error:
                # A file that an argument names must be an image; one in a directory need not be.
                if isinstance(error, NotAnImageError) and path not in named_paths:
                    counts.non_image_paths.append(str(path))
                else:
                    counts.add_error(error)

    def _compute_rows(self, batch: Sequence[ScannedImage]) -> Iterator[list[str]]:
        """Compute the cells of COLUMNS for each image of `batch`."""
        images = torch.from_numpy(np.stack([image.pixels for image in batch]))
        verdicts = self.detector.verdicts(images)
        predicted = verdicts["predicted"].tolist()
        # A certificate is about the network's input, so it says nothing of a file of another size.
        is_certifiable = ~(verdicts["flagged"] | [image.is_resized for image in batch])
        radii = np.zeros(len(batch))
        if self._certify and is_certifiable.any():
            radii[is_certifiable] = self.detector.certify_radius(images[is_certifiable])
        for index, image in enumerate(batch):
            reason = verdicts["reason"][index]
            yield [
                escape_cell(str(image.path), "./"),  # stays a usable path
                str(predicted[index]),
                f"{verdicts['p_value'][index]:.6g}",
                str(verdicts["flagged"][index]),
                escape_cell(self.class_names[predicted[index]]),
                reason and escape_cell(reason),
                str(image.is_resized),
                f"{radii[index]:.17g}",  # unrounded, so that it compares equal to k / 255
            ]

    def write_csv(
        self, paths: Sequence[Path], output: TextIO, on_error: Callable[[Exception], None]
    ) -> ScanCounts:
        """Stream a row for each image at or under `paths` to `output`, batch by batch."""
        writer = csv.writer(output, lineterminator="\n")
        quoting_writer = csv.writer(output, lineterminator="\n", quoting=csv.QUOTE_ALL)
        writer.writerow(COLUMNS)
        counts = ScanCounts(on_error)
        images = iter(show_progress(self._read_images(paths, counts), "Images"))
        while batch := list(islice(images, 4 * self.detector.network.batch_size)):
            for row in self._compute_rows(batch):
                # Some spreadsheets split at these, and would find a formula inside a name.
                has_separator = any(";" in cell or "\t" in cell for cell in row)
                (quoting_writer if has_separator else writer).writerow(row)
            output.flush()
            counts.image_count += len(batch)
        return counts
