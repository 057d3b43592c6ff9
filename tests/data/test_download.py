import gzip
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from urllib.error import URLError

import numpy as np
import pytest
import torchvision

from nbsupport import InputError, data

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 10), dtype=np.uint8)


def write_mnist_files(root):
    raw_directory = Path(root, "MNIST/raw")
    raw_directory.mkdir(parents=True, exist_ok=True)
    for prefix in ("train", "t10k"):
        images = struct.pack(">4i", 2051, *PIXELS.shape) + PIXELS.tobytes()
        (raw_directory / f"{prefix}-images-idx3-ubyte").write_bytes(images)
        labels = struct.pack(">2i", 2049, 6) + bytes(range(6))
        (raw_directory / f"{prefix}-labels-idx1-ubyte").write_bytes(labels)


@pytest.fixture
def downloads(data_directory, monkeypatch):
    """Replaces MNIST's download, and lists the files that each one found in its directory."""
    listings = []

    def download_files(dataset):
        if not dataset._check_exists():
            listings.append([path.name for path in Path(dataset.root).rglob("*.*")])
            time.sleep(0.05)
            write_mnist_files(dataset.root)

    monkeypatch.setattr(torchvision.datasets.MNIST, "download", download_files)
    return listings


def assert_mnist_loads():
    assert np.array_equal(data.load_dataset("mnist").images[:, 0], [*PIXELS, *PIXELS])


def test_concurrent_loads_share_one_download(downloads):
    with ThreadPoolExecutor() as executor:
        for future in [executor.submit(assert_mnist_loads) for _ in range(3)]:
            future.result()
    assert len(downloads) == 1


@pytest.mark.parametrize("name", ["MNIST/raw/t10k-images-idx3-ubyte", "downloads/mnist.npz"])
def test_truncated_file_is_downloaded_again(name, downloads, data_directory):
    if name.startswith("MNIST"):
        write_mnist_files(data_directory)
    assert_mnist_loads()
    downloads.clear()
    (data_directory / name).write_bytes((data_directory / name).read_bytes()[:99])
    assert_mnist_loads()
    assert_mnist_loads()
    assert len(downloads) == 1


def test_existing_files_load_without_any_write(downloads, data_directory):
    write_mnist_files(data_directory)
    paths = sorted(data_directory.rglob("*"))
    assert_mnist_loads()
    assert (sorted(data_directory.rglob("*")), downloads) == (paths, [])


def test_download_sees_existing_archives_but_no_partial_files(downloads, data_directory):
    for name in ("MNIST/raw/archive.gz", "downloads/mnist.partial/MNIST/raw/stale.gz"):
        (data_directory / name).parent.mkdir(parents=True)
        (data_directory / name).write_bytes(gzip.compress(b""))
    assert_mnist_loads()
    assert downloads == [["archive.gz"]]


def test_download_error_names_the_expected_file(data_directory, monkeypatch):
    def raise_url_error(*args, **keywords):
        raise URLError("no route")

    monkeypatch.setattr(torchvision.datasets, "CIFAR10", raise_url_error)
    with pytest.raises(InputError, match=f"Put cifar10.npz, .*x_train.* in {data_directory}"):
        data.load_dataset("cifar10")


def test_emnist_is_transposed_and_stl10_is_downsampled(data_directory, monkeypatch):
    large = np.kron(np.stack([PIXELS[0, :4, :4]] * 3), np.ones((24, 24), np.uint8))[None]
    emnist = SimpleNamespace(data=PIXELS, targets=range(6))
    stl10 = SimpleNamespace(data=large, labels=[0])
    monkeypatch.setattr(torchvision.datasets, "EMNIST", lambda *args, **keywords: emnist)
    monkeypatch.setattr(torchvision.datasets, "STL10", lambda *args, **keywords: stl10)
    assert np.array_equal(data.load_dataset("emnist_balanced").images[:, 0], PIXELS.swapaxes(1, 2))
    assert np.array_equal(data.load_dataset("stl10").images, large[..., ::3, ::3])


def test_local_file_takes_precedence_over_download(downloads, data_directory):
    np.savez(data_directory / "mnist.npz", x_train=PIXELS, y_train=np.arange(6))
    assert (len(data.load_dataset("mnist").images), downloads) == (6, [])
