import warnings

import numpy as np
import pytest
import torch

from nbsupport import InputError
from nbsupport.inputs import check_images, convert_images, convert_labels, dequantise_images

LEVELS = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.float64])
def test_dequantise_images_equals_true_division(dtype):
    assert torch.equal(dequantise_images(LEVELS.to(dtype)), LEVELS / 255)


@pytest.mark.parametrize(
    "images",
    [
        (LEVELS / 255).half(),
        (LEVELS / 255).bfloat16(),
        LEVELS.double() / 255,
        LEVELS * (1 / 255),
        (LEVELS / 255).numpy().astype(">f4"),
        LEVELS.numpy()[..., ::-1].copy()[..., ::-1],
        list(LEVELS),
        list(LEVELS.numpy()),
    ],
)
def test_convert_images_recovers_exact_8_bit_levels(images):
    assert torch.equal(convert_images(images), LEVELS / 255)


def test_convert_images_preserves_images_that_are_not_8_bit():
    images = torch.cat([LEVELS * (1 / 255)] * 2)
    images[1, 0, 0, 0] = 0.001
    assert torch.equal(convert_images(images), torch.cat([LEVELS / 255, images[1:]]))


def test_check_images_shares_memory_with_read_only_memory_map(tmp_path):
    np.save(tmp_path / "images.npy", np.zeros((2, 4, 4, 3), np.uint8))
    array = np.load(tmp_path / "images.npy", mmap_mode="r").transpose(0, 3, 1, 2)
    with warnings.catch_warnings(action="error"):
        images = check_images(array)
    assert (images.dtype, images.data_ptr()) == (torch.uint8, array.ctypes.data)


@pytest.mark.parametrize("labels", [["cat", "dog"], [[0], [0, 1]], None])
def test_convert_labels_rejects_non_numeric_values(labels):
    with pytest.raises(InputError, match="labels must be a tensor or a rectangular array"):
        convert_labels(labels, 2, 3)
