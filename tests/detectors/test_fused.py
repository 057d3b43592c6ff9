import re
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import mahalanobis
from torch import nn

import nbsupport
from nbsupport import InputError
from nbsupport.attacks.controls import CONTROLS
from nbsupport.attacks.pixels import quantise_images
from nbsupport.detectors import fused_fitting
from nbsupport.detectors.augmentation import corrupt_randomly
from nbsupport.detectors.calibration import NegativeLogP
from nbsupport.detectors.density import ClassGaussians
from nbsupport.detectors.fused import compute_moments
from nbsupport.detectors.fusion import Fusion, WeightedOr
from nbsupport.detectors.pixel_features import compute_pixel_features, estimate_noise
from nbsupport.models.shipped import load_shipped_model
from nbsupport.seeding import use_seed
from tests.robust.test_certificate import count_evasions_in_balls


@pytest.fixture(scope="module")
def fused_case(study):
    """The default detector of the shipped network, and correctly classified test images."""
    model, data = load_shipped_model("fashion_mnist"), study.data.dataset
    indices = data.training_set_size + torch.randperm(
        2500, generator=torch.Generator().manual_seed(0)
    )
    images, labels = data.images[indices] / 255, data.labels[indices]
    detector = nbsupport.fit_detector(model, images[:1200], images[1200:1800])
    correct_indices = (
        1800 + (detector.network.predict(images[1800:1840]) == labels[1800:1840]).nonzero()[:, 0]
    )
    return detector, images[correct_indices], labels[correct_indices]


@pytest.mark.parametrize(
    ("name", "settings", "reasons"),
    [
        ("cw", {"steps": 40}, {"margin", "fragility"}),
        ("fgsm", {"eps": 0.3}, {"density", "noise"}),
        ("pgd", {"eps": 8 / 255, "steps": 20}, {"drift", "fragility"}),
    ],
)
def test_attack_is_detected_by_expected_signal(name, settings, reasons, fused_case):
    detector, images, labels = fused_case
    result = nbsupport.attack(name, detector.network, images, labels, **settings)
    signal_names = [
        reason.removeprefix("fused/") for reason in detector.reason(result.images[result.fooled])
    ]
    assert np.mean(np.array(signal_names) != "") > 0.9
    assert max(set(signal_names), key=signal_names.count) in reasons


def test_score_costs_four_forward_passes(fused_case):
    detector, images, _ = fused_case
    batch_sizes = []
    with detector.network.module.register_forward_pre_hook(
        lambda _, x: batch_sizes.append(len(x[0]))
    ):
        detector.score(images)
    assert sum(batch_sizes) == 4 * len(images)


def test_mirror_view_has_low_weight_for_digit_model(fused_case, study):
    images = study.cnn.images("training", 900)
    digit_detector = nbsupport.fit_detector(load_shipped_model("mnist"), images[:800], images[800:])
    assert digit_detector.scorer.view_weights[0] < 0.2 < fused_case[0].scorer.view_weights[0]


def test_mahalanobis_distance_matches_scipy():
    with use_seed(0):
        labels = torch.arange(6000) % 2
        values = torch.randn(6000, 3) @ (torch.eye(3) + 0.4) + labels[:, None]
    means = torch.stack([values[labels == label].mean(0) for label in (0, 1)])
    precision = (values - means[labels]).T.cov().inverse()
    expected = [mahalanobis(values[index], means[index % 2], precision) for index in range(20)]
    log_distances = ClassGaussians.fit(values, labels, 5).compute_log_distance(
        values[:20], labels[:20]
    )
    assert (log_distances / 2).exp().tolist() == pytest.approx(expected, rel=0.02)


def test_moments_match_mean_and_std_for_maps_and_tokens():
    maps = torch.rand(2, 3, 4, 5)
    expected = torch.cat([maps.mean((2, 3)), maps.std((2, 3), correction=0)], 1)
    assert torch.allclose(compute_moments(maps), expected, atol=1e-4)
    assert torch.allclose(compute_moments(maps.flatten(2).mT), expected, atol=1e-4)
    assert compute_moments(torch.rand(2, 1000)).shape == (2, 250)


