"""Checks that compare a device with the CPU. They run on CUDA and on the emulated device."""

import inspect
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

import nbsupport
from nbsupport.attacks import ATTACKS
from nbsupport.attacks.pixels import sample_noise
from nbsupport.detectors import DETECTORS
from nbsupport.detectors.cascade import AttackTask
from nbsupport.detectors.evasion import attack_within_budget, search_minimal_examples
from nbsupport.detectors.evasion_checks import check_attack
from nbsupport.detectors.soundness import attack_certified_images, measure_slack
from nbsupport.models.network import Network
from nbsupport.seeding import use_seed
from tests.models.forms import FORMS, IMAGES, build_form

PIXELS = (255 * IMAGES).round().byte()
STEP_LOOP_ATTACKS = ("bim", "pgd", "mifgsm", "apgd")
SMALL_BUDGETS = {"steps": 3, "passes": 1, "queries": 5, "angle_count": 2, "shift_count": 2}


def build_model(device):
    return build_form(FORMS["plain"]).eval().to(device)


def select_small_budgets(function):
    parameters = inspect.signature(function).parameters
    return {key: value for key, value in SMALL_BUDGETS.items() if key in parameters}


def check_optimisation_is_kept(device):
    network = Network(build_model(device), IMAGES)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in network.module.modules())
    assert network.module.conv2.weight.is_contiguous(memory_format=torch.channels_last)
    assert torch.allclose(network(IMAGES), build_model("cpu")(IMAGES), atol=1e-4)


def check_zero_epsilon_changes_nothing(device):
    for images in (PIXELS.to(device), IMAGES.to(device), PIXELS.to(device) / 255):
        result = nbsupport.attack("fgsm", build_model(device), images, [0] * len(images), eps=0)
        assert result.unchanged.all()
        assert torch.equal(result.images.cpu(), IMAGES)


def check_attack_returns_8_bit_images(name, device):
    spec, cpu_model = ATTACKS[name], build_model("cpu")
    labels, settings = cpu_model(IMAGES[:4]).argmax(1), select_small_budgets(spec.function)
    targets = (labels + 1) % 3 if spec.needs_targets else None
    for images in (IMAGES[:4], PIXELS[:4].to(device)):
        model = build_model(device)
        result = nbsupport.attack(name, model, images, labels, targets=targets, **settings)
        assert result.images.device == result.fooled.device == images.device, name
        perturbed = result.images.cpu()
        assert torch.equal(perturbed, (255 * perturbed).round() / 255), name
        assert torch.equal(result.predicted.cpu(), cpu_model(perturbed).argmax(1)), name


def check_detector_agrees_with_cpu(name, device):
    images, settings = IMAGES.to(device), select_small_budgets(DETECTORS[name].fit)
    detector = nbsupport.fit_detector(
        name, build_model(device), images[:44], images[44:], fp=0.4, **settings
    )
    with tempfile.TemporaryDirectory() as directory:
        detector.save(path := Path(directory, "detector.safetensors"))
        expected = nbsupport.load_detector(path, build_model("cpu")).compute_signals(IMAGES[:8])
    for signal, values in detector.compute_signals(PIXELS[:8].to(device)).items():
        np.testing.assert_allclose(values, expected[signal], 1e-2, 1e-3, err_msg=signal)


def check_adaptive_attack_returns_cpu_examples(device):
    detector = nbsupport.fit_detector(
        "max_softmax", build_model(device), IMAGES[:44], IMAGES[44:], fp=0.4
    )
    network, images = detector.network, IMAGES[:2]
    task = AttackTask(images, network.predict(images), IMAGES[2:20], 1 / 255, 1, [0, 1, 2])
    examples = search_minimal_examples(network, detector, task)
    examples |= attack_within_budget(network, detector, task, torch.tensor([True, True]), True)
    assert {example.device.type for example in examples.values()} == {"cpu"}
    assert check_attack(network, detector, replace(task, eps=0.2), 1 - images).planted[0] > 0


def check_certificates_are_attacked(device):
    options = {"fp": 0.4, "method": "certified", "steps": 3}
    detector = nbsupport.fit_detector(
        "robust_surrogate", build_model(device), IMAGES[:44], IMAGES[44:], **options
    )
    images, radii = IMAGES[:2], torch.tensor([1, 60]) / 255
    task = AttackTask(images, detector.network.predict(images), IMAGES[2:20], 0, 1, radii=radii)
    assert measure_slack(detector, images, radii).device.type == "cpu"
    assert attack_certified_images(detector, task).shape == (2, 2)


def check_step_loop_does_not_wait(name, device, create_counter):
    """`create_counter()` is a context with a list of the transfers between host and device."""
    network, counts = Network(build_model(device), IMAGES), []
    network.batch_size = len(IMAGES)  # so that the steps are in bfloat16, if the device has it
    options = {"target_classes": [0, 1]} if name == "bim" else {}
    for steps in (10, 10, 12):  # the first call also probes the gradient
        with create_counter() as transfers:
            nbsupport.attack(name, network, IMAGES, [2] * len(IMAGES), steps=steps, **options)
        counts.append(len(transfers))
    assert counts[1] == counts[2] > 0, (name, counts)


def check_random_start_is_uniform_and_independent_of_chunks(device):
    images = torch.zeros(6, 3, 40, 50, device=device)
    with use_seed(0):
        noise = sample_noise(images).cpu()
    with use_seed(0):
        assert torch.equal(torch.cat([sample_noise(x) for x in images.split(4)]).cpu(), noise)
    quantiles = noise.flatten().sort().values
    assert (quantiles - torch.linspace(-1, 1, noise.numel())).abs().max() < 0.03
    for axis in range(4):
        assert (noise * noise.roll(1, axis)).mean().abs() < 0.03


def run_all_checks(device):
    check_random_start_is_uniform_and_independent_of_chunks(device)
    check_certificates_are_attacked(device)
    check_adaptive_attack_returns_cpu_examples(device)
    check_optimisation_is_kept(device)
    check_zero_epsilon_changes_nothing(device)
    for name in ATTACKS:
        check_attack_returns_8_bit_images(name, device)
    for name in DETECTORS:
        check_detector_agrees_with_cpu(name, device)
