"""Reading of .npz files: headers first, so that sizes are known before anything is decompressed."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from nbsupport.errors import InputError, require

MAX_ARRAY_BYTES = 2**32  # of what is read at once
MAX_ARRAY_COUNT = 1000
_MAX_COMPRESSION_RATIO = 900  # deflate reaches about 1,030 on constant data
_MIN_BOMB_BYTES = 2**28
_MAX_HEADER_BYTES = 2**14
_CHUNK_VALUES = 2**20


class UnreadableArchiveError(InputError):
    """An .npz file is truncated, corrupt or of another format."""


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except InputError:
        raise
    except (
        *(OSError, ValueError, EOFError, RuntimeError),
        *(zipfile.BadZipFile, zlib.error, TokenError),
    ) as error:
        raise UnreadableArchiveError(
            f"{path} is not a readable .npz file of plain arrays: {error}. If it is truncated, "
            "copy it again. If it is an archive of image files, unpack it."
        ) from error


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Read the shape, whether the order is Fortran's, and the dtype of an .npy stream."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


@dataclass(frozen=True)
class NpzArray:
    """An array in an .npz file, not yet read. `np.asarray` reads it."""

    path: Path
    member_name: str
    compressed_size: int
    shape: tuple[int, ...]
    is_fortran_order: bool
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_decompression_bomb(self) -> bool:
        return self.nbytes > max(_MIN_BOMB_BYTES, _MAX_COMPRESSION_RATIO * self.compressed_size)

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        require(
            not self.dtype.hasobject,
            f"{self.path}: {self.member_name} holds Python objects, and loading those can run "
            "code. Save plain arrays: images of one size, and labels as integers or astype(str).",
        )
        _check_byte_count(self.nbytes, f"{self.path}: {self.member_name}")
        with _open_archive(self.path) as archive, archive.open(self.member_name) as file:
            return np.lib.format.read_array(file)


def _check_byte_count(byte_count: int, source: object) -> None:
    require(
        byte_count <= MAX_ARRAY_BYTES,
        f"{source} takes {byte_count / 2**30:,.1f} GB when decompressed, and the limit is "
        f"{MAX_ARRAY_BYTES // 2**30} GB. Use a sample of it, or save the images as uint8.",
    )


def list_arrays(path: Path) -> dict[str, NpzArray]:
    """Read the headers of the arrays in the .npz file `path`, by key."""
    arrays = {}
    with _open_archive(path) as archive:
        member_names = [name for name in archive.namelist() if name.endswith(".npy")]
        if not 0 < len(member_names) <= MAX_ARRAY_COUNT:
            raise ValueError(f"it has {len(member_names):,} arrays, not 1 to {MAX_ARRAY_COUNT:,}")
        for name in member_names:
            member = archive.getinfo(name)
            # zipfile expands the other methods without bound, and numpy never writes them.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{name} has the compression method {member.compress_type}")
            with archive.open(name) as file:
                header = _read_header(BytesIO(file.read(_MAX_HEADER_BYTES)))
            arrays[name.removesuffix(".npy")] = NpzArray(path, name, member.compress_size, *header)
    return arrays


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Read all arrays of the .npz file `path`, by key."""
    arrays = list_arrays(path)
    _check_byte_count(sum(array.nbytes for array in arrays.values()), path)
    return {key: np.asarray(array) for key, array in arrays.items()}


def iterate_chunks(array: NpzArray | np.ndarray) -> Iterator[np.ndarray]:
    """Yield a numeric `array` in slices of its first axis, without holding a copy of all of it."""
    row_count, *row_shape = array.shape
    row_size = math.prod(row_shape)
    chunk_length = max(_CHUNK_VALUES // row_size, 1)
    starts = range(0, row_count, chunk_length)
    if isinstance(array, np.ndarray) or array.is_fortran_order:  # rows are not contiguous in it
        values = np.asarray(array)
        yield from (values[start : start + chunk_length] for start in starts)
        return
    with _open_archive(array.path) as archive, archive.open(array.member_name) as file:
        _read_header(file)
        for start in starts:
            length = min(chunk_length, row_count - start)
            buffer = file.read(length * row_size * array.dtype.itemsize)
            yield np.frombuffer(buffer, array.dtype).reshape(length, *row_shape)