def test_fusion_is_l2_norm_of_log_p_values():
    reference = dict.fromkeys("ab", np.arange(99.0))
    signals = {"a": np.array([98.0, 0]), "b": np.array([90.0, 98])}  # p = 0.02, 1; 0.1, 0.02
    rule = Fusion(("a", "b"))
    assert rule.score(signals, reference) == pytest.approx(
        [np.hypot(*np.log([50, 10])), np.log(50)]
    )
    assert rule.find_top_member(signals, reference).tolist() == ["a", "b"]


def test_fusion_ranks_signals_among_clean_and_corrupted_images():
    reference = dict.fromkeys("ab", np.arange(49.0))
    corrupted_signals = {"a": torch.arange(49.0, 99), "b": torch.zeros(50)}
    rule = Fusion(("a", "b"), corrupted_signals=corrupted_signals)
    signals = {"a": np.array([48.0, 0]), "b": np.array([0, 48.0])}  # both are the clean maximum
    assert rule.score(signals, reference) == pytest.approx(-np.log([0.52, 0.02]))


def test_weighted_or_divides_false_positive_rate_by_weights():
    values = np.random.default_rng(0).normal(size=(2, 3, 20_000))
    reference, signals = (dict(zip("abc", split, strict=True)) for split in values)
    rule = WeightedOr(("a", Fusion(("b", "c"))), weights=(0.8, 0.2))
    is_flagged = rule.score(signals, reference) > -np.log(0.05)
    reasons = rule.find_top_member(signals, reference)[is_flagged]
    rates = [np.sum(reasons == name) / 20_000 for name in "abc"]
    assert rates == pytest.approx([0.04, 0.005, 0.005], rel=0.3)


def test_noise_estimate_ignores_edges_and_matches_gaussian_noise():
    image = torch.full((1, 1, 64, 64), 0.3)
    image[..., 30:] = 0.7
    with use_seed(0):
        noisy = image + 0.01 * torch.randn_like(image)
    assert estimate_noise(image).item() == pytest.approx(0, abs=1e-6)
    # A mixed difference of four pixels has the deviation 2σ, and E|x| = √(2/π) of that.
    assert estimate_noise(noisy).item() == pytest.approx(0.02 * (2 / np.pi) ** 0.5, rel=0.06)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 1, 9), (2, 9, 1), (3, 2, 2), (1, 7, 12)])
def test_pixel_features_and_corruptions_accept_any_image_shape(shape):
    with use_seed(0):
        images = corrupt_randomly(torch.rand(20, *shape))
    assert torch.equal(images, quantise_images(images))
    assert images.shape == (20, *shape)
    assert compute_pixel_features(images).isfinite().sum() == 20 * 15


CORRUPTIONS = CONTROLS | {
    "darker": lambda images: images - 0.1,
    "contrast": lambda images: 0.8 * images + 0.1,
    "gamma": lambda images: images**0.7,
    "gaussian_noise": lambda images: images + 0.03 * torch.randn_like(images),
    "posterise": lambda images: (15 * images).round() / 15,
}


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_benign_corruption_is_rarely_flagged(name, fused_case, study):
    detector, data = fused_case[0], study.data.dataset
    images, labels = data.images[:200] / 255, data.labels[:200]
    with use_seed(0):
        corrupted = quantise_images(CORRUPTIONS[name](images).clamp(0, 1))
    is_correct = detector.network.predict(corrupted) == labels
    assert detector.flag(corrupted[is_correct]).mean() < 0.15  # 10%, and two standard errors


@pytest.fixture(scope="module")
def certified_case():
    """A fused detector with its own surrogate, its model for 2×2 images, and 2,500 such images."""
    with use_seed(0):
        model = nn.Sequential(nn.Flatten(), nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 3))
        nn.init.normal_(model[1].weight, std=2)
        images = torch.randint(256, (2500, 1, 2, 2)) / 255
    model[-1].bias.data -= model(images).mean(0).detach()
    return nbsupport.fit_detector(model, images[500:], images[:500], eps=4 / 255), model, images


def test_no_image_within_certified_radius_evades(certified_case):
    detector, model, images = certified_case
    assert "certified at eps=4/255" in repr(detector)
    assert count_evasions_in_balls(detector, model, images[:200]) == 0


