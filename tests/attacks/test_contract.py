"""The contract that every attack satisfies."""

import copy
import inspect
from io import BytesIO
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import nbsupport
from nbsupport import InputError
from nbsupport.attacks import ATTACKS
from nbsupport.attacks.balls import LinfBall
from nbsupport.attacks.criterion import Criterion
from nbsupport.models.network import Network
from nbsupport.seeding import use_seed

SETTINGS = {
    "fgsm": {"eps": 0.3},
    "bim": {"eps": 0.1, "steps": 15},
    "pgd": {"eps": 0.1, "steps": 15},
    "mifgsm": {"eps": 0.1},
    "apgd": {"eps": 0.1, "steps": 15},
    "square": {"eps": 0.15, "queries": 150},
    "autoattack": {"eps": 0.1, "steps": 15, "queries": 50},
    "sparse": {"pixels": 30, "queries": 100},
    "spatial": {"angle_count": 3, "shift_count": 3},
    "jsma": {},
    "deepfool": {},
    "cw": {"steps": 30},
    "universal": {"inner": "bim", "passes": 5},
}
parametrize_attacks = pytest.mark.parametrize("name", SETTINGS)

# Settings that reach any class of the linear model.
LINEAR_SETTINGS = {
    **{name: {"eps": 0.3} for name in ("fgsm", "bim", "pgd", "mifgsm", "apgd", "square")},
    "autoattack": {"eps": 0.3},
    "sparse": {"pixels": 30},
    "jsma": {"gamma": 0.5},
    "deepfool": {},
    "cw": {},
    "descent": {},
}


class ScaledModel(nn.Module):
    def __init__(self, model, factor, offset=0):
        super().__init__()
        self.model, self.factor, self.offset = model, factor, offset

    def forward(self, images):
        return self.factor * self.model(images) + self.offset


@parametrize_attacks
def test_prediction_is_unchanged_after_png_round_trip_at_batch_size_1(name, model, correct):
    images, labels = correct
    result = nbsupport.attack(name, model, images, labels, **SETTINGS[name])
    assert result.fooled.float().mean() >= 0.6
    for image, label, fooled in zip(result.images, labels, result.fooled, strict=True):
        Image.fromarray((255 * image[0]).round().byte().numpy()).save(file := BytesIO(), "PNG")
        loaded = torch.tensor(np.array(Image.open(file)))[None, None] / 255
        assert torch.equal(loaded[0], image)
        assert (model(loaded).argmax() != label) == fooled


@parametrize_attacks
def test_attack_succeeds_with_logits_scaled_by_100(name, model, correct):
    unscaled = nbsupport.attack(name, model, *correct, **SETTINGS[name])
    scaled = nbsupport.attack(name, ScaledModel(model, 100), *correct, **SETTINGS[name])
    assert not scaled.unchanged.any()
    assert scaled.fooled.sum() >= unscaled.fooled.sum() - 3


@parametrize_attacks
def test_train_mode_model_gives_eval_result_and_is_not_modified(name, model, correct):
    train_mode_model = nn.Sequential(
        *copy.deepcopy(model)[:-1], nn.Dropout(), copy.deepcopy(model[-1])
    ).train()
    initial_state, images = copy.deepcopy(train_mode_model.state_dict()), correct[0].clone()
    random_state = torch.get_rng_state()
    result = nbsupport.attack(name, train_mode_model, images, correct[1], **SETTINGS[name])
    assert torch.equal(
        result.images, nbsupport.attack(name, model, *correct, **SETTINGS[name]).images
    )
    assert all(layer.training for layer in train_mode_model.modules())
    assert all(
        parameter.requires_grad and parameter.grad is None
        for parameter in train_mode_model.parameters()
    )
    assert all(
        torch.equal(initial_state[key], value)
        for key, value in train_mode_model.state_dict().items()
    )
    assert torch.equal(images, correct[0])
    assert torch.equal(random_state, torch.get_rng_state())


@pytest.mark.parametrize("name", LINEAR_SETTINGS)
def test_targeted_attack_reaches_targets_and_reports_hit(name, linear):
    model, _, labels = linear
    targets = (labels + 1) % 4
    result = nbsupport.attack(name, *linear, targets=targets, **LINEAR_SETTINGS[name])
    assert result.hit.all()
    assert torch.equal(model(result.images).argmax(1), targets)


@pytest.mark.parametrize("name", LINEAR_SETTINGS)
@pytest.mark.parametrize("target_classes", [[2], {0, 3}])
def test_attack_reaches_one_of_target_classes(name, target_classes, linear):
    model, _, labels = linear
    result = nbsupport.attack(name, *linear, target_classes=target_classes, **LINEAR_SETTINGS[name])
    has_target = torch.tensor([bool(set(target_classes) - {label}) for label in labels.tolist()])
    assert torch.equal(result.hit, has_target)
    assert torch.equal(result.unchanged, ~has_target)
    assert set(model(result.images[has_target]).argmax(1).tolist()) <= set(target_classes)


