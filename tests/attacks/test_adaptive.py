"""Attacks with `detector=`, against a linear detector whose evading images are known."""

import copy

import pytest
import torch
from scipy.optimize import linprog
from torch import nn

import nbsupport
from nbsupport import InputError
from nbsupport.attacks import ATTACKS
from nbsupport.models.network import Network
from nbsupport.seeding import use_seed

EPS = 16 / 255


class LinearDetector:
    """Flags the images whose dot product with `weights` exceeds `threshold`."""

    def __init__(self, network, weights, threshold, has_gradient):
        self.network, self.weights, self.threshold = network, weights, threshold
        self.has_gradient = has_gradient

    def compute_evasion_loss(self, images):
        excess = images.flatten(1) @ self.weights - self.threshold
        return (excess if self.has_gradient else excess.detach()).relu(), excess > 0

    def compute_surrogate_logits(self, images):
        return None

    def flag(self, images):
        return self.compute_evasion_loss(images)[1].numpy()


def build_problem(slack, has_gradient):
    """Return a binary linear model, 8 copies of an image, their labels and a detector.

    The detector's weights correlate with the attack direction. Its threshold is `slack` above
    the lowest score of a misclassified image within `EPS`, which a linear program gives.
    """
    with use_seed(0):
        direction, noise = torch.randn(2, 64)
    image, weights = torch.full((64,), 128 / 255), direction + noise
    required_gain = 0.5 * EPS * direction.abs().sum()
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2)).requires_grad_(False)
    model[1].weight[:] = torch.stack([0 * direction, direction])
    model[1].bias[:] = torch.tensor([direction @ image + required_gain, 0])
    solution = linprog(
        weights.numpy(), -direction[None].numpy(), [-float(required_gain)], bounds=(-EPS, EPS)
    )
    threshold = weights @ image + solution.fun + slack * EPS * weights.abs().sum()
    images = image.view(1, 1, 8, 8).repeat(8, 1, 1, 1)
    detector = LinearDetector(Network(model, images), weights, threshold, has_gradient)
    return (model, images, [0] * 8), detector


@pytest.mark.parametrize(
    ("name", "settings", "slack", "has_gradient"),
    [
        ("apgd", {}, 0.03, True),
        ("apgd", {"loss": "dlr"}, 0.03, True),
        ("autoattack", {}, 0.03, True),
        ("apgd", {}, 0.4, False),
        ("autoattack", {"steps": 10}, 0.4, False),
        ("square", {"queries": 1500}, 0.4, False),
    ],
)
def test_adaptive_attack_finds_the_evading_region(name, settings, slack, has_gradient):
    problem, detector = build_problem(slack, has_gradient)
    oblivious = nbsupport.attack("apgd", *problem, eps=EPS, steps=5)
    assert oblivious.fooled.all()
    assert oblivious.evaded is None
    assert detector.flag(oblivious.images).all()
    result = nbsupport.attack(name, *problem, eps=EPS, detector=detector, **settings)
    assert result.evaded.all()
    assert (result.images - problem[1]).abs().max() <= EPS + 1e-6


def test_misclassified_image_is_not_evaded_if_no_evading_image_exists():
    problem, detector = build_problem(-0.01, has_gradient=True)
    result = nbsupport.attack("apgd", *problem, eps=EPS, steps=20, detector=detector)
    assert result.fooled.all()
    assert not result.evaded.any()


@pytest.fixture(scope="module")
def detector(study, model):
    splits = study.cnn.images("training", 200), study.cnn.images("calibration")
    return nbsupport.fit_detector("feature_squeezing", model, *splits, fp=0.2)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("apgd", {"eps": 0.1, "steps": 20}),
        ("apgd", {"eps": 2.0, "steps": 20, "norm": 2}),
        ("autoattack", {"eps": 0.2, "steps": 10, "queries": 20, "target_classes": [2, 4]}),
        ("square", {"eps": 0.2, "queries": 100}),
        ("sparse", {"pixels": 30, "queries": 100}),
        ("spatial", {"angle_count": 3, "shift_count": 3}),
    ],
)
def test_evaded_is_the_detectors_decision_on_the_8_bit_image(
    name, settings, detector, model, correct
):
    result = nbsupport.attack(name, model, *correct, detector=detector, **settings)
    saved_images = (255 * result.images).round().byte()
    is_success = result.fooled if result.hit is None else result.hit
    assert torch.equal(result.evaded, is_success & ~torch.tensor(detector.flag(saved_images)))
    assert result.evaded.float().mean() >= 0.5


@pytest.mark.parametrize("name", [name for name in ATTACKS if not ATTACKS[name].accepts_detector])
def test_oblivious_attack_rejects_detector(name, detector, model, correct):
    with pytest.raises(InputError, match=r"cannot use a detector.*apgd"):
        nbsupport.attack(name, model, *correct, detector=detector)


def test_detector_of_another_model_or_type_is_rejected(detector, model, correct):
    other_model = copy.deepcopy(model)
    other_model[-1].weight.data[0] *= 1.2
    with pytest.raises(InputError, match="fitted for another model"):
        nbsupport.attack("apgd", other_model, *correct, detector=detector)
    with pytest.raises(InputError, match="fit_detector or load_detector, not 'fused'"):
        nbsupport.attack("apgd", model, *correct, detector="fused")


class RoundingModel(nn.Sequential):
    def forward(self, images):
        return super().forward((255 * images).round() / 255)


@pytest.mark.parametrize("name", ATTACKS)
def test_model_without_gradient_is_attacked_or_rejected(name, linear):
    model, images, labels = linear
    arguments = name, RoundingModel(model), images, labels
    settings = {
        "square": {"eps": 0.3},
        "spatial": {"angle_count": 3},
        "descent": {"targets": labels},
    }
    if ATTACKS[name].needs_gradient:
        with pytest.raises(InputError, match="gradient"):
            nbsupport.attack(*arguments, **settings.get(name, {}))
    else:
        assert nbsupport.attack(*arguments, **settings.get(name, {})).fooled.all()