def test_certified_radius_follows_fp_and_is_equal_after_loading(certified_case, tmp_path):
    detector, model, images = certified_case
    radii = detector.certify_radius(images[:60])
    assert np.mean(radii >= 4 / 255) > 0.5
    assert not radii[detector.flag(images[:60])].any()
    assert detector.at(0.01).certify_radius(images[:60]).sum() < radii.sum()
    detector.save(tmp_path / "detector")
    loaded = nbsupport.load_detector(tmp_path / "detector", model)
    assert np.array_equal(loaded.certify_radius(images[:60]), radii)


def test_evasion_loss_is_positive_for_every_flagged_image(certified_case):
    detector, _, images = certified_case
    loss, flagged = detector.compute_evasion_loss(images)
    assert np.array_equal(flagged, detector.p_value(images) <= detector.fp)
    assert loss[flagged].min() > 0
    assert (loss == 0).float().mean() > 0.3
    assert {"", "fused/surrogate"} < set(detector.reason(images)) <= {"", *detector.rule.signals}


def test_given_surrogate_is_used_unless_below_min_robust_rate(certified_case):
    detector, model, images = certified_case
    arguments, robust = (model, images[500:700], images[:500]), detector.scorer.robust
    assert nbsupport.fit_detector(*arguments, robust_surrogate=robust).scorer.robust is robust
    useless = replace(robust, robust_rate=0.05)
    without = nbsupport.fit_detector(*arguments, robust_surrogate=useless)
    assert re.search("no robust surrogate: .* too little to be of use", repr(without))
    assert not without.certify_radius(images[:10]).any()


@pytest.mark.parametrize(
    ("shape", "settings", "reason"),
    [
        ((1, 4, 4), {}, "45 images are left to train it on, under 1,500"),
        ((3, 65, 64), {}, "an image has 12,480 values, over 12,288"),
        ((1, 4, 4), {"robust_surrogate": False}, "robust_surrogate=False"),
    ],
)
def test_repr_gives_reason_for_omitted_surrogate(shape, settings, reason):
    with use_seed(0):
        model = nn.Sequential(nn.Conv2d(shape[0], 3, 1), nn.AdaptiveMaxPool2d(1), nn.Flatten())
        images = torch.rand(90, *shape)
    detector = nbsupport.fit_detector(model, images[:60], images[60:], **settings)
    assert f"no robust surrogate: {reason}" in repr(detector)


@pytest.mark.parametrize("settings", [{"eps": 8}, {"robust_surrogate": "yes"}])
def test_invalid_setting_is_rejected(settings, certified_case):
    _, model, images = certified_case
    with pytest.raises(InputError, match=f"{next(iter(settings))} must be"):
        nbsupport.fit_detector(model, images[:40], images[40:80], **settings)


def test_study_shares_surrogate_with_robust_surrogate_detector(study, monkeypatch):
    expected = study.fitting.get_scorer("robust_surrogate")
    monkeypatch.delattr(fused_fitting.robust_fitting, "train_certified_surrogate")
    assert expected.description in study.fitting.get_scorer("fused").description


@given(*[st.lists(st.integers(0, 330), min_size=1, max_size=6)] * 2)
def test_negative_log_p_is_finite_and_monotonic_for_denormal_scores(
    score_exponents, clean_exponents
):
    scores = np.sort([*(0.1 ** np.array(score_exponents)), 3e-320])
    negative_log_p = NegativeLogP(np.array([*(0.1 ** np.array(clean_exponents)), 0, 5e-320]))(
        scores
    )
    assert np.isfinite(negative_log_p**2).all()
    assert (np.diff(negative_log_p) >= 0).all()


@pytest.mark.parametrize(
    ("name", "options"),
    [("test_vit", {"img_size": (16, 32)}), ("test_convnext", {}), ("test_resnet", {})],
)
@pytest.mark.parametrize("class_count", [2, 1000])
def test_timm_models_meet_fp_with_few_images(name, options, class_count):
    with use_seed(0):
        model = timm.create_model(name, num_classes=class_count, **options)
        images = torch.rand(600, 3, 1, 1) * torch.rand(600, 3, *options.get("img_size", (32, 48)))
    detector = nbsupport.fit_detector("fused", model, images[:80], images[80:340], fp=0.2)
    # With the two sets in both roles, their sampling errors cancel.
    swapped = detector.recalibrate_threshold(images[340:])
    rates = detector.flag(images[340:]).mean(), swapped.flag(images[80:340]).mean()
    assert 0.17 < np.mean(rates) < 0.23
