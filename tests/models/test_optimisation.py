"""The optimised layers, compared with torch's."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from nbsupport.models.network import Network
from nbsupport.seeding import use_seed
from tests.models.forms import FORMS, IMAGES, build_form


def assert_layer_matches_torch(layer, height, width):
    with use_seed(0):
        images = torch.rand(3, 1, height, width)
        model = nn.Sequential(layer, nn.Flatten(), nn.Linear(layer(images)[0].numel(), 3))
    network, x = Network(model, images), images.clone().requires_grad_()
    expected = model(x)
    logits, gradients = network.compute_gradients(images, lambda z, indices: z)
    assert torch.allclose(network(images), expected, atol=1e-5)
    assert torch.allclose(logits, expected, atol=1e-5)
    for gradient, column in zip(gradients, expected.T, strict=True):
        expected_gradient = torch.autograd.grad(column.sum(), x, retain_graph=True)[0]
        assert torch.allclose(gradient, expected_gradient, atol=1e-5)
    assert type(model[0]).__module__.startswith("torch.")
    return network.module[0]


def draw_pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(draw_pairs(1, 4), draw_pairs(1, 3), draw_pairs(0, 3), draw_pairs(1, 2), draw_pairs(7, 12))
def test_single_channel_convolution_matches_torch_for_any_geometry(
    size, stride, padding, dilation, shape
):
    layer = nn.Conv2d(1, 5, size, stride, padding, dilation)
    assert type(assert_layer_matches_torch(layer, *shape)) is not nn.Conv2d


@given(draw_pairs(2, 9))
def test_fast_max_pool_matches_torch_on_odd_and_even_sizes(shape):
    assert type(assert_layer_matches_torch(nn.MaxPool2d(2), *shape)) is not nn.MaxPool2d


@pytest.mark.parametrize(
    "layer",
    [
        nn.MaxPool2d(2, ceil_mode=True),
        nn.MaxPool2d(2, 1),
        nn.MaxPool2d(2, padding=1),
        nn.MaxPool2d(2, dilation=2),
        nn.MaxPool2d(3, 2),
        nn.Conv2d(1, 2, 3, padding="same"),
        nn.Conv2d(1, 2, 3, padding=1, padding_mode="reflect"),
    ],
    ids=str,
)
def test_unsupported_layers_are_not_replaced(layer):
    assert type(assert_layer_matches_torch(layer, 7, 9)) is type(layer)


@pytest.mark.parametrize(
    ("name", "remaining_norms"),
    [
        ("plain", []),
        ("straight_through", []),
        ("linear_subclass", []),
        ("view", []),
        ("float64", []),
        ("conv_called_twice", ["norm2"]),
        ("conv_output_used_twice", ["norm2"]),
        ("forward_hook", ["norm2"]),
        ("rare_branch", ["norm1", "norm2"]),
    ],
)
def test_batch_norms_are_folded_wherever_that_is_exact(name, remaining_norms):
    layers = Network(build_form(FORMS[name]), IMAGES).module.named_modules()
    assert [key for key, layer in layers if isinstance(layer, nn.BatchNorm2d)] == remaining_norms


@pytest.mark.parametrize(
    ("single_pass", "expected"), [(True, [2, 1]), (False, [2, 1, 1, 1])], ids=["plain", "optimised"]
)
def test_validation_runs_few_probe_images(single_pass, expected):
    batch_sizes, model = [], build_form(FORMS["plain"])
    model.register_forward_pre_hook(lambda layer, args: batch_sizes.append(len(args[0])))
    Network(model, IMAGES[2:6], single_pass=single_pass)
    assert batch_sizes == expected
