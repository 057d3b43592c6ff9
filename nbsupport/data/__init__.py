"""Data sets: the shipped sample, the public sets, and users' own files."""

from nbsupport.data.dataset import Dataset
from nbsupport.data.named import PUBLIC_DATASETS, load_dataset
from nbsupport.data.npz import read_arrays
from nbsupport.data.paths import find_data_path

__all__ = ["PUBLIC_DATASETS", "Dataset", "find_data_path", "load_dataset", "read_arrays"]
