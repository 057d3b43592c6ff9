"""Pretrained timm models, with the download mocked by an untrained network."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from nbsupport import InputError, Study

SMALL_SETTINGS = {
    "model.pretrained": "test_resnet",
    "parts": {"calibration": 20, "test": 3},
    "sieve.steps": 2,
    "device": "cpu",
}


@pytest.fixture
def study(tmp_path):
    (tmp_path / "n01514668").mkdir()  # class 7
    for index in range(23):
        pixels = np.random.default_rng(index).integers(0, 256, (30, 40, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / ("" if index else "n01514668") / f"{index}.png")
    return Study(
        "sieve_imagenet", SMALL_SETTINGS | {"data": str(tmp_path), "out": tmp_path / "run"}
    )


def test_photographs_are_normalised_labelled_and_attacked(study, monkeypatch):
    original = timm.create_model("test_resnet").eval()
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: original)
    study.validate_inputs(["08"])
    cnn, config = study.cnn, original.pretrained_cfg
    images = cnn.images(torch.arange(23))
    mean, std = (torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))
    expected = original((images - mean) / std)
    assert torch.allclose(cnn.network(images), expected, atol=1e-4)
    assert cnn.labels(torch.arange(23)).tolist() == [*expected.argmax(1)[:-1].tolist(), 7]
    assert study.data.dataset.class_names[9] == "ostrich"
    assert set(study.attacks.get_examples("Descent").rows.target) == {9}


def test_failed_download_error_names_model_and_remedy(study, monkeypatch):
    def raise_network_error(name, pretrained):
        raise OSError("no route")

    monkeypatch.setattr(timm, "create_model", raise_network_error)
    with pytest.raises(InputError, match=r"weights of test_resnet\. Run once with access"):
        study.validate_inputs(["08"])
