import inspect
import math
import random
import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn

from nbsupport import InputError
from nbsupport.attacks import art
from nbsupport.attacks.art_catalogue import SUPPORTED_ATTACKS, UNSUPPORTED_ATTACKS, is_targeted
from nbsupport.attacks.criterion import sample_random_targets
from nbsupport.attacks.pixels import quantise_images
from nbsupport.models.network import Network
from nbsupport.seeding import use_seed
from tests.models.forms import FORMS, IMAGES, build_form

CLASS_COUNT = 4
PGD = {"eps": 0.1, "eps_step": 0.03, "max_iter": 5}
APGD = PGD | {"nb_random_init": 1}
CARLINI = {"max_iter": 5, "binary_search_steps": 1, "initial_const": 10, "learning_rate": 0.05}
SMALL_SETTINGS = {
    "AutoAttack": {"eps": 0.1, "eps_step": 0.03},
    "AutoConjugateGradient": APGD,
    "AutoProjectedGradientDescent": APGD,
    "BasicIterativeMethod": PGD,
    "BoundaryAttack": {"max_iter": 2},
    "CarliniL0Method": CARLINI | {"max_iter": 2},
    "CarliniL2Method": CARLINI,
    "CarliniLInfMethod": {"max_iter": 5, "initial_const": 15.0, "decrease_factor": 0.1},
    "DeepFool": {"epsilon": 0.5},
    "ElasticNet": CARLINI,
    "FastGradientMethod": {"eps": 0.1},
    "HopSkipJump": {"max_iter": 2, "max_eval": 20, "init_eval": 10},
    "MomentumIterativeMethod": PGD,
    "NewtonFool": {"max_iter": 20, "eta": 0.1},
    "PixelAttack": {"th": 10, "max_iter": 1},
    "ProjectedGradientDescent": PGD,
    "ProjectedGradientDescentNumpy": PGD,
    "ProjectedGradientDescentPyTorch": PGD,
    "RescalingAutoConjugateGradient": APGD,
    "SaliencyMapMethod": {"theta": 1.0},
    "ShadowAttack": {"nb_steps": 3, "batch_size": 4},
    "SignOPTAttack": {"max_iter": 1, "num_trial": 5, "k": 5},
    "SpatialTransformation": {"num_rotations": 3},
    "SquareAttack": {"eps": 0.1, "max_iter": 20},
    "TargetedUniversalPerturbation": {"eps": 0.2, "max_iter": 2},
    "ThresholdAttack": {"th": 60, "max_iter": 1},
    "UniversalPerturbation": {"eps": 0.2, "max_iter": 2, "attacker": "fgsm"},
    "Wasserstein": {
        "max_iter": 5,
        "regularization": 100,
        "conjugate_sinkhorn_max_iter": 5,
        "projected_sinkhorn_max_iter": 5,
    },
    "ZooAttack": CARLINI | {"nb_parallel": 32},
}


def build_problem(channel_count=1, class_count=CLASS_COUNT):
    """Return a linear classifier, its ART estimator, four images and their predicted classes."""
    with use_seed(0):
        model = nn.Sequential(nn.Flatten(), nn.Linear(64 * channel_count, class_count, bias=False))
        nn.init.normal_(model[1].weight)
        model[1].weight.data -= model[1].weight.data.mean(1, keepdim=True)
        images = torch.randint(90, 166, (4, channel_count, 8, 8)) / 255
    estimator = art.build_classifier(model, (channel_count, 8, 8), class_count)
    return model, estimator, images, model(images).argmax(1)


def build_network(class_count=CLASS_COUNT):
    model, _, images, _ = build_problem(class_count=class_count)
    return Network(model, images)