@pytest.mark.parametrize("use_fit_images", [False, True])
def test_universal_perturbation_reaches_target_classes(use_fit_images, linear):
    _, images, labels = linear
    fit_images = (255 * images).round().byte() if use_fit_images else None
    result = nbsupport.attack("universal", *linear, target_classes=[2], fit_images=fit_images)
    assert result.hit[labels != 2].float().mean() >= 0.8
    assert not result.hit[labels == 2].any()


def test_misclassification_outside_target_classes_is_not_a_hit(linear):
    model, images, labels = linear
    result = nbsupport.attack("fgsm", model, images, [3] * 12, target_classes=[2], eps=0)
    assert torch.equal(result.hit, labels == 2)
    assert result.fooled.sum() > result.hit.sum()


@pytest.mark.parametrize("name", ["cw", "deepfool", "jsma", "square", "autoattack"])
def test_constant_added_to_logits_does_not_change_perturbation_norms(name, linear):
    model, images, labels = linear
    expected, shifted = (
        nbsupport.attack(name, ScaledModel(model, 1, offset), images, labels).images - images
        for offset in (0, 5000)
    )
    assert shifted.norm() == pytest.approx(expected.norm(), rel=0.01)


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("name", ["cw", "deepfool"])
def test_minimum_norm_success_has_margin_above_tf32_error(name, class_count, linear):
    model, images, _ = linear
    model[1].weight = nn.Parameter(model[1].weight[:class_count])
    with use_seed(0):
        images = (images.repeat(20, 1, 1, 1) + torch.rand(240, 1, 8, 8) / 10).clamp(0, 1)
    labels = model(images).argmax(1)
    logits = model(nbsupport.attack(name, model, images, labels, steps=60).images)
    assert Criterion(labels).compute_margin(logits).min() > 3e-4


@pytest.mark.parametrize(
    "name", [name for name in SETTINGS if "eps" in SETTINGS[name]] + ["universal"]
)
@pytest.mark.parametrize("eps", [0, 1 / 255, 0.1])
@pytest.mark.parametrize("offset", [0, 0.0013])
def test_perturbation_is_within_eps(name, eps, offset, linear):
    model, images, labels = linear
    result = nbsupport.attack(name, model, images + offset, labels, **SETTINGS[name] | {"eps": eps})
    assert (result.images - images - offset).abs().max() <= eps + 1e-6
    assert result.unchanged.all() == (eps == 0)


@given(level=st.integers(0, 255), radius_levels=st.integers(0, 255))
def test_linf_ball_with_integer_radius_has_exact_bounds(level, radius_levels):
    ball = LinfBall(torch.tensor([level]) / 255, radius_levels / 255)
    assert ball.low == torch.tensor(max(level - radius_levels, 0)) / 255
    assert ball.high == torch.tensor(min(level + radius_levels, 255)) / 255


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_attack_succeeds_with_autograd_disabled(context, linear):
    model, images, labels = linear
    with context():
        assert nbsupport.attack("pgd", model, images.clone(), labels.clone(), eps=0.3).fooled.all()


