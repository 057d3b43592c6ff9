"""Files that every release must load: format 1 in saved/, and format 2 in saved/format_2/.

Those in saved_with_second_model/ need a `surrogate`. Never regenerate any. Each `expected.json`
holds the outputs of the release that wrote its files.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import nbsupport
from nbsupport import InputError, storage
from nbsupport.models.shipped import SHIPPED_WEIGHTS

SAVED = Path(__file__).with_name("saved")
FUSED = SAVED / "fused.safetensors"


def load_tiny_model():
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3, 2),
        nn.ReLU(),
        nn.Conv2d(4, 6, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(6, 3),
    )
    model.load_state_dict(safetensors.torch.load_file(SAVED / "model.safetensors"))
    return model


@pytest.mark.parametrize("name", json.loads((SAVED / "scores.json").read_bytes())["scores"])
def test_format_1_file_reproduces_recorded_scores(name):
    recorded = json.loads((SAVED / "scores.json").read_bytes())
    detector = nbsupport.load_detector(SAVED / f"{name}.safetensors", load_tiny_model())
    images = np.array(recorded["images"], np.uint8)
    assert detector.score(images) == pytest.approx(recorded["scores"][name], rel=2e-3, abs=1e-5)


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(SAVED.rglob("*.safetensors")) if path.stem != "model"],
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
def test_file_keeps_its_p_values_when_loaded_and_saved_again(path, tmp_path):
    recorded = json.loads(path.with_name("expected.json").read_bytes())
    images, expected = np.array(recorded["images"], np.uint8), recorded[path.stem]
    nbsupport.load_detector(path, load_tiny_model()).save(tmp_path / "again")
    for source in (path, tmp_path / "again"):
        detector = nbsupport.load_detector(source, load_tiny_model())
        assert detector.score(images) == pytest.approx(expected["score"], rel=2e-3, abs=1e-5)
        # Another CPU's rounding may break a tie with a calibration score.
        is_tied = np.isclose(np.c_[expected["score"]], detector.calibration_scores, 2e-5, 0).any(1)
        assert np.sum(~is_tied) >= 4
        p_values, flags = (np.array(expected[key])[~is_tied] for key in ("p_value", "flag"))
        assert detector.p_value(images[~is_tied]) == pytest.approx(p_values, abs=1e-6)
        assert np.array_equal(detector.flag(images[~is_tied]), flags)


def test_format_1_fused_detector_rejects_shifted_logits():
    model = load_tiny_model()
    model.register_forward_hook(lambda _, inputs, logits: logits.log_softmax(1))
    with pytest.raises(InputError, match="logits that differ"):  # its drift signal would change
        nbsupport.load_detector(FUSED, model)


def test_large_logit_offset_does_not_hide_other_normalisation(tmp_path):
    model = load_tiny_model()
    model.register_forward_hook(lambda _, inputs, logits: logits + 1000)
    path = SAVED / "format_2" / "fused.safetensors"
    nbsupport.load_detector(path, model).save(tmp_path / "shifted")
    model.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0] - 1)
    with pytest.raises(InputError, match="Check the normalisation"):
        nbsupport.load_detector(tmp_path / "shifted", model)


def test_load_rejects_other_weights_and_other_logits():
    model = load_tiny_model()
    model[0].bias.data[0] += 1e-4
    with pytest.raises(InputError, match=r"fused\.safetensors was fitted for another model"):
        nbsupport.load_detector(FUSED, model)
    model = load_tiny_model()
    model.register_forward_pre_hook(lambda _, x: 2 * x[0] - 1)
    with pytest.raises(InputError, match="Check the normalisation"):
        nbsupport.load_detector(FUSED, model)


def test_save_records_weights_hash_from_fit_time(tmp_path):
    detector = nbsupport.load_detector(FUSED, model := load_tiny_model())
    model[0].bias.data += 1
    detector.save(tmp_path / "later")
    assert (
        nbsupport.load_detector(tmp_path / "later", load_tiny_model()).threshold
        == detector.threshold
    )


@pytest.mark.parametrize("byte_count", [0, 4, 200, -1])
def test_load_rejects_truncated_file(byte_count, tmp_path):
    (tmp_path / "partial").write_bytes(FUSED.read_bytes()[:byte_count])
    with pytest.raises(InputError, match="partial is truncated"):
        nbsupport.load_detector(tmp_path / "partial", load_tiny_model())


def test_load_rejects_newer_format_and_other_file_types(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", 3)
        nbsupport.load_detector(FUSED, load_tiny_model()).save(tmp_path / "newer")
    torch.save({}, tmp_path / "pickle")
    for path, message in (
        (tmp_path / "newer", "has format 3.*newer release"),
        (tmp_path / "pickle", "no saved detector"),
        (tmp_path / "missing", "There is no saved detector"),
        (SAVED / "model.safetensors", "holds no saved detector"),
        (SHIPPED_WEIGHTS / "mnist.safetensors", "holds no saved detector"),
    ):
        with pytest.raises(InputError, match=message):
            nbsupport.load_detector(path, load_tiny_model())


def test_failed_save_preserves_existing_file(tmp_path, monkeypatch):
    (tmp_path / "detector").write_bytes(b"old")
    monkeypatch.setattr(storage.os, "fsync", lambda file: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        nbsupport.load_detector(FUSED, load_tiny_model()).save(tmp_path / "detector")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def load_second_model():
    return nn.Sequential(nn.AvgPool2d(3, 1, 1, count_include_pad=False), load_tiny_model())


@pytest.mark.parametrize("name", ["fused", "robust_surrogate"])
def test_file_with_a_second_model_reproduces_recorded_scores(name):
    path = SAVED.with_name("saved_with_second_model") / f"{name}.safetensors"
    recorded = json.loads(path.with_name("expected.json").read_bytes())
    detector = nbsupport.load_detector(path, load_tiny_model(), surrogate=load_second_model())
    scores = detector.score(np.array(recorded["images"], np.uint8))
    assert scores == pytest.approx(recorded[name], rel=2e-3, abs=1e-3)
