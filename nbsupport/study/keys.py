"""Keys that identify a result by the function that computes it and by all of its arguments."""

import inspect
import marshal
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from pydantic import BaseModel

from nbsupport.storage import compute_hash
from nbsupport.study.sources import hash_module

T = TypeVar("T", covariant=True)


@dataclass(frozen=True)
class Lazy(Generic[T]):
    """A value that is identified by `key`, and that `load` reads or computes only when needed.

    `paths` are the cache files that `load` reads, or else has to compute.
    """

    key: str
    load: Callable[[], T]
    paths: tuple[Path, ...] = field(default=(), kw_only=True)


def _describe_function(function: FunctionType) -> list[Any]:
    """Identify `function` by its name, the code behind it, and the variables that it captures."""
    module_name, code = function.__module__, function.__code__
    name = f"{module_name}.{function.__qualname__}:{code.co_firstlineno}"
    # A notebook's cell has no source file to hash.
    code_hash = marshal.dumps(code).hex() if module_name == "__main__" else hash_module(module_name)
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    return [name, code_hash, _describe_value(captured)]


def _describe_value(value: Any) -> Any:
    """Convert `value` to the containers, tensors and scalars that `compute_hash` takes.

    Any other object, such as a bound method, could hide an input, and makes `compute_hash` raise.
    """
    match value:
        case Lazy():
            return value.key
        case partial():
            return _describe_value([value.func, value.args, value.keywords])
        case FunctionType() if hasattr(value, "__wrapped__"):  # such as under torch.no_grad
            return _describe_value(value.__wrapped__)
        case FunctionType():
            return _describe_function(inspect.unwrap(value))
        case BaseModel():
            return value.model_dump(mode="json")
        case np.ndarray():
            return torch.tensor(value)
        case Mapping():
            return {key: _describe_value(item) for key, item in value.items()}
        case list() | tuple():
            return [_describe_value(item) for item in value]
        case _ if is_dataclass(value):
            items = [getattr(value, item.name) for item in fields(value)]
            return [type(value).__qualname__, _describe_value(items)]
    return value


def compute_key(*values: Any) -> str:
    """Hash `values` by their contents, a function by its code, and a `Lazy` by its key."""
    return compute_hash(_describe_value(values))


def defer(function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Lazy[T]:
    """Return the result of a call as a `Lazy`, whose key is derived from that call.

    A `Lazy` argument is loaded before the call. One inside a container is passed as it is.
    """

    def load_argument(value: Any) -> Any:
        return value.load() if isinstance(value, Lazy) else value

    def call_function() -> T:
        loaded_keywords = {name: load_argument(value) for name, value in keywords.items()}
        return function(*map(load_argument, arguments), **loaded_keywords)

    inputs = [value for value in (*arguments, *keywords.values()) if isinstance(value, Lazy)]
    paths = tuple(path for value in inputs for path in value.paths)
    return Lazy(compute_key(function, arguments, keywords), call_function, paths=paths)
