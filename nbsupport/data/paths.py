"""The data directory, and directory traversal."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from nbsupport.errors import InputError

# Archivers and file servers put thumbnails and file attributes in these.
_METADATA_DIRECTORIES = ("__MACOSX", "@eaDir")


def get_data_directory() -> Path:
    """Return the directory that NBSUPPORT_DATA names, or else ~/.cache/nbsupport."""
    return Path(os.environ.get("NBSUPPORT_DATA") or "~/.cache/nbsupport").expanduser()


def find_data_path(name: str, start: Path = Path(), hint: str = "") -> Path:
    """Resolve `name` relative to `start`, or else to the data directory. `hint` ends the error."""
    candidates = [start.absolute() / Path(name).expanduser(), get_data_directory() / name]
    for path in candidates:
        if path.exists():
            return path
    raise InputError(
        f"There is no data {name!r}. Put the .npz file or the image directory at {candidates[0]} "
        f"or {candidates[1]}{hint}."
    )


def is_hidden(name: str) -> bool:
    """Test for an entry that holds copies or metadata, such as Jupyter's checkpoints."""
    return name.startswith(".") or name in _METADATA_DIRECTORIES


def walk_files(
    directory: Path,
    visited: set[Path],
    on_error: Callable[[OSError], None],
    *,
    include_hidden: bool = True,
) -> Iterator[Path]:
    """Yield the regular files and the broken links under `directory`, in name order.

    `visited` holds the resolved directories to skip, and gains each one that is entered. Symbolic
    links are followed last, so that a file appears under its real name first, and never to an
    ancestor of `directory`. `on_error` receives the error of each unreadable directory.
    """
    ancestors = set(directory.resolve().parents)
    stack, links = [directory], deque[Path]()
    while stack or links:
        path = stack.pop() if stack else links.popleft()
        if not os.path.isdir(path):
            if os.path.isfile(path) or not os.path.exists(path):
                yield path
            continue
        resolved = path.resolve()
        if resolved in visited or resolved in ancestors:
            continue
        visited.add(resolved)
        try:
            entries = sorted(os.scandir(path), key=lambda entry: entry.name)
        except OSError as error:
            on_error(error)
            continue
        entries = [entry for entry in entries if include_hidden or not is_hidden(entry.name)]
        links.extend(path / entry.name for entry in entries if entry.is_symlink())
        entries = [entry for entry in entries if not entry.is_symlink()]
        stack.extend(path / entry.name for entry in reversed(entries) if entry.is_dir())
        yield from (path / entry.name for entry in entries if entry.is_file())
