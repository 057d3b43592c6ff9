"""The directory of stage results that runs share. An entry is named after its key."""

import re
import shutil
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from nbsupport import storage
from nbsupport.errors import InputError
from nbsupport.progress import show_progress
from nbsupport.study.keys import Lazy, defer
from nbsupport.study.stages.workers import run_in_workers

T = TypeVar("T")
MAX_MEMORY_BYTES = 2**28
_UNREADABLE = (FileNotFoundError, InputError)  # missing, truncated or corrupt


def is_cache_directory(directory: Path) -> bool:
    """Return whether `directory` already holds an entry of a cache."""
    return any(directory.glob(f"*-{'[0-9a-f]' * 24}.safetensors"))


class Cache:
    """Loads or computes results. The most recently used ones also stay in memory.

    Set `use_workers` only if no user's code runs, since its threads might not survive a fork.
    """

    def __init__(self, directory: Path, use_workers: bool = False) -> None:
        self.directory, self._use_workers = directory, use_workers
        self._memory: OrderedDict[Path, tuple[Any, int]] = OrderedDict()  # value, size in bytes

    def defer(
        self, label: str, function: Callable[..., T], /, *arguments: Any, **keywords: Any
    ) -> Lazy[T]:
        """Like `keys.defer`, but the result is stored. `label` only makes its file name legible."""
        call = defer(function, *arguments, **keywords)
        stem = re.sub(r"[^\w.-]", "_", label)[:80]
        path = self.directory / f"{stem}-{call.key}.safetensors"
        return Lazy(call.key, partial(self._load_entry, path, call.load), paths=(path,))

    def compute_missing(self, entries: Iterable[Lazy[Any]], label: str) -> None:
        """Compute and store those of `entries` that are not stored, in parallel where possible."""
        missing = [entry for entry in entries if not all(map(Path.exists, entry.paths))]
        if self._use_workers:
            run_in_workers([entry.load for entry in missing], label)
        for entry in show_progress(missing, label):
            entry.load()

    def load_all(self, entries: Collection[Lazy[T]], label: str) -> list[T]:
        """Return the values of `entries`, after `compute_missing`."""
        self.compute_missing(entries, label)
        return [entry.load() for entry in entries]

    def _load_entry(self, path: Path, compute: Callable[[], T]) -> T:
        if path not in self._memory:
            self._memory[path] = self._read_or_compute(path, compute), path.stat().st_size
            self._evict_oldest()
        self._memory.move_to_end(path)
        return self._memory[path][0]

    def _evict_oldest(self) -> None:
        total_bytes = sum(size for _, size in self._memory.values())
        while total_bytes > MAX_MEMORY_BYTES and len(self._memory) > 2:  # a scorer and its images
            total_bytes -= self._memory.popitem(last=False)[1][1]

    def _read_or_compute(self, path: Path, compute: Callable[[], T]) -> T:
        # Entries appear atomically, so a hit takes no lock, and needs no write permission.
        with suppress(*_UNREADABLE):
            return storage.load_file(path)
        with self._acquire_lock(path):
            with suppress(*_UNREADABLE):  # another process may have held the lock to compute it
                return storage.load_file(path)
            storage.save_file(compute(), path)
        return storage.load_file(path)

    def _acquire_lock(self, path: Path) -> AbstractContextManager[Any]:
        lock_directory = self.directory / "locks"
        try:
            # Any user who may write to the cache must be able to create and open a lock file.
            with suppress(FileExistsError):
                lock_directory.mkdir(parents=True)
                shutil.copymode(self.directory, lock_directory)
            return FileLock(lock_directory / path.stem, mode=0o666).acquire()
        except OSError as error:
            raise InputError(
                f"The cache {self.directory} lacks {path.name}, and is not writable "
                f"({error.strerror}). Set `cache` to a directory that you can write to."
            ) from error
