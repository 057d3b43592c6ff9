"""A run's directory holds the results of one configuration, and other work never replaces them."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from nbsupport.errors import InputError, require
from nbsupport.storage import compute_hash, write_atomically
from nbsupport.study.output.record import RECORD_FILE, Record, read_record, write_record

# What a run may write. Its record lists any further files, such as the tables of a new notebook.
_TABLES = (
    "summary summary_1 by_attack attacks surrogates costs transfer swarm sieve sieve_attacks cnn "
    "times lead ablation white_box white_box_signals white_box_attempts fused_swarm by_image "
    "by_class evasions attacks_by_class by_family cnn_only descriptions soundness "
    "certified_curves surrogate_weights"
)
_STANDARD_OUTPUTS = {
    *(f"{name}.csv" for name in _TABLES.split()),
    *("scores.parquet", "report.html", "run_status.json", "model.safetensors"),
    *("surrogate.safetensors", "notebooks", "detectors"),
}


def _get_run_hash(record: Record) -> str:
    """Return the run's hash. A record without one gets a hash that no configuration has."""
    return record.get("hash") or compute_hash(json.dumps(record))


def _check_unused(directory: Path) -> None:
    taken = sorted(name for name in _STANDARD_OUTPUTS if (directory / name).exists())
    require(
        not taken,
        f"{directory} is not a run's directory, and a run would overwrite its {', '.join(taken)}. "
        "Choose another `out`.",
    )


class RunDirectory:
    """Where the run with this `record` keeps its files.

    That is `primary`, unless it holds another run: then it is a sibling, named after the hash.
    Both locks are in `primary`: one is held for each write or move, the other for a whole command.
    """

    def __init__(self, primary: Path, record: Record) -> None:
        self._primary, self._record = primary, record
        self._write_lock = FileLock(primary / ".write.lock")
        self._has_announced_sibling = False

    def _is_own(self, record: Record | None) -> bool:
        return record is not None and _get_run_hash(record) == self._record["hash"]

    def _list_siblings(self, record: Record) -> Iterator[Path]:
        """Yield the siblings that are new, empty, or hold the run of `record`."""
        run_hash = _get_run_hash(record)
        # Resolved to stay on one file system, and hashed again since a record could hold a path.
        stem = f"{self._primary.resolve()}-{compute_hash(run_hash)[:8]}"
        for number in count(1):
            sibling = Path(stem if number == 1 else f"{stem}-{number}")
            if (occupant := read_record(sibling)) is not None:
                if _get_run_hash(occupant) == run_hash:
                    yield sibling
            elif not sibling.exists() or (sibling.is_dir() and not any(sibling.iterdir())):
                yield sibling

    @property
    def path(self) -> Path:
        """The run's directory now. Another command may move the run, so do not keep this."""
        occupant = read_record(self._primary)
        if self._is_own(occupant):
            return self._primary
        sibling = next(self._list_siblings(self._record))
        return sibling if occupant or read_record(sibling) else self._primary

    @contextmanager
    def open_file(self, name: str) -> Iterator[Path]:
        """Yield the path of the output `name`, with other processes' writes and moves blocked."""
        with self._write_lock:
            directory = self.path
            if directory != self._primary:
                self._check_inputs_unchanged()
                self._announce_sibling(directory)
            record = self._read_or_create_record(directory)
            if name not in record["files"]:
                require(
                    name in _STANDARD_OUTPUTS or not (directory / name).exists(),
                    f"{directory / name} was not written by this run, which would overwrite it.",
                )
                write_record(directory, record | {"files": sorted([*record["files"], name])})
            yield directory / name

    def _read_or_create_record(self, directory: Path) -> Record:
        if (record := read_record(directory)) is None:
            _check_unused(directory)
        return {"files": []} | (record or self._record)

    def _announce_sibling(self, sibling: Path) -> None:
        if not self._has_announced_sibling:
            print(f"This run is in {sibling}, since {self._primary} is for another configuration.")
            self._has_announced_sibling = True

    def _acquire_run_lock(self, timeout: float, message: str) -> FileLock:
        lock = FileLock(self._primary / ".run.lock")
        try:
            lock.acquire(timeout)
        except Timeout:
            raise InputError(message) from None
        return lock

    def _check_inputs_unchanged(self) -> None:
        """Stop a command's notebook whose inputs were edited after the command read them."""
        occupant_hashes = (read_record(self._primary) or {}).get("hashes", {})
        if occupant_hashes.get("settings") == self._record["hashes"]["settings"]:
            message = (
                "The weights, data or code differ from those of the run that is in progress in "
                f"{self._primary}. Start again when it has ended."
            )
            self._acquire_run_lock(0, message).release()

    def _try_move_run(self, source: Path, destination: Path, record: Record) -> bool:
        """Move the run of `record`, unless that would overwrite a file. Users' own files stay."""
        # A record that lists no files is from a release that kept a cache in each run.
        names = {*_STANDARD_OUTPUTS, *record.get("files", ["cache"])} - {RECORD_FILE}
        shared_cache = Path(self._record["cache"]).resolve()
        paths = [path for path in source.iterdir() if path.name in names]
        paths = [path for path in paths if path.resolve() != shared_cache]
        if any((destination / path.name).exists() for path in paths):
            return False
        try:
            # The record is in both directories meanwhile, so that a killed move can be resumed.
            write_atomically(destination / RECORD_FILE, (source / RECORD_FILE).read_bytes())
            for path in paths:
                path.rename(destination / path.name)
        except OSError as error:
            raise InputError(
                f"The run in {source} could not be moved to {destination} ({error.strerror}). "
                "Choose another directory with --out."
            ) from error
        (source / RECORD_FILE).unlink()
        return True

    def _move_other_run_out(self) -> None:
        occupant = read_record(self._primary)
        if occupant and not self._is_own(occupant):
            for sibling in self._list_siblings(occupant):
                if self._try_move_run(self._primary, sibling, occupant):
                    message = f"Moved the earlier run in {self._primary} to {sibling}."
                    print(message, file=sys.stderr)
                    return

    def _move_own_run_in(self) -> None:
        sibling = next(self._list_siblings(self._record))
        if (record := read_record(sibling)) and self._try_move_run(sibling, self._primary, record):
            print(f"Continuing the run in {sibling}, now in {self._primary}.", file=sys.stderr)
            with suppress(OSError):  # it may hold the user's own files
                sibling.rmdir()

    @contextmanager
    def claim_directory(self) -> Iterator[None]:
        """Make `primary` hold this run, and lock it against other commands meanwhile."""
        run_lock = self._acquire_run_lock(
            1,  # a notebook's check holds it for a moment
            f"Another run is in progress in {self._primary}. Wait for it, or choose another "
            "directory with --out.",
        )
        try:
            with self._write_lock:
                self._move_other_run_out()
                files = self._read_or_create_record(self._primary)["files"]
                self._move_own_run_in()
                files += (read_record(self._primary) or {}).get("files", [])
                write_record(self._primary, self._record | {"files": sorted(set(files))})
            yield
        finally:
            run_lock.release()
