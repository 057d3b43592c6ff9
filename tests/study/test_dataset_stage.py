import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

from nbsupport import InputError
from nbsupport.models.external import add_normalisation
from nbsupport.study.config.profiles import load_settings
from nbsupport.study.stages.dataset import DatasetStage

PIXELS = np.random.default_rng(0).integers(0, 256, (400, 4, 4), dtype=np.uint8)
LABELS = np.tile([1] * 16 + [2] * 3 + [3], 20)
SIZES = {"validation": 20, "calibration": 20, "attacker": 0, "tuning": 6, "test": 12}
USER_MODEL = {"source": "net:build", "weights": "net.pt", "mean": 0, "std": 1}


def build_stage(path, model_settings=None, model=None):
    settings = load_settings({"data": str(path), "parts": SIZES, "model": model_settings or {}})
    return DatasetStage(settings, lambda: model or nn.Sequential(nn.Flatten(), nn.Linear(16, 3)))


@pytest.fixture
def npz_path(tmp_path):
    """Labels from 1 at 80%, 15% and 5%, and 20 test images that are in the training set."""
    arrays = {"X_train": PIXELS[:220], "Y_train": LABELS[:220]}
    np.savez(tmp_path / "set.npz", **arrays, X_test=PIXELS[200:], Y_test=LABELS[200:])
    return tmp_path / "set.npz"


@pytest.mark.parametrize("model_settings", [{}, USER_MODEL])
def test_splits_hold_each_distinct_image_once(model_settings, npz_path):
    stage = build_stage(npz_path, model_settings)
    images = stage.dataset.images[torch.cat(list(stage.splits.values()))]
    assert len(images) == len(images.unique(dim=0)) == 400
    assert stage.dataset.class_names == ["1", "2", "3"]
    assert "20 are test images that are in the training set" in stage.describe_data()


def test_weights_restore_the_test_sets_class_frequencies(npz_path):
    stage = build_stage(npz_path)
    assert stage.dataset.labels[stage.splits["test"]].bincount().tolist() == [4, 4, 4]
    clean_indices = torch.cat([stage.splits["test"], stage.splits["rest"]])
    clean_weights = torch.cat([stage.get_clean_weights("test"), stage.get_clean_weights("rest")])
    for indices, weights in [
        (stage.splits["test"], stage.get_weights("test")),
        (stage.splits["tuning"], stage.get_weights("tuning")),
        (clean_indices, clean_weights),
    ]:
        frequencies = stage.dataset.labels[indices].bincount(weights) / len(indices)
        assert frequencies.tolist() == pytest.approx([0.8, 0.15, 0.05])
    assert stage.get_weights("calibration").tolist() == [1] * 20


def test_numeric_directories_need_a_class_list_only_for_given_weights(tmp_path):
    for index, name in enumerate(["1", "2", "10"]):
        (tmp_path / name).mkdir()
        Image.fromarray(PIXELS[index]).save(tmp_path / name / "a.png")
    assert build_stage(tmp_path).dataset.class_names == ["1", "2", "10"]
    with pytest.raises(InputError, match=r"List them in model\.classes"):
        build_stage(tmp_path, USER_MODEL).describe_data()
    stage = build_stage(tmp_path, USER_MODEL | {"classes": ["1", "10", "2"]})
    assert stage.dataset.labels.tolist() == [0, 1, 2]  # the files are sorted as text


def test_published_network_gets_timms_transform(tmp_path):
    photograph = Image.fromarray(PIXELS.reshape(80, 80)[:50]).convert("RGB")
    photograph.save(tmp_path / "a.png")
    model = timm.create_model("test_resnet").eval()
    config = timm.data.resolve_model_data_config(model)
    stage = build_stage(tmp_path, {"pretrained": "test_resnet"}, add_normalisation(model, [0], [1]))
    expected = timm.data.create_transform(**config, normalize=False)(photograph)
    assert config["crop_pct"] < 1
    assert torch.equal(stage.dataset.images[0], expected)
