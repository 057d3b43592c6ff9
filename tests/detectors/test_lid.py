import numpy as np
import pytest
import torch

import nbsupport
from nbsupport.detectors.lid import estimate_lid


def test_estimate_matches_closed_form():
    reference = torch.tensor([[1.0], [-2], [4], [9]])
    estimate = estimate_lid(torch.zeros(1, 1), reference, 3)
    assert float(estimate) == pytest.approx(-3 / np.log(1 / 4 * 2 / 4))


@pytest.mark.parametrize("dimension", [2, 5])
def test_estimate_recovers_dimension_of_subspace(dimension):
    generator = torch.Generator().manual_seed(0)
    basis = torch.linalg.qr(torch.randn(30, dimension, generator=generator)).Q
    points = (torch.rand(20_000, dimension, generator=generator) - 0.5) @ basis.T
    estimates = estimate_lid(points[:100] / 3, points[100:], 50)
    assert float(estimates.mean()) == pytest.approx(dimension, rel=0.1)


@pytest.mark.parametrize("reference", [torch.zeros(40, 40), torch.eye(40), torch.eye(40).cumsum(0)])
def test_estimate_and_gradient_are_finite_for_zero_and_equal_distances(reference):
    points = torch.cat([reference[:1], torch.zeros(1, 40)]).requires_grad_()
    estimates = estimate_lid(points, reference, 5)
    assert estimates.isfinite().all()
    assert torch.autograd.grad(estimates.sum(), points)[0].isfinite().all()


def test_given_examples_replace_generated_ones(model, study, monkeypatch):
    images = study.cnn.images("training", 900)
    labels = model(images[:200]).argmax(1)
    examples = nbsupport.attack("fgsm", model, images[:200], labels, eps=0.3).images
    default = nbsupport.fit_detector("lid", model, images[200:600], images[600:])
    monkeypatch.delattr("nbsupport.detectors.lid.attack")
    detector = nbsupport.fit_detector(
        "lid", model, images[200:600], images[600:], adversarial_images=examples[:100].numpy()
    )
    assert detector.flag(examples[100:]).mean() > default.flag(examples[100:]).mean() > 0.05


def test_model_without_gradient_gets_gradient_free_examples(linear):
    model = linear[0]
    model.register_forward_pre_hook(lambda _, inputs: (inputs[0] * 255).round() / 255)
    images = torch.rand(300, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    detector = nbsupport.fit_detector("lid", model, images[:200], images[200:])
    assert not detector.network.has_gradient
    assert 0 < detector.flag(images[200:]).sum() <= 5
