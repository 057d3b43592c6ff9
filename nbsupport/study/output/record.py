"""The contents of run.json: what a run was, and the hash that identifies its configuration."""

import json
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from nbsupport.errors import InputError, require
from nbsupport.storage import write_atomically
from nbsupport.study.config.settings import Settings
from nbsupport.study.keys import compute_key
from nbsupport.study.sources import get_library_versions, hash_package

RECORD_FILE = "run.json"
Record = dict[str, Any]
_KEY_TYPES = {"settings": dict, "hash": str, "hashes": dict, "cache": str, "files": list}


def build_record(
    settings: Settings, device: torch.device, cache_directory: Path, input_hashes: dict[str, str]
) -> Record:
    """Describe a run. `input_hashes` identify what the settings only name, such as weights."""
    # The device in use counts, so that `auto` and `cpu` are one configuration without a GPU.
    result_settings = settings.dump_result_settings() | {"device": device.type}
    hashes = input_hashes | {"settings": compute_key(result_settings), "package": hash_package()}
    versions = {"python": platform.python_version(), "nbsupport": version("nbsupport")}
    return {
        "settings": settings.model_dump(mode="json"),
        "seed": settings.seed,
        "hash": compute_key(hashes),
        "hashes": hashes,
        "cache": str(cache_directory),
        "versions": versions | get_library_versions(),
        "machine": {
            "platform": platform.machine(),
            "device": device.type,
            "threads": torch.get_num_threads(),
        },
    }


def read_record(directory: Path) -> Record | None:
    """Return the contents of the directory's run.json, or None if it has none."""
    path = directory / RECORD_FILE
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is corrupt: {error}") from error
    require(isinstance(record, dict) and "settings" in record, f"{path} has no key `settings`.")
    for key in _KEY_TYPES.keys() & record.keys():
        require(
            isinstance(record[key], _KEY_TYPES[key]),
            f"{path} is corrupt: `{key}` must be a {_KEY_TYPES[key].__name__}.",
        )
    require(
        all(isinstance(name, str) for name in record.get("files", [])),
        f"{path} is corrupt: `files` must list file names.",
    )
    return record


def write_record(directory: Path, record: Record) -> None:
    write_atomically(directory / RECORD_FILE, json.dumps(record, indent=2) + "\n")
