"""The contract that every detector satisfies."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch import nn

import nbsupport
from nbsupport import InputError
from nbsupport.attacks.criterion import Criterion
from nbsupport.attacks.white_box import run_orthogonal_pgd
from nbsupport.detectors import DETECTORS
from nbsupport.models.architectures import build_model

FAST_SETTINGS = {
    "magnet": {"steps": 200},
    "pixeldefend": {"steps": 30, "width": 8, "depth": 1},
    "robust_surrogate": {"steps": 60, "width": 4},
}


@pytest.fixture(scope="module")
def clean_splits(study):
    """Training, calibration and test images, all outside the CNN's training set."""
    data = study.data.dataset
    return (data.images[data.training_set_size :][:2000] / 255).split([600, 700, 700])


@pytest.fixture(scope="module", params=DETECTORS)
def detector(request, model, clean_splits):
    name = request.param
    return nbsupport.fit_detector(
        name, model, *clean_splits[:2], fp=0.1, **FAST_SETTINGS.get(name, {})
    )


def test_false_positive_rate_matches_fp(detector, clean_splits):
    flags, p_values = detector.flag(clean_splits[2]), detector.p_value(clean_splits[2])
    assert flags.shape == p_values.shape == (700,)
    assert np.array_equal(flags, p_values <= 0.1)
    pooled_flags = detector.score(clean_splits[2]) > detector.threshold
    assert 0.05 < pooled_flags.mean() < 0.15  # three standard errors
    assert 0.5 * pooled_flags.sum() < flags.sum() <= pooled_flags.sum()  # the classes' thresholds
    assert detector.flag(clean_splits[1]).mean() <= 0.1


@pytest.fixture(scope="module")
def attacked(model, clean_splits):
    """200 source images, and their adversarial examples from each of three attacks."""
    sources = clean_splits[2][:200]
    labels = model(sources).argmax(1)
    attacks = {"deepfool": {}, "pgd": {"eps": 0.3, "steps": 20}, "jsma": {}}
    return sources, [
        nbsupport.attack(name, model, sources, labels, **settings).images
        for name, settings in attacks.items()
    ]


def test_adversarial_examples_score_higher_than_sources(detector, attacked):
    sources, example_sets = attacked
    source_scores = detector.score(sources)
    rates = [np.mean(detector.score(examples) > source_scores) for examples in example_sets]
    assert max(rates) >= 0.7


def test_scores_are_independent_of_batch(detector, correct):
    images, expected = correct[0], detector.score(correct[0])
    for batch_size in (1, 7):
        scores = np.concatenate(
            [detector.score(batch) for batch in images.flip(0).split(batch_size)]
        )
        np.testing.assert_allclose(scores[::-1], expected, rtol=2e-3, atol=1e-5)


def test_save_and_load_preserve_scores(detector, model, correct, tmp_path):
    detector.save(tmp_path / "detector")
    loaded = nbsupport.load_detector(tmp_path / "detector", model)
    assert np.array_equal(loaded.score(correct[0]), detector.score(correct[0]))
    assert np.array_equal(loaded.thresholds, detector.thresholds)
    assert loaded.fp == detector.fp
    with safe_open(tmp_path / "detector", "pt") as file:
        assert '"parquet"' not in file.metadata()["tree"]


def test_loaded_detector_is_thread_safe_and_draws_no_random_numbers(
    detector, model, clean_splits, tmp_path
):
    detector.save(tmp_path / "detector")
    random_state, batches = torch.get_rng_state(), clean_splits[2][:64].split(8)
    loaded = nbsupport.load_detector(tmp_path / "detector", model)
    with ThreadPoolExecutor(4) as pool:
        scores = list(pool.map(loaded.score, batches))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert np.array_equal(scores, [detector.score(batch) for batch in batches])


def test_evasion_loss_has_gradient_after_use_in_inference_mode(detector, model, correct, tmp_path):
    detector.save(tmp_path / "detector")
    with torch.inference_mode():
        loaded = nbsupport.load_detector(tmp_path / "detector", model).at(0.9)
        loaded.flag(correct[0])
    images = correct[0].clone().requires_grad_()
    loss, _ = loaded.compute_evasion_loss(images)
    assert torch.autograd.grad(loss.sum(), images)[0].any()


def test_constant_added_to_logits_changes_no_score(detector, model, correct, tmp_path):
    detector.save(tmp_path / "detector")
    shifted_model = copy.deepcopy(model)
    shifted_model.register_forward_hook(lambda _, inputs, logits: logits.log_softmax(1) + 7)
    scores = nbsupport.load_detector(tmp_path / "detector", shifted_model).score(correct[0])
    np.testing.assert_allclose(scores, detector.score(correct[0]), rtol=2e-3, atol=1e-4)


def test_reason_is_set_only_for_flagged_images(detector, clean_splits):
    reasons = detector.reason(clean_splits[2])
    assert np.array_equal(reasons != "", detector.flag(clean_splits[2]))
    assert set(reasons) <= {"", *map(str, detector.rule.members)}


