"""Hashes of code: a module, everything that it imports, and the libraries underneath."""

import ast
import importlib
import os
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from pathlib import Path

from nbsupport.storage import compute_hash

# The libraries whose arithmetic or decoding can change a result.
LIBRARIES = (
    "torch",
    "torchvision",
    "timm",
    "numpy",
    "scipy",
    "pandas",
    "scikit-learn",
    "pillow",
    "adversarial-robustness-toolbox",
)


@dataclass(frozen=True)
class SourceFile:
    path: Path
    contents: bytes

    @property
    def is_unchanged(self) -> bool:
        return self.path.is_file() and self.path.read_bytes() == self.contents


@dataclass
class UserCode:
    """The source files that a user's module reaches, and the other packages that it imports."""

    files: dict[str, SourceFile] = field(default_factory=dict)  # by module name
    packages: set[str] = field(default_factory=set)


def _read_package(name: str, directory: Path) -> dict[str, SourceFile]:
    """Read every importable Python file under `directory`, by module name."""
    files = {}
    for parent, subdirectories, file_names in os.walk(directory):
        subdirectories[:] = filter(str.isidentifier, subdirectories)  # not Jupyter's checkpoints
        for path in (Path(parent, item) for item in file_names if item.endswith(".py")):
            if path.stem.isidentifier() and path.is_file():
                parts = path.relative_to(directory).with_suffix("").parts
                module_name = ".".join((name, *parts)).removesuffix(".__init__")
                files[module_name] = SourceFile(path, path.read_bytes())
    return files


# Read on import, since a later edit does not change the code that this process runs.
_PACKAGE_FILES = _read_package("nbsupport", Path(__file__).parents[1])


@cache
def _list_imports(module_name: str, source: SourceFile) -> set[str]:
    """Return the absolute name of everything that a module may import, its parent included."""
    parent = module_name.rpartition(".")[0]
    package = module_name if source.path.stem == "__init__" else parent
    names, pending = {parent}, list[ast.AST]()
    with suppress(SyntaxError, ValueError):  # such a file fails on import, if it is ever imported
        pending.append(ast.parse(source.contents, source.path))
    while pending:
        match node := pending.pop():
            case ast.If(test=ast.Name(id="TYPE_CHECKING"), orelse=executed_nodes):
                pending += executed_nodes
                continue
            case ast.Import(names=aliases):
                names.update(alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                with suppress(ImportError):  # a relative import outside a package
                    base = resolve_name("." * level + (module or ""), package)
                    names.update([base, *(f"{base}.{alias.name}" for alias in aliases)])
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__")
                | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                names.add(name)
        pending += ast.iter_child_nodes(node)
    return names - {""}


def hash_files(files: dict[str, SourceFile]) -> str:
    """Hash source files by module name and contents, wherever they are stored."""
    return compute_hash({name: files[name].contents.hex() for name in sorted(files)})


@cache
def get_library_versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in LIBRARIES}


@cache
def hash_package(module_name: str | None = None) -> str:
    """Hash a module of this package with the modules that it imports, or else all of them."""
    visited = set(_PACKAGE_FILES) if module_name is None else set()
    pending = [module_name] if module_name else []
    while pending:
        name = pending.pop()
        if name in _PACKAGE_FILES and name not in visited:
            visited.add(name)
            pending += _list_imports(name, _PACKAGE_FILES[name])
    files = {name: _PACKAGE_FILES[name] for name in visited}
    return compute_hash(hash_files(files), get_library_versions())


def _find_spec(top_level_name: str, search_path: Sequence[str]) -> ModuleSpec | None:
    """Find a module as a fresh import would, whatever `sys.modules` holds under its name."""
    specs = (
        finder.find_spec(top_level_name, search_path if finder is PathFinder else None)
        for finder in sys.meta_path
    )
    return next(filter(None, specs), None)


def _is_installed(location: Path) -> bool:
    in_site_packages = not {"site-packages", "dist-packages"}.isdisjoint(location.parts)
    return in_site_packages or location.is_relative_to(sysconfig.get_path("stdlib"))


def read_user_code(module_name: str, search_path: Sequence[str]) -> UserCode:
    """Collect the code that `module_name` reaches through its imports, without running any.

    A package counts whole, since packages often import their own modules by computed names.
    """
    importlib.invalidate_caches()
    code, pending, visited = UserCode(), [module_name], {"__main__", ""}
    while pending:
        name = pending.pop().partition(".")[0]
        if name in visited:
            continue
        visited.add(name)
        if (spec := _find_spec(name, search_path)) is None:
            continue
        own_file = [str(spec.origin)] if spec.has_location else []
        for location in map(Path, spec.submodule_search_locations or own_file):
            if name == "nbsupport" or _is_installed(location):
                code.packages.add(name)
            elif location.is_file():
                code.files[name] = SourceFile(location, location.read_bytes())
            else:
                code.files |= _read_package(name, location)
        pending += {item for entry in code.files.items() for item in _list_imports(*entry)}
    return code


_map_packages_to_distributions = cache(metadata.packages_distributions)


@cache  # a reinstall does not change the code that this process has imported
def _hash_installed_package(name: str) -> str:
    if name == "nbsupport":
        return hash_package()
    builds = map(metadata.distribution, _map_packages_to_distributions().get(name, []))
    # RECORD holds the files' checksums, so it shows a reinstall under the same version.
    return compute_hash([(build.version, build.read_text("RECORD")) for build in builds])


def hash_user_code(code: UserCode) -> str:
    """Hash the source files, and the builds of the packages that they import."""
    package_names = sorted(code.packages - sys.stdlib_module_names - set(LIBRARIES))
    builds = list(map(_hash_installed_package, package_names))
    return compute_hash(hash_files(code.files), builds, get_library_versions())


@cache
def hash_module(module_name: str) -> str:
    """Hash the code behind the functions of an imported module, in this package or outside it."""
    if module_name in _PACKAGE_FILES:
        return hash_package(module_name)
    return hash_user_code(read_user_code(module_name, sys.path))
