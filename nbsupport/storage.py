"""Files that hold arrays and JSON only, so that loading one executes no code from it."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterable
from dataclasses import MISSING, dataclass, field, fields
from io import BytesIO
from pathlib import Path
from typing import Any, ClassVar, TypeVar, dataclass_transform

import numpy as np
import pandas as pd
import safetensors
import safetensors.torch
import torch
from pyarrow.parquet import ParquetFile
from torch import Tensor

from nbsupport.errors import InputError, require

FORMAT_VERSION = 2
_CONTAINER_TAGS = ("tensor", "parquet", "list", "tuple", "dict")
T = TypeVar("T")


def store_as(key: str, default: Any = MISSING) -> Any:
    """Declare a field of a `Stored` record whose `key` in files differs from its Python name."""
    return field(default=default, metadata={"key": key})


@dataclass_transform(frozen_default=True, field_specifiers=(store_as,))
class Stored:
    """Base class of the frozen dataclasses that `save_file` and `load_file` serialise.

    A file identifies a record by its `tag`, which defaults to the class name, and a field by its
    key, which defaults to the field name. Tags and keys are the file format, and never change.
    """

    registry: ClassVar[dict[str, type["Stored"]]] = {}
    tag: ClassVar[str]
    field_keys: ClassVar[dict[str, str]]  # field name -> key in files

    def __init_subclass__(cls, tag: str | None = None) -> None:
        cls.tag = tag or cls.__name__
        if cls.tag in _CONTAINER_TAGS or cls.tag in Stored.registry:
            raise TypeError(
                f"The tag {cls.tag!r} of {cls.__qualname__} is already registered. Pass a unique "
                f"one: class {cls.__name__}(Stored, tag=...)."
            )
        record_fields = fields(dataclass(frozen=True)(cls))  # type: ignore[arg-type]
        cls.field_keys = {item.name: item.metadata.get("key", item.name) for item in record_fields}
        Stored.registry[cls.tag] = cls


def _encode_tree(value: Any, path: str, arrays: dict[str, Tensor]) -> Any:
    """Return `value` as JSON with each container as {tag: contents}; add its arrays to `arrays`."""
    if isinstance(value, Tensor):
        arrays[path] = value.detach().cpu().contiguous()
        return {"tensor": path}
    if isinstance(value, pd.DataFrame):
        arrays[path] = torch.from_numpy(np.frombuffer(value.to_parquet(), "u1").copy())
        return {"parquet": path}
    if isinstance(value, list | tuple):
        items = [_encode_tree(item, f"{path}/{index}", arrays) for index, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    if isinstance(value, Stored):
        tag, value = (
            value.tag,
            {key: getattr(value, name) for name, key in value.field_keys.items()},
        )
    elif isinstance(value, dict):
        tag = "dict"
    else:
        return value.item() if isinstance(value, np.generic) else value
    return {tag: {key: _encode_tree(item, f"{path}/{key}", arrays) for key, item in value.items()}}


def _decode_tree(tree: Any, arrays: dict[str, Tensor]) -> Any:
    """Invert `_encode_tree`."""
    if not isinstance(tree, dict):
        return tree
    ((tag, contents),) = tree.items()
    if tag == "tensor":
        return arrays[contents]
    if tag == "parquet":
        # pandas' own reader takes five times as long to open a small table.
        return ParquetFile(BytesIO(arrays[contents].numpy().data)).read().to_pandas()
    if tag in ("list", "tuple"):
        items = [_decode_tree(item, arrays) for item in contents]
        return items if tag == "list" else tuple(items)
    values = {key: _decode_tree(item, arrays) for key, item in contents.items()}
    if tag == "dict":
        return values
    record_type = Stored.registry[tag]
    field_names = {key: name for name, key in record_type.field_keys.items()}
    return record_type(**{field_names[key]: value for key, value in values.items()})


def _hash_contents(header: str, arrays: Iterable[Tensor]) -> str:
    """Return the SHA-256 of `header` and the dtypes, shapes and bytes of contiguous `arrays`."""
    digest = hashlib.sha256(header.encode())
    for array in arrays:
        digest.update(f"{array.dtype}{tuple(array.shape)}".encode())
        flat = array.as_strided([array.numel()], [1])  # `view` needs stride 1 even for one element
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def compute_hash(*values: Any) -> str:
    """Return 24 hex digits of a SHA-256 over `values`, of any type that `save_file` accepts."""
    arrays: dict[str, Tensor] = {}
    tree = json.dumps(_encode_tree(values, "", arrays))
    return _hash_contents(tree, arrays.values())[:24]


def _compute_checksum(metadata: dict[str, str], arrays: dict[str, Tensor]) -> str:
    """Return the SHA-256 of a file's format, tree, array names and arrays."""
    names = sorted(arrays)
    header = json.dumps([metadata["format"], metadata["tree"], names])
    return _hash_contents(header, (arrays[name] for name in names))


def write_atomically(path: Path, contents: bytes | str) -> None:
    """Replace `path`, so that a reader or a resumed run sees the old or the complete new file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(contents.encode() if isinstance(contents, str) else contents)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def save_file(value: Any, path: Path) -> None:
    """Write tensors, tables, `Stored` objects, and containers of them, as one safetensors file."""
    arrays: dict[str, Tensor] = {}
    metadata = {"format": str(FORMAT_VERSION), "tree": json.dumps(_encode_tree(value, "", arrays))}
    metadata["checksum"] = _compute_checksum(metadata, arrays)
    copies = {name: array.clone() for name, array in arrays.items()}  # safetensors rejects sharing
    write_atomically(path, safetensors.torch.save(copies, metadata))


def load_file(path: Path, description: str = "nbsupport file") -> Any:
    """Return the value that `save_file` wrote to `path`, in memory and independent of the file.

    A file that is corrupt or of an unknown format raises an `InputError` that names `description`.
    """
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata()
            format_version = int(metadata["format"])
            require(
                format_version <= FORMAT_VERSION,
                f"{path} has format {format_version}, and this release reads up to "
                f"{FORMAT_VERSION}. It needs a newer release of nbsupport.",
            )
            # Copied, because a memory-mapped array changes when the file is overwritten.
            arrays = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if format_version != 1 or "checksum" in metadata:  # format 1 has no checksum
            require(
                metadata.get("checksum") == _compute_checksum(metadata, arrays),
                f"{path} is corrupt: its contents do not match its checksum. Restore the file.",
            )
        return _decode_tree(json.loads(metadata["tree"]), arrays)
    except InputError:
        raise
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is truncated, corrupt, or no {description}: {error}") from error
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is corrupt, or holds no {description} that this release can read: {error!r}"
        ) from error


def load_record(expected_type: type[T], path: Path, description: str) -> T:
    """Load an `expected_type` from `path`, or raise an `InputError` that names `description`."""
    require(path.is_file(), f"There is no {description} at {path}.")
    value = load_file(path, description)
    require(isinstance(value, expected_type), f"{path} holds no {description}.")
    return value
