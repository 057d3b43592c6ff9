"""Results do not depend on threads or on the caller's torch settings, which stay unchanged."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import nbsupport
from nbsupport.models.network import Network
from nbsupport.torch_state import use_torch_defaults
from tests.models.forms import FORMS, IMAGES, build_form


@contextmanager
def use_setting(setter, value, default):
    setter(value)
    try:
        yield
    finally:
        setter(default)


def get_torch_settings():
    backends = torch.backends
    return (
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.is_autocast_enabled("cpu"),
        torch.get_float32_matmul_precision(),
        backends.cudnn.allow_tf32,
        backends.cudnn.conv.fp32_precision,
        backends.cuda.matmul.fp32_precision,
        torch.get_rng_state().tolist(),
    )


def compute_results(model, path, seed=3):
    images = nbsupport.attack("pgd", model, IMAGES[:4], [0] * 4, steps=2, seed=seed).images
    nbsupport.fit_detector(model, IMAGES[:40], IMAGES[40:], fp=0.2, seed=seed).save(path)
    return nbsupport.load_detector(path, model).score(images).tolist()


@pytest.mark.parametrize(
    "create_context",
    [
        lambda: use_setting(torch.set_default_dtype, torch.float64, torch.float32),
        lambda: use_setting(torch.set_default_dtype, torch.bfloat16, torch.float32),
        lambda: use_setting(torch.set_default_device, "meta", None),
        lambda: use_setting(torch.set_float32_matmul_precision, "medium", "highest"),
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu"),
        torch.inference_mode,
    ],
)
def test_results_are_independent_of_torch_settings(create_context, tmp_path):
    model = build_form(FORMS["plain"])
    expected = compute_results(model, tmp_path / "expected")
    with create_context():
        settings = get_torch_settings()
        assert compute_results(model, tmp_path / "actual", seed=np.int64(3)) == expected
        assert get_torch_settings() == settings


def test_tf32_stays_disabled_until_last_thread_exits():
    settings, first, second = get_torch_settings(), use_torch_defaults(), use_torch_defaults()
    with ThreadPoolExecutor(1) as thread:
        first.__enter__()
        thread.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        state_between_exits = torch.backends.cudnn.allow_tf32
        thread.submit(second.__exit__, None, None, None).result()
    assert not state_between_exits
    assert get_torch_settings() == settings


@pytest.mark.parametrize("name", ["plain", "closure_hook"])
def test_concurrent_calls_return_serial_results(name):
    model = build_form(FORMS[name])
    detector = nbsupport.fit_detector(model, IMAGES[:40], IMAGES[40:], fp=0.2)

    def score_attacked_images(seed):
        images = IMAGES[seed : 2 * seed + 1]
        result = nbsupport.attack("pgd", model, images, [0] * len(images), steps=1, seed=seed)
        return [detector.score(result.images).tolist() for _ in range(5)]

    settings = get_torch_settings()
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(score_attacked_images, range(12)))
    assert results == list(map(score_attacked_images, range(12)))
    assert get_torch_settings() == settings


@pytest.mark.parametrize("name", ["plain", "patched_forward", "pruned", "call_counter"])
def test_network_does_not_modify_model(name):
    model = build_form(FORMS[name]).train()
    state_dict = copy.deepcopy(model.state_dict())
    Network(model, IMAGES).compute_gradients(IMAGES, lambda logits, indices: logits)
    torch.testing.assert_close(model.state_dict(), state_dict, rtol=0, atol=0)
    assert all(layer.training for layer in model.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())


def test_network_can_be_pickled():
    network = Network(build_form(FORMS["plain"]), IMAGES)
    assert torch.equal(pickle.loads(pickle.dumps(network))(IMAGES), network(IMAGES))
