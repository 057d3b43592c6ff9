"""Reproducible random numbers that leave the caller's generator states unchanged."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral

import numpy as np
import torch

from nbsupport.errors import require

# The generators are process-wide, so concurrent threads would consume each other's numbers.
_GENERATOR_LOCK = threading.RLock()


def convert_seed(seed: int) -> int:
    """Return `seed`, which may be a NumPy integer, as an `int` that every generator accepts."""
    require(
        isinstance(seed, Integral) and 0 <= seed < 2**32,
        f"seed must be an integer from 0 to 2**32 - 1, not {seed!r}.",
    )
    return int(seed)


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Temporarily seed torch's CPU generator, and Python's and NumPy's, which ART uses."""
    seed = convert_seed(seed)
    with _GENERATOR_LOCK, torch.random.fork_rng(devices=[]):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
