"""The surrogates of the shipped networks."""

import pytest
import torch

import nbsupport
from nbsupport.data import load_dataset
from nbsupport.detectors import DETECTORS
from nbsupport.models.shipped import load_shipped_model
from nbsupport.robust.crown import compute_crown_bounds
from nbsupport.robust.intervals import build_input_interval, compute_ibp_bounds
from nbsupport.robust.layers import compute_logits
from nbsupport.robust.radius import LOGIT_SLACK
from nbsupport.robust.shipped import RECIPES, load_shipped_surrogate
from nbsupport.study.config.profiles import load_settings

get_profile_settings = DETECTORS["robust_surrogate"].get_profile_settings


@pytest.fixture(scope="module")
def images():
    """Fashion-MNIST images that no shipped network or surrogate was trained on."""
    dataset = load_dataset("fashion_sample")
    return dataset.images[dataset.training_set_size :][:650] / 255


@pytest.mark.parametrize("name", RECIPES)
def test_profile_gets_surrogate_of_current_recipe(name):
    eps = load_settings(name).eps
    assert get_profile_settings(eps, name)["pretrained"].recipe == RECIPES[name][2]
    assert get_profile_settings(eps / 2, name) == {"eps": eps / 2, "pretrained": None}
    assert get_profile_settings(eps, None) == {"eps": eps, "pretrained": None}


def test_fashion_mnist_surrogate_certifies_most_images(images):
    settings = get_profile_settings(8 / 255, "fashion_mnist")
    model = load_shipped_model("fashion_mnist")
    detector = nbsupport.fit_detector(
        "robust_surrogate", model, images[:600], images[600:], **settings
    )
    assert detector.scorer.agreement_rate > 0.85  # of 150 validation images
    assert detector.scorer.robust_rate > 0.6


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist"])
def test_rounding_error_is_far_below_slack(name, images):
    eps = RECIPES[name][0]
    results = []
    for dtype in (torch.float32, torch.float64):
        layers = [layer.to("cpu", dtype) for layer in load_shipped_surrogate(name, eps).layers]
        batch, classes = images[:3].to(dtype), torch.arange(3)
        ball = build_input_interval(batch, eps)
        targets = torch.full((3, 10), torch.inf, dtype=dtype)
        with pytest.MonkeyPatch.context() as patch:  # sign steps would amplify the difference
            patch.setattr("nbsupport.robust.crown.SLOPE_STEPS", 0)
            crown_bounds = compute_crown_bounds(layers, ball, classes, targets)
        ibp_bounds = compute_ibp_bounds(layers, ball, classes)
        results.append(torch.stack([compute_logits(layers, batch), ibp_bounds, crown_bounds]))
    assert (results[0] - results[1]).abs().max() < LOGIT_SLACK / 10
