"""`fit_detector` on imbalanced, duplicated and large inputs."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import nbsupport
from nbsupport.detectors import DETECTORS
from nbsupport.seeding import use_seed

FAST_SETTINGS = {
    "magnet": {"steps": 2},
    "pixeldefend": {"steps": 2, "width": 3, "depth": 0},
    "robust_surrogate": {"steps": 2, "width": 2},
}


def build_case(image_count, size=8, hidden_count=16):
    """Return a three-class network, and uint8 images on which all classes occur."""
    with use_seed(0):
        hidden_layer = nn.Linear(size * size, hidden_count)
        model = nn.Sequential(nn.Flatten(), hidden_layer, nn.ReLU(), nn.Linear(hidden_count, 3))
        images = torch.randint(256, (image_count, 1, size, size), dtype=torch.uint8)
    model[-1].bias.data -= model(images / 255).mean(0).detach()
    return model, images


def test_rare_classes_get_at_most_three_times_fp():
    model, images = build_case(20_000)
    model[-1].bias.data[0] += 0.1
    detector = nbsupport.fit_detector("max_softmax", model, images[:8], images[8:10_000])
    test_images = images[10_000:]
    predicted, flags = detector.network.predict(test_images).numpy(), detector.flag(test_images)
    pooled_flags = detector.score(test_images) > detector.threshold
    assert 0.02 < np.mean(predicted > 0) < 0.15
    assert pooled_flags[predicted > 0].mean() > 0.2
    assert 0.1 < flags[predicted > 0].mean() < 0.2  # 0.15, within three standard errors
    assert 0.033 < flags.mean() < 0.05
    loss, loss_flags = detector.compute_evasion_loss(test_images / 255)
    assert np.array_equal(loss_flags, flags)
    assert np.array_equal(loss > 0, flags)  # with one signal, the loss's thresholds are exact


def test_recalibration_equals_fit_on_those_images(tmp_path):
    model, images = build_case(900)
    training, calibration, traffic = images[:100], images[100:300], images[300:] // 2 + 64
    original = nbsupport.fit_detector(model, training, calibration, fp=0.1)
    thresholds, path = original.thresholds.copy(), tmp_path / "detector.safetensors"
    expected = nbsupport.fit_detector(model, training, traffic, fp=0.1)
    detector = original.recalibrate_threshold(traffic.repeat(2, 1, 1, 1))
    assert np.array_equal(original.thresholds, thresholds)
    assert not np.array_equal(detector.thresholds, thresholds)
    assert np.array_equal(detector.at(0.02).thresholds, expected.at(0.02).thresholds)
    detector.save(path)
    for recalibrated in (detector, nbsupport.load_detector(path, model)):
        verdicts = recalibrated.verdicts(images)
        assert verdicts["p_value"] == pytest.approx(expected.p_value(images), abs=0.002)
        assert np.array_equal(verdicts["flagged"], recalibrated.flag(images))
        assert verdicts["predicted"].tolist() == model(images / 255).argmax(1).tolist()
    with pytest.raises(nbsupport.InputError, match="at least 9 calibration images"):
        original.recalibrate_threshold(traffic[:8].repeat(5, 1, 1, 1))


def test_duplicates_count_once():
    model, images = build_case(200)
    training, calibration = images[:100], images[100:]
    expected = nbsupport.fit_detector(model, training, calibration)
    repeated = torch.cat([calibration.repeat_interleave(40, 0), training[:3]]) / 255
    detector = nbsupport.fit_detector(model, training.repeat(3, 1, 1, 1), repeated)
    assert np.array_equal(detector.calibration_scores, expected.calibration_scores)
    assert np.array_equal(detector.p_value(images), expected.p_value(images))


def test_log_softmax_does_not_change_fitted_scores():
    model, images = build_case(400)
    expected, scores = (
        nbsupport.fit_detector(network, images[:300], images[300:]).score(images)
        for network in (model, nn.Sequential(model, nn.LogSoftmax(1)))
    )
    np.testing.assert_allclose(scores, expected, rtol=1e-3)


@pytest.mark.parametrize("name", DETECTORS)
def test_fit_is_independent_of_dtype_and_preserves_random_state(name):
    model, images = build_case(140)
    settings = FAST_SETTINGS.get(name, {})
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1].copy()
    python_state = random.getstate()
    expected, scores = (
        nbsupport.fit_detector(name, model, values[:100], values[100:], **settings).score(values)
        for values in (images / 255, images)
    )
    assert np.array_equal(scores, expected)
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert np.array_equal(np.random.get_state()[1], numpy_state)
    assert random.getstate() == python_state


def test_scoring_converts_one_batch_at_a_time(monkeypatch):
    model, images = build_case(400, size=64)
    detector = nbsupport.fit_detector("max_softmax", model, images[:8], images[8:40])
    batch_sizes, convert_images = [], nbsupport.inputs.convert_images

    def record_conversion(batch):
        assert batch.dtype == torch.uint8
        batch_sizes.append(len(batch))
        return convert_images(batch)

    monkeypatch.setattr("nbsupport.detectors.batch.convert_images", record_conversion)
    detector.flag(images.numpy())
    assert sum(batch_sizes) == 400
    assert max(batch_sizes) <= 4 * detector.network.batch_size < 100


@pytest.mark.parametrize("name", ["mahalanobis", "distance_deviation"])
def test_wide_layer_is_subsampled(name, monkeypatch):
    model, images = build_case(200, hidden_count=101)
    with monkeypatch.context() as patch:  # scoring must follow the fit, not the current limit
        patch.setattr("nbsupport.surrogates.features.MAX_ACTIVATION_CHANNELS", 10)
        detector = nbsupport.fit_detector(name, model, images[:100], images[100:])
    assert np.array_equal(detector.score(images[100:]), detector.calibration_scores)
    fitted = detector.scorer
    array = (
        fitted.whitening_matrices["3"] if name == "mahalanobis" else fitted.surrogates.features.mean
    )
    assert len(array) == 10


def test_signals_of_no_images_are_empty():
    model, images = build_case(40)
    detector = nbsupport.fit_detector("max_softmax", model, images[:8], images[8:])
    signals = detector.scorer.compute_signals_batched(detector.network, images[:0], ["max_softmax"])
    assert {name: len(values) for name, values in signals.items()} == {
        "max_softmax": 0,
        "predicted": 0,
    }
