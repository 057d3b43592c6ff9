"""Loading of array data by name: the shipped sample, a public set or a user's .npz file."""

from contextlib import suppress
from pathlib import Path

from nbsupport.data.array_dataset import build_dataset
from nbsupport.data.dataset import Dataset
from nbsupport.data.download import PUBLIC_DATASETS, download_dataset, read_torchvision_arrays
from nbsupport.data.npz import UnreadableArchiveError, list_arrays
from nbsupport.data.paths import find_data_path, get_data_directory

SAMPLE_DATASET = "fashion_sample"
BUILT_IN_DATASETS = (SAMPLE_DATASET, *PUBLIC_DATASETS)
_FASHION_CLASS_NAMES = "T-shirt,trouser,pullover,dress,coat,sandal,shirt,sneaker,bag,ankle boot"
_CLASS_NAMES = {
    SAMPLE_DATASET: _FASHION_CLASS_NAMES.split(","),
    "fashion_mnist": _FASHION_CLASS_NAMES.split(","),
    "cifar10": "airplane,automobile,bird,cat,deer,dog,frog,horse,ship,truck".split(","),  # noqa: SIM905
}


def find_dataset_path(name: str, start: Path) -> Path:
    """Find the file or directory of a user's data set, as `find_data_path` does."""
    return find_data_path(name, start, f", or choose from: {', '.join(BUILT_IN_DATASETS)}")


def _load_file(name: str, path: Path, bit_depth: int | None = None) -> Dataset:
    return build_dataset(list_arrays(path), str(path), _CLASS_NAMES.get(name, ()), bit_depth)


def _load_public_dataset(name: str) -> Dataset:
    """Load the first usable copy. Only a download writes, so the directory may be read-only."""
    data_directory = get_data_directory()
    if (user_file := data_directory / f"{name}.npz").exists():
        return _load_file(name, user_file)
    downloaded_file = data_directory / "downloads" / f"{name}.npz"
    with suppress(UnreadableArchiveError):
        return _load_file(name, downloaded_file)
    with suppress(Exception):  # torchvision raises many types for missing or truncated files
        arrays = read_torchvision_arrays(name, data_directory, download=False)
        return build_dataset(arrays, name, _CLASS_NAMES.get(name, ()))
    download_dataset(name, downloaded_file)
    return _load_file(name, downloaded_file)


def load_dataset(name: str, start: Path = Path(), bit_depth: int | None = None) -> Dataset:
    """Load the shipped sample, a public data set or an .npz file.

    Parameters
    ----------
    name
        "fashion_sample", a key of `PUBLIC_DATASETS`, or the path of an .npz file.
    start
        The directory in which a relative path is tried before the data directory.
    bit_depth
        The depth of a file's images, if they have values over 255. By default it is inferred.

    Returns
    -------
    Dataset
        Its labels count from 0, without gaps; `class_names` keeps the labels of the file.

    Raises
    ------
    InputError
        If the data is missing, ambiguous or over a size limit. No other data is substituted.
    """
    if name == SAMPLE_DATASET:
        return _load_file(name, Path(__file__).with_name(f"{SAMPLE_DATASET}.npz"))
    if name in PUBLIC_DATASETS:
        return _load_public_dataset(name)
    return _load_file(name, find_dataset_path(name, start), bit_depth)
