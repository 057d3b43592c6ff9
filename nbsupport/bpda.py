"""Backward-pass differentiable approximation (BPDA) for scores that round, rank or saturate.

Only the gradient is replaced: the value of a score is unchanged.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

_IS_EXACT = ContextVar("is_exact", default=False)


@contextmanager
def use_exact_gradients() -> Iterator[None]:
    """Temporarily give every score its true gradient, which is 0 where it rounds or ranks."""
    token = _IS_EXACT.set(True)
    try:
        yield
    finally:
        _IS_EXACT.reset(token)


def substitute_gradient(value: Tensor, inputs: Tensor, approximate: Callable[[], Tensor]) -> Tensor:
    """Return `value` with the gradient of `approximate()`, a differentiable tensor of its shape.

    `approximate` is called only if `inputs` requires a gradient, as it does during an attack.
    """
    if not inputs.requires_grad or _IS_EXACT.get():
        return value
    approximation = approximate()
    return value.detach() + (approximation - approximation.detach())


def substitute_agreement_gradient(
    value: Tensor, cnn_probabilities: Tensor, other_probabilities: Tensor
) -> Tensor:
    """Give `value` (N,), a distance between two (N, classes) distributions, a surrogate gradient.

    The surrogate is -log of the lower of the two probabilities of the CNN's predicted class. The
    true gradient would only revert the attack, since the CNN's output is the more sensitive one.
    """
    predictions = cnn_probabilities.argmax(1, keepdim=True)
    lower_probability = cnn_probabilities.minimum(other_probabilities).gather(1, predictions)[:, 0]
    return substitute_gradient(
        value, cnn_probabilities, lambda: -(lower_probability + 1e-300).log()
    )
