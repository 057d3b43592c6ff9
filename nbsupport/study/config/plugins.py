"""Users' own models, detectors and attacks, which a profile names by import path."""

import pkgutil
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any

from nbsupport.errors import InputError, require
from nbsupport.study.config.paths import get_working_directory
from nbsupport.study.keys import Lazy, compute_key
from nbsupport.study.sources import UserCode, hash_files, hash_user_code, read_user_code

_imported_code: dict[str, UserCode] = {}  # by module: the code that it was imported with
_search_paths: dict[str, list[str]] = {}  # by plugin module: `sys.path` as its import left it
_added_paths: list[str] = []


@dataclass(frozen=True)
class Plugin(Lazy[Callable[..., Any]]):
    """A user's function. `source_hash` covers the user's files, and `key` the libraries too."""

    source_hash: str


def _add_working_directory() -> None:
    """Put the working directory last in `sys.path`, in place of any earlier one."""
    sys.path[:] = [path for path in sys.path if path not in _added_paths]
    _added_paths[:] = {str(get_working_directory())} - set(sys.path)
    sys.path += _added_paths


def _is_unchanged(code: UserCode) -> bool:
    return all(source.is_unchanged for source in code.files.values())


def _unload_stale_modules(code: UserCode) -> None:
    """Make the next import run `code`, not what a live kernel imported before an edit."""
    for name, source in code.files.items():
        imported = _imported_code.get(name, UserCode())
        if imported.files.get(name) != source or not _is_unchanged(imported):
            sys.modules.pop(name, None)
            _imported_code.pop(name, None)
            # Python trusts bytecode by size and whole seconds, which a quick edit leaves equal.
            with suppress(OSError):
                Path(cache_from_source(str(source.path))).unlink()


def _import_function(import_path: str) -> Callable[..., Any]:
    try:
        function = pkgutil.resolve_name(import_path)
    except Exception as error:  # importing runs the user's code
        *_, frame = traceback.extract_tb(error.__traceback__)
        hint = f"Its module must be installed, or in {get_working_directory()}."
        if frame.name == "<module>":
            hint = f"See {frame.filename}, line {frame.lineno}."
        raise InputError(
            f"Could not import {import_path}. {type(error).__name__}: {error}. {hint}"
        ) from error
    require(callable(function), f"{import_path} is {type(function).__name__}, not callable.")
    return function


def _get_function(import_path: str, function: Callable[..., Any], code: UserCode) -> Any:
    """Return `function` unless `code` was edited, since a call could import the edited file."""
    require(
        _is_unchanged(code),
        f"The code of {import_path} has changed since this Study was created. Create the Study "
        "again; in a notebook, run the cells from the first.",
    )
    return function


def defer_plugin(import_path: str) -> Plugin:
    """Import `module:name` as it is on disk now, and identify it by the code that it reaches."""
    module_name = import_path.partition(":")[0]
    require(
        module_name != "__main__",
        f"The plugin {import_path} has no source file to identify its results by. Save it in a "
        "module, and name that, as in my_module:my_function.",
    )
    _add_working_directory()
    _unload_stale_modules(read_user_code(module_name, sys.path))
    if module_name not in sys.modules:
        _search_paths.pop(module_name, None)
    function = _import_function(import_path)
    # Read after the import, which may have added the directory of a helper module to `sys.path`.
    code = read_user_code(module_name, _search_paths.setdefault(module_name, list(sys.path)))
    _imported_code.update({name: code for name in code.files if name not in _imported_code})
    key = compute_key(import_path, hash_user_code(code))
    return Plugin(key, partial(_get_function, import_path, function, code), hash_files(code.files))
