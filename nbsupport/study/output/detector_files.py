"""A run's saved detectors. A file is written only if it would change, and never over a user's."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from nbsupport.detectors.detector import Detector
from nbsupport.errors import InputError
from nbsupport.storage import load_file, write_atomically
from nbsupport.study.keys import Lazy
from nbsupport.study.output.directory import RunDirectory

_HASHES_FILE = "detector_hashes.json"  # by name: the detector's key, and the hash of its file


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _move_aside(path: Path, file_hash: str) -> None:
    """Rename a detector that a user saved to `path`, such as a recalibrated one, unless corrupt."""
    with suppress(InputError):
        load_file(path)
        new_path = path.replace(path.with_stem(f"{path.stem}-{file_hash[:8]}"))
        print(f"{path} was not written by this run, and is now {new_path.name}.")


def save_detector(output: RunDirectory, name: str, detector: Lazy[Detector]) -> None:
    """Make detectors/`name`.safetensors hold `detector`."""
    with output.open_file("detectors") as directory, output.open_file(_HASHES_FILE) as hashes_path:
        path, hashes = directory / f"{name}.safetensors", dict[str, list[str]]()
        with suppress(FileNotFoundError, ValueError):
            hashes = TypeAdapter(dict[str, list[str]]).validate_json(hashes_path.read_bytes())
        if path.exists():
            entry, file_hash = hashes.get(name, []), _hash_file(path)
            if entry == [detector.key, file_hash]:
                return
            if file_hash not in entry:
                _move_aside(path, file_hash)
        detector.load().save(path)
        hashes[name] = [detector.key, _hash_file(path)]
        write_atomically(hashes_path, json.dumps(hashes, indent=2, sort_keys=True) + "\n")
