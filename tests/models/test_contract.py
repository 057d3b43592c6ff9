"""Attacks and detectors work on the function that the user serves, or raise `InputError`.

The oracle is a plain loop over single images on the user's own module.
"""

from functools import cache

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import nbsupport
from nbsupport import InputError
from nbsupport.detectors import DETECTORS
from nbsupport.models.network import Network
from nbsupport.surrogates.features import Features, compute_logits_and_activations
from tests.device_checks import select_small_budgets
from tests.models.forms import (
    DIFFERENTIABLE_FORMS,
    FORMS,
    IMAGES,
    INVALID_FORMS,
    NON_DIFFERENTIABLE_FORMS,
    build_form,
    set_body,
)

pytestmark = pytest.mark.filterwarnings("ignore")  # several forms use deprecated torch interfaces

TEST_IMAGES = IMAGES[:8]
LOW_PRECISION_FORMS = ("float16", "bfloat16", "autocast")
HOOKLESS_FORMS = [
    name for name in FORMS if name.startswith(("script", "trace", "frozen", "export"))
]


@cache
def get_served_model(name):
    """Return a second instance of the form, in eval mode."""
    model = build_form(FORMS["plain" if name == "inference_mode_weights" else name])
    return model if name.startswith("export") else model.eval()


def compute_served_logits(name, image):
    """Return the logits (classes,) of one image, unpacked by hand for each output type."""
    dtype = getattr(torch, name) if name.startswith(("float", "bfloat")) else torch.float32
    batch = torch.stack([image] * (2 if name == "squeeze_before_softmax" else 1)).to(dtype)
    with torch.compiler.set_stance("force_eager"):
        output = get_served_model(name)(batch)
    if name in ("tuple", "squeeze_before_softmax"):
        output = output[0]
    logits = output["logits"] if name == "dict" else getattr(output, "logits", output)
    logits = logits.flatten().float()
    return F.pad(logits, (1, 0)) if name.startswith("single_logit") else logits


def compute_served_gradient(name, image, label):
    image = image.clone().requires_grad_()
    loss = F.cross_entropy(compute_served_logits(name, image), label)
    return torch.autograd.grad(loss, image)[0]


@torch.no_grad()
def compute_served_batch(name, images):
    return torch.stack([compute_served_logits(name, image) for image in images])


def assert_close(name, actual, expected):
    tolerance = 0.03 if name in LOW_PRECISION_FORMS else 1e-4
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


@pytest.mark.parametrize("name", FORMS)
def test_network_and_its_copy_return_served_logits(name):
    network = Network(build_form(FORMS[name]), IMAGES)
    expected = compute_served_batch(name, TEST_IMAGES)
    with torch.no_grad():
        for function in (network, network.copy_model()):
            assert_close(name, function(TEST_IMAGES.clone()), expected)
            assert_close(name, function(TEST_IMAGES[:1].clone()), expected[:1])
    assert network.has_gradient == (name in DIFFERENTIABLE_FORMS)


@pytest.mark.parametrize("name", DIFFERENTIABLE_FORMS)
def test_attack_follows_served_gradient(name):
    labels = compute_served_batch(name, TEST_IMAGES).argmax(1)
    gradients = torch.stack(
        [compute_served_gradient(name, *pair) for pair in zip(TEST_IMAGES, labels, strict=True)]
    )
    expected = (TEST_IMAGES + 8 / 255 * gradients.sign()).clamp(0, 1)
    is_decisive = gradients.abs() > (0.1 if name in LOW_PRECISION_FORMS else 1e-3) * gradients.max()
    model = build_form(FORMS[name])
    for target in (model, Network(model, IMAGES)):  # a single FGSM batch skips the optimisation
        result = nbsupport.attack("fgsm", target, TEST_IMAGES, labels, eps=8 / 255)
        assert torch.allclose(result.images[is_decisive], expected[is_decisive], atol=1e-6)
        assert torch.equal(result.predicted, compute_served_batch(name, result.images).argmax(1))


@pytest.mark.parametrize("name", NON_DIFFERENTIABLE_FORMS)
@pytest.mark.parametrize("attack", ["fgsm", "deepfool"])
def test_gradient_attack_rejects_model_without_gradient(attack, name):
    labels = compute_served_batch(name, TEST_IMAGES).argmax(1)
    with pytest.raises(InputError, match=r"cannot run on this model: .*its gradient"):
        nbsupport.attack(attack, build_form(FORMS[name]), TEST_IMAGES, labels)


@pytest.mark.parametrize("name", NON_DIFFERENTIABLE_FORMS)
def test_gradient_free_attack_reports_served_predictions(name):
    labels = compute_served_batch(name, TEST_IMAGES).argmax(1)
    model = build_form(FORMS[name])
    result = nbsupport.attack("square", model, TEST_IMAGES, labels, eps=0.5, queries=30)
    assert result.fooled.any()
    assert torch.equal(result.fooled, compute_served_batch(name, result.images).argmax(1) != labels)


