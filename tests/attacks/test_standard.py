"""APGD, Square, AutoAttack, MI-FGSM and the sparse and spatial attacks, against closed forms."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nbsupport
from nbsupport.attacks.apgd_state import compute_targeted_dlr, list_checkpoints
from nbsupport.attacks.balls import L2Ball
from nbsupport.attacks.criterion import Criterion
from nbsupport.attacks.pixels import compute_l2_norm, normalise_l2, quantise_images
from nbsupport.attacks.spatial import transform_images
from nbsupport.models.network import Network
from nbsupport.seeding import use_seed


def build_linear_problem(class_count, shape=(1, 8, 8), image_count=24):
    """Return a linear model, mid-grey images and their predicted classes."""
    with use_seed(0):
        model = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), class_count, bias=False))
        images = torch.randint(90, 166, (image_count, *shape)) / 255
    model.requires_grad_(False)
    model[1].weight -= model[1].weight.mean(1, keepdim=True)
    return model, images, model(images).argmax(1)


def compute_optimal_margins(model, images, labels, eps, norm):
    """Compute a linear model's highest margin in the ε-ball, from the weights' dual norms."""
    weights, logits = model[1].weight, model(images)
    dual_norms = (weights - weights[labels, None]).norm(p=2 if norm == 2 else 1, dim=2)
    margins = logits - logits.gather(1, labels[:, None]) + eps * dual_norms
    return margins.scatter(1, labels[:, None], -torch.inf).amax(1)


@pytest.mark.parametrize(("norm", "eps"), [(math.inf, 4 / 255), (2, 0.12)])
@pytest.mark.parametrize("class_count", [2, 3, 6])
@pytest.mark.parametrize("name", ["apgd", "autoattack"])
def test_attack_breaks_exactly_the_non_robust_images(name, class_count, norm, eps):
    model, images, labels = problem = build_linear_problem(class_count)
    settings = {"loss": "dlr"} if name == "apgd" else {"queries": 10}
    result = nbsupport.attack(name, *problem, eps=eps, norm=norm, steps=30, **settings)
    is_breakable = compute_optimal_margins(*problem, 0.98 * eps, norm) > 0
    is_robust = compute_optimal_margins(*problem, eps, norm) < 0
    assert is_breakable.any()
    assert is_robust.any()
    assert result.fooled[is_breakable].all()
    assert not result.fooled[is_robust].any()
    assert (result.images - images).flatten(1).norm(p=norm, dim=1).max() <= eps + 1e-7
    assert torch.equal(result.images, quantise_images(result.images))
    assert torch.equal(result.fooled, model(result.images).argmax(1) != labels)


@pytest.mark.parametrize(
    ("name", "settings", "min_fraction"),
    [
        ("apgd", {"eps": 8 / 255, "steps": 10}, 0.9999),
        ("apgd", {"eps": 0.5, "norm": 2, "steps": 10}, 0.99),
        ("mifgsm", {"eps": 8 / 255}, 0.9999),
        ("square", {"eps": 8 / 255, "queries": 1000}, 0.7),
        ("square", {"eps": 0.5, "norm": 2, "queries": 1000}, 0.45),
    ],
)
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 4, 7)])
def test_attack_approaches_optimal_margin(name, settings, min_fraction, shape):
    model, images, _ = build_linear_problem(2, shape, image_count=6)
    model[1].bias = nn.Parameter(torch.tensor([5.0, 0]), requires_grad=False)  # never a success
    labels, eps, norm = torch.zeros(6).long(), settings["eps"], settings.get("norm", math.inf)
    result = nbsupport.attack(name, model, images, labels, **settings)
    clean, measured = (Criterion(labels).compute_margin(model(x)) for x in (images, result.images))
    optimal = compute_optimal_margins(model, images, labels, eps, norm)
    assert ((measured - clean) / (optimal - clean)).min() >= min_fraction
    assert (result.images - images).flatten(1).norm(p=norm, dim=1).max() <= eps + 1e-7


@pytest.mark.parametrize("eps", [0.05, 0.5, 3.0])
@pytest.mark.parametrize("is_sign_vector", [False, True])
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 96, 96)])
def test_l2_projection_is_quantised_within_eps_and_uses_the_budget(eps, is_sign_vector, shape):
    with use_seed(0):
        images, direction = torch.randint(50, 200, (4, *shape)) / 255, torch.randn(4, *shape)
    direction = normalise_l2(direction.sign() if is_sign_vector else direction)
    projected = L2Ball(images, eps).project(images + 2 * eps * direction)
    norms = compute_l2_norm(projected - images)
    assert torch.equal(projected, quantise_images(projected))
    assert 0.95 * eps <= norms.min() <= norms.max() <= eps
    assert ((projected - images) * direction >= 0).all()


@pytest.mark.parametrize("name", ["apgd", "square"])
@pytest.mark.parametrize(("offset", "eps"), [(0, 0), (0.0013, 0.005), (0.0013, 0.05)])
def test_l2_bound_holds_for_tiny_eps_and_off_grid_images(name, offset, eps, linear):
    model, images, labels = linear
    settings = {"steps": 5} if name == "apgd" else {"queries": 20}
    result = nbsupport.attack(name, model, images + offset, labels, norm=2, eps=eps, **settings)
    assert compute_l2_norm(result.images - (images + offset)).max() <= eps
    assert result.unchanged.all() == (eps < 0.05)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("apgd", {"steps": 10}),
        ("apgd", {"steps": 5, "loss": "dlr", "norm": 2, "candidates": 2}),
        ("autoattack", {"eps": 2 / 255, "steps": 5, "queries": 30, "candidates": 2}),
    ],
)
def test_scaling_the_logits_gives_identical_images(name, settings, model, correct):
    scaling = nn.Linear(10, 10, bias=False)
    scaling.weight = nn.Parameter(128 * torch.eye(10))  # a power of 2 is exact in floating point
    expected = nbsupport.attack(name, model, *correct, **settings).images
    scaled = nbsupport.attack(name, nn.Sequential(model, scaling), *correct, **settings).images
    assert torch.equal(scaled, expected)


def test_dlr_loss_and_checkpoints_match_the_paper():
    logits, criterion = torch.tensor([[9.0, 1, 7, 4, 2]]), Criterion(torch.tensor([0]))
    assert compute_targeted_dlr(criterion, torch.tensor([3]), logits) == pytest.approx(-5 / 6)
    assert list(list_checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


def test_autoattack_leaves_misclassified_images_unchanged(linear):
    model, images, labels = linear
    result = nbsupport.attack("autoattack", model, images, (labels + 1) % 4)
    assert result.unchanged.all()
    assert result.fooled.all()


class MaskedGradientModel(nn.Sequential):
    def forward(self, images):
        return super().forward(2 * images.detach() - images)  # the gradient has the wrong sign


@pytest.mark.parametrize(
    ("model_type", "is_stalled"), [(nn.Sequential, True), (MaskedGradientModel, False)]
)
def test_autoattack_stops_square_early_only_behind_apgd(model_type, is_stalled):
    model, images, _ = build_linear_problem(2, image_count=4)
    model[1].bias = nn.Parameter(torch.tensor([5.0, 0]), requires_grad=False)  # never a success
    network, image_counts = Network(model_type(model), images), []
    network.module.register_forward_hook(lambda _, inputs, logits: image_counts.append(len(logits)))
    nbsupport.attack("autoattack", network, images, [0] * 4, steps=5, queries=400, min_queries=100)
    assert sum(image_counts) / 4 == pytest.approx(100 if is_stalled else 400, abs=25)


def test_autoattack_breaks_a_model_with_misleading_gradients(linear):
    model, images, labels = linear
    arguments = MaskedGradientModel(model), images, labels
    assert not nbsupport.attack("bim", *arguments, eps=0.1).fooled.all()
    assert nbsupport.attack("autoattack", *arguments, eps=0.1, steps=5).fooled.all()


def test_mifgsm_matches_the_papers_update_rule(model, correct):
    images, labels = correct
    expected, momentum, eps = images.clone(), torch.zeros_like(images), 10 / 255
    for _ in range(5):
        loss = F.cross_entropy(model(expected.requires_grad_()).double(), labels)
        (gradient,) = torch.autograd.grad(loss, expected)
        momentum = 0.8 * momentum + gradient / gradient.abs().sum((1, 2, 3), keepdim=True)
        expected = (expected.detach() + eps / 5 * momentum.sign()).clamp(0, 1)
    result = nbsupport.attack("mifgsm", model, images, labels, eps=eps, steps=5, decay=0.8)
    assert (result.images == quantise_images(expected)).float().mean() > 0.97


@pytest.mark.parametrize("shape", [(1, 6, 6), (3, 3, 4)])
def test_sparse_attack_finds_the_best_pixels(shape):
    model, images, _ = build_linear_problem(2, shape, image_count=6)
    model[1].bias = nn.Parameter(torch.tensor([5.0, 0]), requires_grad=False)  # never a success
    result = nbsupport.attack("sparse", model, images, [0] * 6, pixels=3)
    gradient = (model[1].weight[1] - model[1].weight[0]).view(shape)
    pixel_gains = (gradient * ((gradient > 0).float() - images)).sum(1).flatten(1)
    measured_gain = (gradient * (result.images - images)).sum((1, 2, 3))
    assert ((result.images != images).any(1).sum((1, 2)) == 3).all()
    assert (measured_gain >= 0.9 * pixel_gains.topk(3).values.sum(1)).all()


def test_transform_matches_exact_rotation_and_shift():
    with use_seed(0):
        images = torch.randint(0, 256, (2, 3, 6, 10)) / 255
    rotated = F.pad(images[..., 2:8].rot90(1, (2, 3)), (2, 2))
    assert torch.equal(transform_images(images, 90, 0, 0), rotated)
    shifted = transform_images(images, 90, 2, 1)
    assert torch.equal(shifted[..., 1:, 2:], rotated[..., :-1, :-2])


def test_spatial_attack_returns_the_worst_grid_point(linear):
    model, images, labels = linear
    settings = {"max_degrees": 0, "max_shift": 1, "shift_count": 3}
    result = nbsupport.attack("spatial", *linear, **settings)
    shifted = [F.pad(images, (x, -x, y, -y)) for x in (-1, 0, 1) for y in (-1, 0, 1)]
    margins = torch.stack([Criterion(labels).compute_margin(model(batch)) for batch in shifted])
    assert torch.equal(result.images, torch.stack(shifted)[margins.argmax(0), torch.arange(12)])
