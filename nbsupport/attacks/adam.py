"""Adam's moments. torch's own optimiser would cost two seconds of imports on first use."""

from torch import Tensor


def update_moments(
    moments: Tensor, gradient: Tensor, step_index: int, betas: tuple[float, float]
) -> tuple[Tensor, Tensor]:
    """Update the bias-corrected `moments` (2, ...) in place, with `gradient`.

    Returns the numerator and the denominator of the step, whose ratio is of order 1.
    """
    for moment, value, beta in zip(moments, (gradient, gradient.square()), betas, strict=True):
        moment.lerp_(value, (1 - beta) / (1 - beta ** (step_index + 1)))
    return moments[0], moments[1].sqrt() + 1e-8