def test_zero_gradient_at_saturated_images_is_not_an_error():
    result = nbsupport.attack("fgsm", build_form(FORMS["saturated"]), IMAGES[:2], [0, 0])
    assert result.unchanged.all()


def test_last_layer_of_timm_model_is_its_linear_subclass():
    model, images = timm.create_model("mobilenetv3_small_050"), torch.rand(2, 3, 32, 32)
    network = Network(model, images)
    assert compute_logits_and_activations(network, images)[1].shape == (2, 1024)
    assert Features("pca8", torch.zeros(1024)).find_layer(network) == "classifier"
    assert Features("pca8", torch.zeros(288)).find_layer(network) == "conv_head"  # format 1


@pytest.mark.parametrize("name", [name for name in FORMS if name not in HOOKLESS_FORMS])
def test_activations_equal_served_layer_inputs(name):
    network, expected = Network(build_form(FORMS[name]), IMAGES), {}

    def record_input(layer, args, kwargs):
        values = (*args, *kwargs.values())[0]
        expected.setdefault(layer_names[layer], values[:1].dequantize().float().clone())

    layer_names = {
        layer: layer_name
        for layer_name, layer in get_served_model(name).named_modules()
        if type(layer).__name__.endswith(("Conv2d", "Linear", "LinearSubclass"))
    }
    hooks = [x.register_forward_pre_hook(record_input, with_kwargs=True) for x in layer_names]
    compute_served_batch(name, TEST_IMAGES[-1:])
    for hook in hooks:
        hook.remove()
    assert network.layers == list(expected)
    for images in (TEST_IMAGES, TEST_IMAGES[-1:]):
        activations = network.get_activations(images, network.layers, nn.Identity())
        for layer_name, values in expected.items():
            assert len(activations[layer_name]) == len(images)
            assert_close(name, activations[layer_name][-1:], values)


@pytest.mark.parametrize("name", FORMS)
def test_detector_orders_images_by_served_confidence_and_reloads(name, tmp_path):
    model, path = build_form(FORMS[name]), tmp_path / "detector.safetensors"
    detector_name = "feature_squeezing" if name in HOOKLESS_FORMS else "fused"
    detector = nbsupport.fit_detector(detector_name, model, IMAGES[8:40], IMAGES[40:], fp=0.2)
    detector.save(path)
    scores = nbsupport.load_detector(path, model).score(TEST_IMAGES)
    # A corrupted training image takes the rare branch, which changes that copy's memory format.
    tolerance = 1e-6 if name == "rare_branch" else 0
    np.testing.assert_allclose(scores, detector.score(TEST_IMAGES), rtol=tolerance)
    detector = nbsupport.fit_detector("max_softmax", model, IMAGES[8:40], IMAGES[40:], fp=0.2)
    confidences = compute_served_batch(name, TEST_IMAGES).softmax(1).amax(1)
    ordered = confidences[detector.score(TEST_IMAGES).argsort()]
    assert ordered.diff().max() <= (0.01 if name in LOW_PRECISION_FORMS else 1e-6)


@pytest.mark.parametrize("detector_name", DETECTORS)
def test_equivalent_forms_have_equal_p_values(detector_name):
    def compute_p_values(name):
        settings = select_small_budgets(DETECTORS[detector_name].fit)
        if detector_name == "robust_surrogate":  # on 9 images, rounding could decide `auto`
            settings["method"] = "certified"
        model = build_form(FORMS[name])
        detector = nbsupport.fit_detector(
            detector_name, model, IMAGES[8:44], IMAGES[44:], fp=0.4, **settings
        )
        return detector.p_value(TEST_IMAGES)

    expected = compute_p_values("plain")
    for name in ("log_softmax", "squeeze_before_softmax", "dict", "float64"):
        np.testing.assert_allclose(compute_p_values(name), expected, err_msg=name)


@pytest.mark.parametrize("name", HOOKLESS_FORMS)
def test_activation_detector_rejects_model_without_hooks(name):
    with pytest.raises(InputError, match="pass the original module"):
        nbsupport.fit_detector("fused", build_form(FORMS[name]), IMAGES[:40], IMAGES[40:])


@pytest.mark.parametrize("name", INVALID_FORMS)
def test_invalid_model_is_rejected_with_its_cause(name):
    form, message = INVALID_FORMS[name]
    model, generator_state = build_form(form), torch.get_rng_state()
    with pytest.raises(InputError, match=message):
        nbsupport.attack("fgsm", model, IMAGES[2:4], [0, 0])
    with pytest.raises(InputError, match=message):
        nbsupport.fit_detector("max_softmax", model, IMAGES[:40], IMAGES[40:])
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_layer_that_some_images_skip_is_rejected():
    def exit_early(model, x):
        return model.compute_logits(x) if x.max() > 0 else model.run_head(model.run_stem(x))

    network = Network(build_form(set_body(exit_early)), IMAGES)
    with pytest.raises(InputError, match="skips layer 'conv2'"):
        network.get_activations(0 * IMAGES, ["conv2"], nn.Identity())
