"""Keys for users' code that follow its output, since it may read files that no source names."""

import os
from itertools import count

from torch import Tensor

from nbsupport.progress import COMMAND_KERNEL_VARIABLE
from nbsupport.study.keys import Lazy, compute_key
from nbsupport.study.stages.cache import Cache

_RELATIVE_TOLERANCE = 1e-3  # of the output's deviation from its mean: another processor's rounding
_command_fingerprints: dict[str, str] = {}  # a command's notebooks share one trial


def _is_close(output: Tensor, expected: Tensor) -> bool:
    tolerance = _RELATIVE_TOLERANCE * (expected - expected.mean()).norm()
    return output.shape == expected.shape and bool((output - expected).norm() <= tolerance)


def _get_output(output: Tensor) -> Tensor:
    return output


def _find_stored_output(cache: Cache, trial: Lazy[Tensor]) -> Tensor:
    """Return the first stored output of `trial` that matches, after storing it if it is new."""
    output = trial.load()
    for index in count():
        version = Lazy(compute_key(trial, index), lambda: output)
        stored = cache.defer("trial", _get_output, version).load()
        # Code with an unseeded generator never repeats its output, so it keeps its first.
        if _is_close(output, stored) or (index == 0 and not _is_close(trial.load(), output)):
            break
    return stored


def compute_fingerprint(cache: Cache, trial: Lazy[Tensor]) -> str:
    """Run `trial`, a call of a user's code on a few images, and hash its key and output."""
    if trial.key not in _command_fingerprints or COMMAND_KERNEL_VARIABLE not in os.environ:
        _command_fingerprints[trial.key] = compute_key(trial, _find_stored_output(cache, trial))
    return _command_fingerprints[trial.key]