def test_evasion_loss_matches_decisions_and_enables_evasion(detector, clean_splits, correct):
    images, labels = (tensor[:6] for tensor in correct)
    loss, flagged = detector.compute_evasion_loss(clean_splits[2][:100].clone().requires_grad_())
    assert np.array_equal(flagged, detector.flag(clean_splits[2][:100]))
    assert (loss[flagged] > 0).all()
    criterion = Criterion(labels.to(detector.network.device), detector=detector)
    examples = run_orthogonal_pgd(detector.network, images, criterion, steps=40)
    evaded = (detector.network.predict(examples) != labels).numpy() & ~detector.flag(examples)
    assert evaded.sum() >= 4
    assert np.array_equal(evaded, (examples != images).flatten(1).any(1))


def test_flag_rejects_nan_and_wrong_shape(detector, correct):
    with pytest.raises(InputError, match="NaN"):
        detector.flag(correct[0] * torch.nan)
    with pytest.raises(InputError, match="Expected images of shape"):
        detector.flag(correct[0][..., :20])


@pytest.mark.parametrize("name", DETECTORS)
def test_model_in_train_mode_gives_eval_scores(name):
    model = nn.Sequential(nn.Dropout(), build_model("densenet", 3, 3, depth=7, width=4))
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(160, 3, 1, 1, generator=generator) * torch.rand(
        160, 3, 12, 20, generator=generator
    )
    model[1][-1].bias.data -= model.eval()(images).mean(0).detach()  # so that all classes occur
    settings = dict.fromkeys(FAST_SETTINGS.get(name, {}), 3)
    expected = nbsupport.fit_detector(name, model, images[:100], images[100:], **settings)
    original_state = copy.deepcopy(model.train().state_dict())
    detector = nbsupport.fit_detector(name, model, images[:100], images[100:], **settings)
    assert np.array_equal(detector.score(images), expected.score(images))
    assert all(layer.training and not layer._forward_pre_hooks for layer in model.modules())
    assert all(torch.equal(original_state[key], value) for key, value in model.state_dict().items())


def test_ensemble_is_calibrated_jointly(model, clean_splits):
    members = ["knn", "tree", "bayes", "lr", "svm"]
    detector = nbsupport.fit_detector(
        "joint", model, *clean_splits[:2], space="hog", members=members, votes=2
    )
    assert detector.rule.signals[:5] == [f"prediction/hog/{member}" for member in members]
    assert 0.03 <= detector.flag(clean_splits[1]).mean() <= 0.05


@pytest.mark.parametrize(
    ("name", "calibration", "settings", "message"),
    [
        ("nothing", slice(600, 900), {}, "Choose from: prediction_deviation"),
        ("joint", slice(600, 610), {}, "at least 19 calibration images"),
        ("joint", slice(600, 900), {"fp": 5}, "0.05 for 5%"),
        ("joint", slice(500, 700), {}, "100 of the 200 calibration images are also training"),
        ("joint", [600, 601] * 100, {}, "at least 19 calibration images, but there are 2 distinct"),
        ("joint", slice(600, 900), {"fit_size": 10**6}, "fit_size must be an integer from 2"),
        ("joint", slice(600, 900), {"members": []}, "members is empty"),
        ("pixeldefend", slice(600, 900), {"width": 10**6}, "width must be an integer from 3"),
        ("pixeldefend", slice(600, 900), {"depth": 10**6}, "depth must be an integer from 0"),
        ("magnet", slice(600, 900), {"steps": 10**12}, "steps must be an integer from 1"),
        ("magnet", slice(600, 900), {"noise": [0.1, 25]}, "noise must be a number from 0 to 1"),
        ("lid", slice(600, 900), {"neighbours": 101}, "neighbours must be an integer from 2"),
        ("lid", slice(600, 900), {"adversarial_images": np.zeros((4, 1, 9, 9))}, "of shape"),
        ("joint", slice(600, 900), {"member": "svm"}, "Its settings: space, members"),
        ("joint", slice(600, 900), {"space": "pixels"}, "No feature space"),
        (
            "confidence_drop",
            slice(600, 900),
            {"members": "tree", "grids": {"tree": {"leaf_size": [1]}}},
            "never flag",
        ),
    ],
)
def test_invalid_arguments_raise_input_error(
    name, calibration, settings, message, model, clean_splits
):
    with pytest.raises(InputError, match=message):
        nbsupport.fit_detector(
            name, model, clean_splits[0], torch.cat(clean_splits)[calibration], **settings
        )


def test_minimum_calibration_size_can_flag(model, clean_splits):
    detector = nbsupport.fit_detector(model, clean_splits[0], clean_splits[1][:19])
    assert detector.threshold == detector.calibration_scores.max()
    assert detector.flag(torch.rand(8, 1, 28, 28, generator=torch.Generator().manual_seed(0))).any()


@pytest.mark.parametrize("name", ["prediction_deviation", "joint"])
@pytest.mark.parametrize("member", ["knn", "tree"])
def test_inaccurate_surrogate_meets_low_fp(name, member, model, clean_splits):
    detector = nbsupport.fit_detector(
        name, model, *clean_splits[:2], fp=0.01, space="raw", members=member
    )
    assert np.sum(detector.score(clean_splits[1]) > detector.threshold) in (6, 7)  # no ties
    assert 0 < detector.flag(clean_splits[1]).sum() <= 7  # the bound for each class removes some
