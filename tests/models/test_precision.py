"""Sign steps in bfloat16, which these tests force on any processor."""

import pytest
import torch

import nbsupport
from nbsupport.attacks.criterion import Criterion
from nbsupport.models.network import Network
from tests.device_checks import STEP_LOOP_ATTACKS
from tests.models.forms import (
    DIFFERENTIABLE_FORMS,
    FORMS,
    IMAGES,
    build_form,
    map_input,
    map_output,
)

pytestmark = pytest.mark.filterwarnings("ignore")  # several forms use deprecated torch interfaces


@pytest.fixture(autouse=True)
def force_bfloat16(monkeypatch):
    monkeypatch.setattr("nbsupport.models.network.has_native_bfloat16", lambda device: True)


def build_network(form, use_bfloat16=True):
    network = Network(build_form(form), IMAGES)
    network.batch_size = 4  # which makes a few images amortise the copy
    if not use_bfloat16:
        network.bfloat16_copy = None
    return network


def run_attack(name, network, images=IMAGES[:16], **settings):
    """Return the result, and each image's gain in margin."""
    labels = network.predict(images)
    result = nbsupport.attack(name, network, images, labels, **{"steps": 10} | settings)
    before, after = (Criterion(labels).compute_margin(network(x)) for x in (images, result.images))
    return result, after - before


@pytest.mark.parametrize("name", STEP_LOOP_ATTACKS)
def test_bfloat16_steps_are_as_strong_as_float32_steps(name):
    network = build_network(FORMS["plain"])
    result, gains = run_attack(name, network)
    expected, expected_gains = run_attack(name, build_network(FORMS["plain"], False))
    assert not torch.equal(result.images, expected.images)
    assert gains.mean() == pytest.approx(expected_gains.mean(), rel=0.01)
    assert torch.equal(result.fooled, expected.fooled)


@pytest.mark.parametrize("name", DIFFERENTIABLE_FORMS)
def test_every_form_keeps_its_strength_and_its_logits(name):
    network, images = build_network(FORMS[name]), IMAGES[2:6]
    logits, (_, gains) = network(images), run_attack("bim", network, images)
    torch.testing.assert_close(network(images), logits)
    network.bfloat16_copy = None
    assert gains.mean() >= 0.97 * run_attack("bim", network, images)[1].mean()


@pytest.mark.parametrize(
    "form",
    [
        map_output(lambda z: z + 1000),
        map_output(lambda z: z + 0 * torch.from_numpy(z.detach().numpy())),
        map_input(lambda x: (x @ torch.eye(8) + 100) @ torch.eye(8) - 100),
        FORMS["float16"],
    ],
    ids=["offset_logits", "fails", "offset_input", "float16"],
)
def test_degraded_model_stays_in_float32(form):
    assert build_network(form).bfloat16_copy is None


def test_first_layer_stays_in_float32_if_it_amplifies_rounding():
    def amplify_contrast(model):
        model.conv1.padding_mode = "replicate"
        model.conv1.weight.data -= model.conv1.weight.data.mean((2, 3), keepdim=True)
        model.conv1.weight.data *= 100
        return map_input(lambda x: 0.9 + x / 100)(model)

    copy = build_network(amplify_contrast).bfloat16_copy
    dtypes = [layer.weight.dtype for layer in (copy.module.module.conv1, copy.module.module.conv2)]
    assert dtypes == [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("fail", [lambda x: x * torch.nan, lambda x: {}[0]], ids=["nan", "error"])
@pytest.mark.parametrize("name", ["mifgsm", "apgd"])
def test_failure_after_probe_gives_float32_result(name, fail):
    form = map_input(lambda x: fail(x) if len(x) == 16 and torch.is_autocast_enabled("cpu") else x)
    network = build_network(form)
    assert network.bfloat16_copy is not None
    expected, _ = run_attack(name, build_network(form, False))
    assert torch.equal(run_attack(name, network)[0].images, expected.images)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bim", {"steps": 9}),
        ("bim", {"until_success": True}),
        ("apgd", {"norm": 2}),
        ("autoattack", {"queries": 2}),
        ("cw", {}),
    ],
)
def test_other_steps_stay_in_float32(name, settings):
    network = build_network(FORMS["plain"])
    run_attack(name, network, **settings)
    assert "bfloat16_copy" not in vars(network)