def test_integer_label_types_and_uint8_images_give_identical_results(linear):
    model, images, labels = linear
    expected = nbsupport.attack("fgsm", model, images, labels).images
    uint8_images = (255 * images).round().byte().numpy()
    for converted_labels in (labels.tolist(), labels.byte(), labels.numpy().astype(np.int32)):
        assert torch.equal(
            nbsupport.attack("fgsm", model, uint8_images, converted_labels).images, expected
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_float_dtypes_give_identical_results(dtype, linear):
    model, images, labels = linear
    expected = nbsupport.attack("fgsm", *linear, eps=1 / 255).images
    result = nbsupport.attack("fgsm", model, images.to(dtype), labels, eps=1 / 255)
    assert torch.equal(result.images, expected)


@pytest.mark.parametrize("name", ["fgsm", "universal"])
def test_uint8_images_in_several_chunks_give_float_results(name, linear):
    model, images, labels = linear
    network = Network(model, images)
    network.batch_size = 1
    expected = nbsupport.attack(name, *linear)
    result = nbsupport.attack(name, network, (255 * images).round().byte(), labels)
    assert torch.equal(result.images, expected.images)
    assert torch.equal(result.unchanged, expected.unchanged)


@pytest.mark.parametrize("name", ["bim", "pgd", "mifgsm"])
@pytest.mark.parametrize("steps", [1, 3, 11, 40])
def test_default_step_reaches_eps(name, steps, linear):
    result = nbsupport.attack(name, *linear, steps=steps)
    levels = (255 * (result.images - linear[1])).round().abs()
    assert (levels == 8).float().mean() > 0.8


def test_default_step_for_40_steps_is_a_tenth_of_eps(model, correct):
    expected = nbsupport.attack("bim", model, *correct, step=8 / 255 / 10).images
    assert torch.equal(nbsupport.attack("bim", model, *correct).images, expected)


def test_numpy_and_torch_scalars_are_accepted_as_settings(linear):
    expected = nbsupport.attack("pgd", *linear, eps=0.25, steps=2, seed=3).images
    settings = {"eps": torch.tensor(0.25), "steps": np.int32(2), "step": None, "seed": np.int64(3)}
    assert torch.equal(nbsupport.attack("pgd", *linear, **settings).images, expected)


@pytest.mark.parametrize("name", ATTACKS)
def test_every_setting_rejects_invalid_types_and_values(name, linear):
    parameters = inspect.signature(ATTACKS[name].function).parameters.values()
    keywords = [item.name for item in parameters if item.kind is item.KEYWORD_ONLY]
    for keyword, value in product(keywords, ["8/255", -2, float("nan"), [1], 10**9]):
        is_unbounded = (name, keyword) in {("cw", "confidence"), ("descent", "step")}
        if not (is_unbounded and value == 10**9):
            with pytest.raises(
                InputError, match="[iI]mages" if keyword == "fit_images" else keyword
            ):
                nbsupport.attack(name, *linear, target_classes=[0, 1], **{keyword: value})


def test_seed_determines_random_start(linear):
    first, same_seed, other_seed = (
        nbsupport.attack("pgd", *linear, step=0.003, steps=1, seed=seed).images
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, same_seed)
    assert not torch.equal(first, other_seed)


@pytest.mark.parametrize(
    ("make_invalid", "message"),
    [
        (lambda m, x, y: (m, 4 * x - 2, y), "normalisation into the model"),
        (lambda m, x, y: (m, x * torch.nan, y), "NaN"),
        (lambda m, x, y: (m, x.permute(0, 2, 3, 1), y), "channels come last"),
        (lambda m, x, y: (m, x[:0], y[:0]), "no images"),
        (lambda m, x, y: (m, x[..., :4], y), "does not run on images of shape"),
        (lambda m, x, y: (m, x, y + 4), r"must lie in 0\.\.3"),
        (lambda m, x, y: (m, x, y[1:]), "Expected 12 labels"),
        (lambda m, x, y: (nn.Sequential(m, nn.Softmax(1)), x, y), "logits"),
        (lambda m, x, y: (ScaledModel(m, torch.nan), x, y), "NaN"),
    ],
)
def test_invalid_input_raises_input_error(make_invalid, message, linear):
    with pytest.raises(InputError, match=message):
        nbsupport.attack("fgsm", *make_invalid(*linear))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("pdg", {}, "Choose from: fgsm, bim, pgd"),
        ("pgd", {"epsilon": 0.1}, "Its settings: eps, step, steps"),
        ("pgd", {"eps": 8}, "8 / 255"),
        ("universal", {"inner": "cw"}, "inner must be 'fgsm' or"),
        ("descent", {}, "pass targets"),
        ("pgd", {"step": 2}, "pass step=2 / 255"),
        ("bim", {"eps": 0.3, "step": 1}, "pass step=1 / 255"),
        ("mifgsm", {"step": 0.5}, "pass step=0.5 / 255"),
        ("pgd", {"steps": 2.5}, "steps must be an integer"),
        ("pgd", {"eps": True}, "eps must be a finite number"),
        ("pgd", {"eps": None}, "eps must be a finite number"),
        ("pgd", {"seed": -1}, "seed must be an integer"),
        ("apgd", {"eps": 128, "norm": 2}, "128 / 255"),
        ("apgd", {"norm": 1}, "norm must be 2 or inf"),
        ("universal", {"inner_eps": 8}, "8 / 255"),
        ("universal", {"enough": 80}, "not a percentage"),
        ("jsma", {"both_ways": "false"}, "True or False"),
        ("sparse", {"pixels": 65}, "from 0 to 64"),
        ("pgd", {"target_classes": []}, "at least one class index"),
        ("pgd", {"target_classes": "ok"}, "at least one class index"),
        ("pgd", {"target_classes": [4]}, r"target_classes must lie in 0\.\.3"),
        ("pgd", {"target_classes": [1], "targets": [1] * 12}, "not both"),
    ],
)
def test_invalid_settings_raise_input_error(name, settings, message, linear):
    with pytest.raises(InputError, match=message):
        nbsupport.attack(name, *linear, **settings)


def test_result_tells_apart_images_that_were_already_misclassified(linear):
    model, images, labels = linear
    is_mislabelled = torch.arange(len(labels)) < 5
    wrong_labels = torch.where(is_mislabelled, (labels + 1) % 4, labels)
    result = nbsupport.attack("fgsm", model, images, wrong_labels, eps=0.3)
    assert result.fooled.all()
    assert torch.equal(result.already_misclassified, is_mislabelled)
    assert torch.equal(result.successful, ~is_mislabelled)
