"""The robust surrogate's training methods, the choice between them, and its settings."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import nbsupport
from nbsupport import InputError
from nbsupport.detectors import robust_fitting
from nbsupport.detectors.robust_surrogate import compute_disagreement
from nbsupport.seeding import use_seed


def build_case(shape=(1, 4, 4), class_count=3, image_count=400):
    """Return a model with batch norm, and images in one tight cluster for each of its classes."""
    with use_seed(0):
        centres = torch.rand(class_count, *shape)
        noise = 0.1 * torch.randn(image_count, *shape)
        head = nn.Linear(centres[0].numel(), class_count)
    head.weight.data, head.bias.data = 2 * centres.flatten(1), -centres.square().sum((1, 2, 3))
    model = nn.Sequential(nn.BatchNorm2d(shape[0]), nn.Dropout(), nn.Flatten(), head).eval()
    return model, (centres[torch.arange(image_count) % class_count] + noise).clamp(0, 1)


def fit_surrogate(model, images, **settings):
    settings = {"steps": 40, "width": 4} | settings
    return nbsupport.fit_detector("robust_surrogate", model, images[100:], images[:100], **settings)


def test_disagreement_covers_classes_within_tolerance():
    logits = torch.tensor([[5, 4.95, 0], [5, 4.8, 0], [0, 0, 9]])
    surrogate_logits = torch.tensor([[3.0, 1, 0], [3, 1, 0], [3, 3, -1]])
    assert compute_disagreement(logits, surrogate_logits, 0.1).tolist() == [2, -2, 4]


@pytest.mark.parametrize(
    ("shape", "class_count"), [((1, 1, 9), 2), ((3, 5, 7), 20), ((1, 13, 9), 3)]
)
def test_default_certifies_separable_data(shape, class_count):
    model, images = build_case(shape, class_count)
    detector = fit_surrogate(model, images, steps=100 if class_count > 3 else 25)
    assert "certified training: agrees with the model on" in repr(detector)
    assert "too little" not in repr(detector)
    assert np.mean(detector.certify_radius(images[:10]) >= 8 / 255) > 0.6


def test_default_switches_to_adversarial_training_if_little_is_certified(monkeypatch):
    monkeypatch.setattr(robust_fitting, "verify_margins", lambda *_: torch.tensor([False]))
    model, images = build_case()
    detector = fit_surrogate(model, images)
    assert "adversarial training, no certificate" in repr(detector)
    assert not detector.certify_radius(images).any()
    assert "certified training" in repr(fit_surrogate(model.double(), images))


def test_surrogate_below_min_robust_rate_is_reported():
    assert "too little to be of use" in repr(fit_surrogate(*build_case(), eps=0.9, steps=3))


def test_adversarial_training_leaves_model_unchanged_and_can_be_saved(tmp_path):
    model, images = build_case()
    state = copy.deepcopy(model.train().state_dict())
    detector = fit_surrogate(model, images, method="adversarial")
    assert all(torch.equal(state[key], value) for key, value in model.state_dict().items())
    assert not torch.equal(detector.scorer.surrogate.weights["3.weight"], state["3.weight"])
    detector.save(tmp_path / "detector")
    loaded = nbsupport.load_detector(tmp_path / "detector", model)
    assert np.array_equal(loaded.score(images), detector.score(images))
    assert repr(loaded) == repr(detector)


def test_adversarial_training_removes_reliance_on_fragile_pixels():
    signs = (torch.arange(400) % 2 * 2 - 1.0).view(-1, 1, 1, 1)
    with use_seed(0):
        images = 0.5 + signs * torch.tensor([0.3] + [0.01] * 7) + 0.005 * torch.randn(400, 1, 1, 8)
    model = nn.Sequential(nn.Flatten(), nn.Linear(8, 2))
    model[1].weight.data = torch.tensor([[-1.0], [1]]) * torch.tensor([0.1] + [1] * 7)
    model[1].bias.data = -model[1].weight.data.sum(1) / 2
    untrained = fit_surrogate(model, images, method="adversarial", steps=1, eps=0.1)
    trained = fit_surrogate(model, images, method="adversarial", steps=100, eps=0.1)
    assert untrained.scorer.robust_rate == 0
    assert trained.scorer.robust_rate > 0.9


def test_fit_is_independent_of_logit_scale():
    model, images = build_case()
    scaled_model = copy.deepcopy(model)
    scaled_model.register_forward_hook(lambda _, inputs, logits: 128 * logits)
    expected, detector = fit_surrogate(model, images), fit_surrogate(scaled_model, images)
    assert np.array_equal(detector.score(images), expected.score(images))
    assert detector.scorer.tie_tolerance == 128 * expected.scorer.tie_tolerance


def test_tie_tolerance_covers_rounding_of_bfloat16_model():
    model, images = build_case()
    scorer = fit_surrogate(model.bfloat16(), images, steps=2).scorer
    assert scorer.tie_tolerance > 2**-6 * model(images.bfloat16()).abs().amax(1).median()


def test_pretrained_surrogate_is_not_trained():
    model, images = build_case()
    expected = fit_surrogate(model, images).scorer
    scorer = fit_surrogate(model, images, pretrained=expected.surrogate).scorer
    assert scorer.surrogate is expected.surrogate
    assert replace(scorer, surrogate=None) == replace(expected, surrogate=None)
    for other_case in (build_case(shape=(1, 8, 8)), build_case(class_count=4)):
        with pytest.raises(InputError, match="pretrained was trained for another"):
            fit_surrogate(*other_case, pretrained=expected.surrogate)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eps": 8}, "eps must be a number between 0 and 1"),
        ({"eps": "8/255"}, "eps must be a number"),
        ({"method": "ibp"}, "method must be one of auto, certified, adversarial"),
        ({"steps": 0}, "steps must be an integer from 1"),
        ({"width": 10**6}, "width must be an integer from 1"),
        ({"tie_tolerance": -1}, "tie_tolerance must be a finite logit gap"),
        ({"pretrained": "mnist"}, "pretrained must be another detector's"),
    ],
)
def test_invalid_setting_raises_input_error(settings, message):
    with pytest.raises(InputError, match=message):
        fit_surrogate(*build_case(), **settings)


def test_large_images_need_explicit_steps():
    with pytest.raises(InputError, match=r"30,000 values.*Pass steps"):
        fit_surrogate(*build_case((3, 100, 100), image_count=120), steps=None)
