"""Batches shrink to fit the device's memory, without changing the results."""

import pytest
import torch
from torch import nn

import nbsupport
from nbsupport.attacks.balls import LinfBall
from nbsupport.batching import Batcher, map_batches
from nbsupport.models import memory
from nbsupport.models.network import Network
from tests.models.forms import FORMS, IMAGES, build_form, map_input


def limit_batch_size(max_size):
    def check_batch(batch):
        if len(batch) > max_size:
            raise torch.OutOfMemoryError
        return batch

    return check_batch


def test_batch_is_halved_until_it_fits_and_stays_so():
    batcher, check_batch = Batcher(100), limit_batch_size(3)
    batches = batcher.run_batches(lambda indices: check_batch(range(11)[indices]), 11)
    assert [len(batch) for _, batch in batches] == [2, 2, 2, 2, 2, 1]
    assert batcher.batch_size == 2
    assert torch.equal(map_batches(lambda x: [check_batch(x)], IMAGES, 50)[0], IMAGES)


def test_error_is_raised_if_one_image_does_not_fit():
    batcher = Batcher(8)
    with pytest.raises(torch.OutOfMemoryError):
        list(batcher.run_batches(lambda indices: limit_batch_size(0)(IMAGES[indices]), 8))
    assert batcher.batch_size == 8


@pytest.mark.parametrize("name", ["pgd", "apgd", "deepfool"])
def test_attack_with_little_memory_has_same_result(name):
    results = [
        nbsupport.attack(name, build_form(form), IMAGES[:12], [0] * 12, steps=3).images
        for form in (map_input(limit_batch_size(5)), FORMS["plain"])
    ]
    assert (results[0] == results[1]).float().mean() > 0.99


@pytest.mark.parametrize("name", ["pgd", "apgd"])
def test_halved_chunk_has_same_random_start(name, monkeypatch):
    arguments = name, build_form(FORMS["plain"]), IMAGES[:12], [0] * 12
    settings = {"steps": 1, "eps": 0.2} | ({"step": 0.01} if name == "pgd" else {})
    expected, project = nbsupport.attack(*arguments, **settings).images, LinfBall.project
    monkeypatch.setattr(LinfBall, "project", lambda ball, x: project(ball, limit_batch_size(5)(x)))
    assert torch.equal(nbsupport.attack(*arguments, **settings).images, expected)


def test_activations_with_little_memory_are_same_and_keep_channels_last():
    networks = [Network(build_form(map_input(limit_batch_size(n))), IMAGES) for n in (5, 64)]
    torch.testing.assert_close(
        *(x.get_activations(IMAGES, ["conv2"], nn.Identity(), logits=True) for x in networks)
    )
    assert not networks[0].module.conv2.weight.is_contiguous()


@pytest.mark.parametrize(("image_count", "expected"), [(0, 1), (100, 64), (300, 256), (700, 600)])
def test_batch_size_follows_free_memory(image_count, expected, monkeypatch):
    module = nn.Sequential(nn.Flatten(), nn.Linear(64, 1000), nn.Tanh()).requires_grad_(False)
    image_bytes = 4 * (64 + 1000)  # the image, and tanh's output
    assert memory.measure_bytes_per_image(module, IMAGES[:2]) == image_bytes
    monkeypatch.setattr(memory, "get_free_bytes", lambda device: 3 * image_count * image_bytes)
    assert memory.fit_batch_size(module, IMAGES[:2], 600) == expected
