"""Download of the public data sets, safe against concurrent and interrupted processes."""

import shutil
import socket
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from nbsupport.data.paths import get_data_directory
from nbsupport.errors import InputError

_TIMEOUT_SECONDS = 30


class PublicDataset(NamedTuple):
    class_name: str  # in torchvision.datasets
    archive_pattern: str  # where torchvision keeps its download, relative to its root
    subset_keywords: dict[str, dict[str, Any]]


_TRAIN_AND_TEST = {"train": {"train": True}, "test": {"train": False}}
PUBLIC_DATASETS = {
    "mnist": PublicDataset("MNIST", "MNIST/raw/*.gz", _TRAIN_AND_TEST),
    "fashion_mnist": PublicDataset("FashionMNIST", "FashionMNIST/raw/*.gz", _TRAIN_AND_TEST),
    "cifar10": PublicDataset("CIFAR10", "cifar-10-python.tar.gz", _TRAIN_AND_TEST),
    "emnist_balanced": PublicDataset(
        "EMNIST", "EMNIST/raw/gzip.zip", {"train": {"split": "balanced"}}
    ),
    "stl10": PublicDataset("STL10", "stl10_binary.tar.gz", {"train": {"split": "train"}}),
}


def read_torchvision_arrays(name: str, root: Path, download: bool) -> dict[str, np.ndarray]:
    """Read the public set `name` from torchvision's files in `root`, as x_train, y_train, ..."""
    from torchvision import datasets  # takes seconds, and most runs never need it

    arrays: dict[str, np.ndarray] = {}
    for subset, keywords in PUBLIC_DATASETS[name].subset_keywords.items():
        dataset_class = getattr(datasets, PUBLIC_DATASETS[name].class_name)
        source = dataset_class(root, download=download, **keywords)
        images = np.asarray(source.data)
        if name == "emnist_balanced":  # stored transposed
            images = images.swapaxes(1, 2)
        if name == "stl10":  # reduced from 96×96 to CIFAR-10's size
            images = images.reshape(-1, 3, 32, 3, 32, 3).mean((3, 5)).round().astype(np.uint8)
            images = images.transpose(0, 2, 3, 1)
        labels = source.labels if name == "stl10" else source.targets
        arrays |= {f"x_{subset}": images, f"y_{subset}": np.asarray(labels)}
    return arrays


@contextmanager
def _set_socket_timeout() -> Iterator[None]:
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT_SECONDS)  # torchvision sets none
    try:
        yield
    finally:
        socket.setdefaulttimeout(previous_timeout)


def _is_intact(path: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.testzip() is None
    return False


def _download_file(name: str, path: Path) -> None:
    """Download into an empty staging directory, and publish the result by renaming it."""
    staging_directory, data_directory = path.with_suffix(".partial"), get_data_directory()
    shutil.rmtree(staging_directory, ignore_errors=True)  # left by a killed process
    staging_directory.mkdir()
    try:
        # torchvision skips the download of an archive that is present and has the right checksum.
        for archive in data_directory.glob(PUBLIC_DATASETS[name].archive_pattern):
            copy = staging_directory / archive.relative_to(data_directory)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(archive, copy)
        with _set_socket_timeout():
            arrays: dict[str, Any] = read_torchvision_arrays(name, staging_directory, download=True)
        np.savez(staging_directory / path.name, **arrays)
        (staging_directory / path.name).replace(path)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def download_dataset(name: str, path: Path) -> None:
    """Store the public set `name` as the .npz file `path`, unless another process just did."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not _is_intact(path):
                _download_file(name, path)
    except Exception as error:  # the HTTP, archive and parsing errors share no base class
        subsets = PUBLIC_DATASETS[name].subset_keywords
        keys = ", ".join(f"{axis}_{subset}" for subset in subsets for axis in "xy")
        raise InputError(
            f"Could not download {name}. Put {name}.npz, with the uint8 arrays {keys}, in "
            f"{get_data_directory()}, or set NBSUPPORT_DATA to a directory that has it or is "
            f"writable. The error was: {' '.join(str(error).split())}"
        ) from error
