"""The bounds against an independent implementation, and against exhaustive search."""

import pytest
import torch

from nbsupport.robust import crown, intervals
from nbsupport.robust.architecture import CertifiableNetwork
from nbsupport.robust.intervals import Interval, build_input_interval
from nbsupport.robust.layers import AffineLayer, compute_logits, compute_margins
from nbsupport.robust.radius import find_certified_levels
from nbsupport.seeding import use_seed
from tests.robust import dense_bounds


def build_case(shape, deep_stages=(), image_count=4):
    """Return random float64 layers, 8-bit images with saturated pixels, and their classes."""
    with use_seed(0):
        module = CertifiableNetwork(shape, 4, 3, 12, deep_stages)
        images = torch.randint(-40, 296, (64, *shape)).clamp(0, 255) / 255
    layers = [layer.to("cpu", torch.float64) for layer in module(images)[0]]
    images = images[:image_count].double()
    return layers, images, compute_logits(layers, images).argmax(1)


def compute_bounds(method, layers, images, classes, eps):
    ball = build_input_interval(images, eps)
    if method == "ibp":
        return intervals.compute_ibp_bounds(layers, ball, classes)
    targets = torch.full((len(images), len(layers[-1].bias)), torch.inf, dtype=images.dtype)
    return crown.compute_crown_bounds(layers, ball, classes, targets)


def compute_oracle_error(method, shape, deep_stages, eps):
    layers, images, classes = build_case(shape, deep_stages)
    matrices = dense_bounds.build_matrices(layers, shape)
    expected = [
        torch.tensor(dense_bounds.bound_margins(matrices, image, eps, label, method == "crown"))
        for image, label in zip(images, classes.tolist(), strict=True)
    ]
    bounds = compute_bounds(method, layers, images, classes, eps)
    return (bounds - torch.stack(expected)).abs().max()


@pytest.mark.parametrize("method", ["ibp", "crown"])
@pytest.mark.parametrize("eps", [0, 0.004, 0.05])
@pytest.mark.parametrize(
    ("shape", "deep_stages"), [((1, 8, 8), ()), ((3, 11, 9), (0, 1)), ((1, 2, 5), ())]
)
def test_bounds_equal_dense_implementation(method, eps, shape, deep_stages, monkeypatch):
    monkeypatch.setattr(crown, "SLOPE_STEPS", 0)
    assert compute_oracle_error(method, shape, deep_stages, eps) < 1e-9


def test_each_method_is_tighter_than_previous(monkeypatch):
    case = build_case((1, 8, 8), (1,))
    optimised = compute_bounds("crown", *case, 0.01)
    monkeypatch.setattr(crown, "SLOPE_STEPS", 0)
    plain, ibp = compute_bounds("crown", *case, 0.01), compute_bounds("ibp", *case, 0.01)
    assert (optimised >= plain).all()
    assert (plain >= ibp).all()
    assert optimised.sum() > plain.sum() > ibp.sum()


def compute_exhaustive_slack(method):
    """Return the true minimum margins over all 3**9 8-bit images within 1/255, less the bounds."""
    with use_seed(0):
        image = torch.tensor([0, 255, 128, 127, 129, 128, 126, 128, 130.0]).double() / 255
        geometry = [((4, 1, 3, 3), 1, 1), ((4, 4, 3, 3), 2, 1), ((8, 4, 2, 2), 1, 0)]
        layers, activations = [], image.view(1, 1, 3, 3)
        for shape, stride, padding in [*geometry, ((4, 8, 1, 1), 1, 0)]:
            layer = AffineLayer(3 * torch.randn(shape).double(), None, stride, padding)
            # Each channel has a unit at its ReLU's kink, where the relaxation matters.
            layers.append(
                AffineLayer(layer.weight, -layer(activations)[0, :, 0, 0], stride, padding)
            )
            activations = layers[-1](activations).relu()
    offsets = torch.cartesian_prod(*[torch.tensor([-1.0, 0, 1]).double()] * 9) / 255
    logits = compute_logits(layers, (image + offsets).clamp(0, 1).view(-1, 1, 3, 3))
    minima = (logits[:, :, None] - logits[:, None]).amin(0)
    images = image.view(1, 1, 3, 3).repeat(4, 1, 1, 1)
    return minima - compute_bounds(method, layers, images, torch.arange(4), 1 / 255)


@pytest.mark.parametrize("method", ["ibp", "crown"])
def test_bounds_hold_for_every_8_bit_image_in_ball(method):
    assert compute_exhaustive_slack(method).min() >= -1e-9


def test_checks_detect_unsound_relaxation(monkeypatch):
    relax_relu = crown._relax_relu
    monkeypatch.setattr(
        crown,
        "_relax_relu",
        lambda bounds: relax_relu(bounds)._replace(intercept=torch.zeros_like(bounds.lower)),
    )
    assert compute_exhaustive_slack("crown").min() < -1e-3
    monkeypatch.setattr(crown, "SLOPE_STEPS", 0)
    assert compute_oracle_error("crown", (1, 8, 8), (), 0.05) > 1e-3


def test_checks_detect_unsound_intervals(monkeypatch):
    def propagate_without_absolute_value(layer, inputs):
        ends = layer(inputs.lower), layer(inputs.upper)
        return Interval(torch.minimum(*ends), torch.maximum(*ends))

    monkeypatch.setattr(intervals, "propagate_interval", propagate_without_absolute_value)
    assert compute_exhaustive_slack("ibp").min() < -1e-3
    assert compute_oracle_error("ibp", (1, 8, 8), (), 0.05) > 1e-3


def test_folded_layers_give_training_logits():
    with use_seed(0):
        module, images = CertifiableNetwork((3, 40, 37), 5, 4, 8, (0,)), torch.rand(9, 3, 40, 37)
    layers, logits = module(images)
    torch.testing.assert_close(compute_logits(layers, images), logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("pixels", "min_margin", "expected"),
    [
        ([200, 100], 0, 49),  # at 50 the margin is 0, which does not exceed the threshold
        ([200.4, 99.6], 0, 50),
        ([200, 100], 41, 29),
        ([200, 100], 100, 0),
        ([255, 0], -100, 177),
        ([200, 100], -256, 255),  # only clipping to [0, 1] keeps the margin above this
    ],
)
def test_radius_of_linear_margin_equals_closed_form(pixels, min_margin, expected):
    identity = torch.eye(2)
    layers = [
        AffineLayer(255 * identity.view(2, 1, 1, 2), torch.zeros(2)),
        AffineLayer(identity.view(2, 2, 1, 1), torch.zeros(2)),
    ]
    images, classes = torch.tensor(pixels).view(1, 1, 1, 2) / 255, torch.tensor([0])
    margin = compute_margins(compute_logits(layers, images), classes)[0, 1]
    assert margin == pytest.approx(pixels[0] - pixels[1])
    min_margins = torch.tensor([[-torch.inf, min_margin]])
    assert find_certified_levels(layers, images, classes, min_margins).item() == expected