def test_every_art_class_is_either_supported_or_rejected():
    network = build_network()
    classes = inspect.getmembers(sys.modules["art.attacks.evasion"], inspect.isclass)
    assert sorted([*SUPPORTED_ATTACKS, *UNSUPPORTED_ATTACKS]) == [name for name, _ in classes]
    for name, reason in UNSUPPORTED_ATTACKS.items():
        with pytest.raises(InputError, match=f"{name} is not supported: {reason}"):
            art.check_attack(name, {}, network)


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("name", SUPPORTED_ATTACKS)
def test_supported_attack_returns_reproducible_adversarial_images(name, channel_count, monkeypatch):
    # AutoAttack imports this optional package, but uses it only for a process pool.
    monkeypatch.setitem(sys.modules, "multiprocess", ModuleType("multiprocess"))
    model, estimator, images, labels = build_problem(channel_count)
    settings, sources = SMALL_SETTINGS[name], images.clone()
    states = random.getstate(), np.random.get_state()[1].copy(), torch.get_rng_state()
    art.check_attack(name, settings, Network(model, images))
    adversarial = art.generate_examples(name, settings, estimator, images, labels)
    assert (model(adversarial).argmax(1) != labels).any()
    assert torch.equal(adversarial, quantise_images(adversarial))
    assert (adversarial - images).abs().max() <= settings.get("eps", 1) + 1e-6
    assert torch.equal(images, sources)
    assert random.getstate() == states[0]
    assert (np.random.get_state()[1] == states[1]).all()
    assert torch.equal(torch.get_rng_state(), states[2])
    assert torch.equal(
        adversarial, art.generate_examples(name, settings, estimator, images, labels)
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SaliencyMapMethod", {}),
        ("TargetedUniversalPerturbation", {}),
        ("ProjectedGradientDescent", {"targeted": True}),
        ("BoundaryAttack", {"targeted": True}),
        ("HopSkipJump", {"targeted": True}),
    ],
)
def test_targeted_attack_reaches_its_targets(name, settings):
    model, estimator, images, labels = build_problem()
    assert is_targeted(name, settings)
    targets, settings = (
        sample_random_targets(labels, CLASS_COUNT, 1),
        SMALL_SETTINGS[name] | settings,
    )
    adversarial = art.generate_examples(name, settings, estimator, images, labels, targets=targets)
    assert (model(adversarial).argmax(1) == targets).sum() >= 2


def test_targeted_setting_of_auto_attack_needs_no_targets():
    assert not is_targeted("AutoAttack", {"targeted": True})


@pytest.mark.parametrize("name", ["FastGradientMethod", "ProjectedGradientDescent"])
@pytest.mark.parametrize(("norm", "eps"), [(2, 0.02), (2, 0.5), (1, 0.3), ("inf", 2 / 255)])
def test_rounded_images_use_but_do_not_exceed_the_radius(name, norm, eps):
    _, estimator, images, labels = build_problem(3)
    settings = {"norm": norm, "eps": eps, "eps_step": eps}
    adversarial = art.generate_examples(name, settings, estimator, images, labels)
    norms = (adversarial - images).flatten(1).norm(float(norm), dim=1)
    assert torch.equal(adversarial, quantise_images(adversarial))
    assert 0.85 * eps <= norms.min() <= norms.max() <= eps + 1e-6


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("BasicIterativeMethod", {"eps": 8}, "eps is an L∞ size.*8/255"),
        ("ProjectedGradientDescent", {"norm": math.inf, "eps_step": 2}, "eps_step is an L∞ size"),
        ("UniversalPerturbation", {"attacker_params": {"eps": 8}}, "eps is an L∞ size"),
        ("SaliencyMapMethod", {"theta": -255}, "theta is an L∞ size"),
        ("Wasserstein", {"ball": "inf", "eps": 8}, "eps is an L∞ size"),
        ("SignOPTAttack", {"targeted": True}, "targeted must be False"),
        ("SquareAttack", {"norm": 1}, "norm must be inf or 2"),
        ("SquareAttack", {"max_iter": 10**9}, "at most 10,000,000"),
        ("FastGradientMethod", {"summary_writer": True}, "no setting 'summary_writer'"),
        ("UniversalPerturbation", {"attacker": "cw"}, "cw attack not supported"),
        ("ProjectedGradientDescent", {"max_iter": 2.5}, "TypeError"),
    ],
)
def test_invalid_settings_raise_before_the_attack_runs(name, settings, message):
    with pytest.raises(InputError, match=message):
        art.check_attack(name, settings, build_network())


def test_loss_that_needs_three_classes_raises_for_two():
    settings = {"loss_type": "difference_logits_ratio"}
    with pytest.raises(InputError, match="2 classes"):
        art.check_attack("AutoProjectedGradientDescent", settings, build_network(class_count=2))


def test_zero_gradient_raises_only_for_gradient_attacks():
    network = Network(build_form(FORMS["rounding"]), IMAGES)
    art.check_attack("SquareAttack", {}, network)
    with pytest.raises(InputError, match="its gradient is zero"):
        art.check_attack("BasicIterativeMethod", {}, network)


@pytest.mark.parametrize("name", ["lock_attribute", "closure_hook", "pruned"])
def test_model_that_deepcopy_gets_wrong_is_attacked_as_served(name):
    network = Network(build_form(FORMS[name]), IMAGES)
    estimator = art.build_classifier(network.copy_model(), network.shape, network.class_count)
    np.testing.assert_allclose(estimator.predict(IMAGES.numpy()), network(IMAGES), atol=1e-4)
