"""Cache entries that forked workers compute equal those of the process itself."""

import os
import signal

import pytest
import torch

from nbsupport.study.stages import workers
from nbsupport.study.stages.cache import Cache

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture
def cache(tmp_path):
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        if not workers.count_workers(2):
            pytest.skip("this platform uses no workers")
        torch.ones(10**6).sum()  # starts the thread pool, which the workers must not wait for
        yield Cache(tmp_path, use_workers=True)
    finally:
        torch.set_num_threads(thread_count)


def differentiate_square(value):
    values = torch.full((10**6,), float(value), requires_grad=True)
    (gradient,) = torch.autograd.grad(values.square().sum(), values)
    return [float(gradient[0]), os.getpid()]


def fail_on_one(value):
    if value == 1:
        raise ValueError("value is 1")
    return value


def kill_worker(value, parent_id):
    if os.getpid() != parent_id:
        os.kill(os.getpid(), signal.SIGKILL)
    return value


def test_workers_compute_missing_entries_in_order(cache):
    entries = [cache.defer("square", differentiate_square, value) for value in range(5)]
    entries[2].load()
    gradients, process_ids = zip(*cache.load_all(entries, "Squares"), strict=True)
    assert gradients == (0, 2, 4, 6, 8)
    assert [item == os.getpid() for item in process_ids] == [False, False, True, False, False]


def test_error_in_worker_reaches_caller(cache):
    with pytest.raises(ValueError, match="value is 1"):
        cache.load_all([cache.defer("fail", fail_on_one, value) for value in range(3)], "Errors")


def test_caller_computes_entries_of_killed_workers(cache):
    entries = [cache.defer("kill", kill_worker, value, os.getpid()) for value in range(3)]
    assert cache.load_all(entries, "Killed") == [0, 1, 2]
