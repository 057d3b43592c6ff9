"""Listing of a data set's directories and image files, with the reason for each exclusion."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from nbsupport.data.classes import format_names
from nbsupport.data.image_io import is_image_file
from nbsupport.data.paths import is_hidden, walk_files
from nbsupport.errors import InputError

MAX_FILE_COUNT = 1_000_000
IMAGE_DIRECTORY_NAMES = {"images", "image", "imgs", "img", "jpegimages"}
_ANNOTATION_PREFIXES = (
    "annotation",
    "ground_truth",
    "groundtruth",
    "label",
    "mask",
    "segmentation",
)


def _raise_input_error(error: OSError) -> NoReturn:
    raise InputError(f"Cannot list a directory of the data: {error}") from error


def _list_entries(directory: Path) -> list[os.DirEntry[str]]:
    try:
        entries = [entry for entry in os.scandir(directory) if not is_hidden(entry.name)]
    except OSError as error:
        _raise_input_error(error)
    return sorted(entries, key=lambda entry: entry.name)


def _walk_visible_files(directory: Path, excluded: set[Path]) -> Iterator[Path]:
    return walk_files(directory, excluded, _raise_input_error, include_hidden=False)


class DirectoryTree:
    """A cached view of a directory tree without its hidden entries and its annotations."""

    def __init__(self) -> None:
        self.exclusion_reasons: dict[Path, str] = {}
        self._children: dict[Path, list[Path]] = {}
        self._skipped_suffixes = Counter[str]()

    def list_children(self, directory: Path) -> list[Path]:
        """List the subdirectories that hold images at any depth, sorted by name."""
        if directory not in self._children:
            resolved = directory.resolve()
            paths = [Path(entry) for entry in _list_entries(directory) if entry.is_dir()]
            paths = [path for path in paths if not resolved.is_relative_to(path.resolve())]
            has_image_directory = any(path.name.lower() in IMAGE_DIRECTORY_NAMES for path in paths)
            for path in paths:
                if has_image_directory and path.name.lower().startswith(_ANNOTATION_PREFIXES):
                    self.exclusion_reasons[path] = "annotations"
                elif not any(map(is_image_file, _walk_visible_files(path, set()))):
                    self.exclusion_reasons[path] = "no image files"
            self._children[directory] = [
                path for path in paths if path not in self.exclusion_reasons
            ]
        return self._children[directory]

    def list_images(self, directory: Path) -> list[Path]:
        """List the image files directly in `directory`."""
        files = (Path(entry) for entry in _list_entries(directory) if entry.is_file())
        return list(filter(is_image_file, files))

    def collect_images(self, directories: Sequence[Path]) -> list[list[Path]]:
        """List the image files under each of `directories`, sorted by path.

        A symbolic link from one of them to another is not followed.
        """
        resolved_directories = {directory.resolve() for directory in directories}
        file_lists, file_count = list[list[Path]](), 0
        for directory in directories:
            children = self.list_children(directory)
            excluded = resolved_directories - {directory.resolve()}
            if children:
                excluded |= {
                    path.resolve() for path in self.exclusion_reasons if path.parent == directory
                }
            file_lists.append([])
            for path in _walk_visible_files(directory, excluded):
                file_lists[-1].append(path)
                if (file_count := file_count + 1) > MAX_FILE_COUNT:
                    raise InputError(
                        f"The data has over {MAX_FILE_COUNT:,} files, counted up to {directory}. "
                        "Use a sample of it."
                    )
        return [self._select_images(paths) for paths in file_lists]

    def _select_images(self, paths: Sequence[Path]) -> list[Path]:
        images = []
        for path in paths:
            if is_image_file(path):
                images.append(path)
            else:
                self._skipped_suffixes[path.suffix or path.name] += 1
        return sorted(images, key=lambda path: (path.parts[:-1], path.name))

    def describe_exclusions(self, root: Path, used_directories: Sequence[Path]) -> list[str]:
        """Describe in sentences all that is under `root` but not read from `used_directories`."""
        parents = {parent for path in used_directories for parent in path.parents}
        reasons, used = dict(self.exclusion_reasons), parents.union(used_directories)
        for parent in sorted(path for path in parents if path.is_relative_to(root)):
            for path in self.list_children(parent) + self.list_images(parent):
                if path not in used:
                    reasons.setdefault(path, "outside the training set and the test set")
        paths_by_reason = defaultdict(list)
        for path, reason in reasons.items():
            if path.parent in used:
                paths_by_reason[reason].append(path.relative_to(root))
        notes = [
            f"Left out ({reason}): {format_names(paths)}."
            for reason, paths in paths_by_reason.items()
        ]
        if self._skipped_suffixes:
            notes.append(
                f"Left out (not images): {self._skipped_suffixes.total():,} files, of the types "
                f"{format_names(self._skipped_suffixes)}."
            )
        return notes
