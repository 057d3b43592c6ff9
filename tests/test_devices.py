"""Results on CUDA equal those on the CPU. Without a GPU, a second device is emulated."""

import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import nbsupport
from nbsupport.attacks import ATTACKS
from nbsupport.attacks.criterion import Criterion
from nbsupport.data import load_dataset
from nbsupport.detectors import DETECTORS
from nbsupport.models.network import Network
from nbsupport.models.shipped import load_shipped_model
from tests import device_checks
from tests.commands import run_module
from tests.models.forms import FORMS, IMAGES, INVALID_FORMS, build_form

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the same checks run on CUDA")
def test_emulated_device_agrees_with_cpu():
    run_module("tests.second_device", cwd=Path(__file__).parents[1])


@requires_cuda
def test_cuda_keeps_folding_and_channels_last():
    device_checks.check_optimisation_is_kept("cuda")
    network = Network(load_shipped_model("fashion_mnist").cuda(), torch.rand(2, 1, 28, 28))
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in network.module.modules())


@requires_cuda
def test_cuda_attack_with_zero_epsilon_changes_nothing():
    device_checks.check_zero_epsilon_changes_nothing("cuda")


@requires_cuda
@pytest.mark.parametrize("name", ATTACKS)
def test_cuda_attack_returns_8_bit_images(name):
    device_checks.check_attack_returns_8_bit_images(name, "cuda")


@requires_cuda
@pytest.mark.parametrize("name", DETECTORS)
def test_cuda_detector_agrees_with_cpu(name):
    device_checks.check_detector_agrees_with_cpu(name, "cuda")


@requires_cuda
def test_cuda_adaptive_attack_returns_cpu_examples():
    device_checks.check_adaptive_attack_returns_cpu_examples("cuda")


@requires_cuda
def test_cuda_certificates_are_attacked():
    device_checks.check_certificates_are_attacked("cuda")


@contextmanager
def record_synchronisations():
    with warnings.catch_warnings(record=True, action="always") as records:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield records
        finally:
            torch.cuda.set_sync_debug_mode("default")


@requires_cuda
@pytest.mark.parametrize("name", device_checks.STEP_LOOP_ATTACKS)
def test_cuda_step_loop_does_not_wait(name):
    device_checks.check_step_loop_does_not_wait(name, "cuda", record_synchronisations)


@requires_cuda
def test_cuda_random_start_is_uniform_and_independent_of_chunks():
    device_checks.check_random_start_is_uniform_and_independent_of_chunks("cuda")


def attack_fashion_sample(name, use_bfloat16=True):
    """Return the shipped network, and the images and margins of the attack `name` on it."""
    dataset = load_dataset("fashion_sample")
    pixels, labels = dataset.images[-2048:], dataset.labels[-2048:]
    network = Network(load_shipped_model("fashion_mnist").cuda(), pixels)
    if not use_bfloat16:
        network.bfloat16_copy = None
    images = nbsupport.attack(name, network, pixels, labels, eps=4 / 255, steps=20).images
    return network, images, Criterion(labels.long()).compute_margin(network(images))


@requires_cuda
@pytest.mark.parametrize("name", device_checks.STEP_LOOP_ATTACKS)
def test_cuda_bfloat16_steps_are_as_strong_as_float32_steps(name):
    network, _, margins = attack_fashion_sample(name)
    _, _, expected = attack_fashion_sample(name, use_bfloat16=False)
    assert (network.bfloat16_copy is not None) == (torch.cuda.get_device_capability()[0] >= 8)
    assert (margins > 0).sum() >= (expected > 0).sum() - 10
    assert margins.mean() >= expected.mean() - 0.05


@requires_cuda
def test_cuda_attack_with_little_memory_has_same_result():
    _, expected, _ = attack_fashion_sample("pgd", use_bfloat16=False)
    torch.cuda.empty_cache()
    max_bytes = torch.cuda.memory_reserved() + 2**28  # one pass over the images needs 800 MB
    torch.cuda.set_per_process_memory_fraction(max_bytes / torch.cuda.mem_get_info()[1])
    try:
        error_count = torch.cuda.memory_stats()["num_ooms"]
        _, images, _ = attack_fashion_sample("pgd", use_bfloat16=False)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > error_count
    assert (images == expected).float().mean() > 0.9


@requires_cuda
def test_cuda_successes_hold_at_batch_size_1_and_on_cpu():
    dataset, cpu_model = load_dataset("fashion_sample"), load_shipped_model("fashion_mnist")
    pixels, labels = dataset.images[-500:], dataset.labels[-500:]
    network = Network(load_shipped_model("fashion_mnist").cuda(), pixels)
    result = nbsupport.attack("cw", network, pixels, labels)
    images, labels = result.images[result.fooled], labels[result.fooled]
    assert len(images) >= 490
    assert (cpu_model(images).argmax(1) != labels).all()
    assert (torch.cat([network.predict(image) for image in images.split(1)]) != labels).all()
    assert torch.backends.cudnn.allow_tf32


@requires_cuda
@pytest.mark.parametrize("name", ["straight_through", "recurrent_head", "pruned", "float16"])
def test_cuda_gradients_agree_with_cpu(name):
    gradients = [
        Network(model, IMAGES).compute_gradients(IMAGES, lambda logits, indices: logits[:, 0])[1]
        for model in (build_form(FORMS[name]), build_form(FORMS[name]).cuda())
    ]
    assert (gradients[1] - gradients[0]).norm() <= 0.1 * gradients[0].norm()


@requires_cuda
def test_cuda_random_model_is_rejected_without_advancing_generator():
    form, message = INVALID_FORMS["dropout"]
    model, generator_state = build_form(form).cuda(), torch.cuda.get_rng_state()
    with pytest.raises(nbsupport.InputError, match=message):
        Network(model, IMAGES)
    assert torch.equal(torch.cuda.get_rng_state(), generator_state)
