"""Running an attack's step loop without waiting for the device, and in bfloat16 where it can."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from nbsupport.models.network import Network, Objectives

_MIN_BFLOAT16_STEPS = 10  # fewer do not average out the rounding
GradientFunction = Callable[[Tensor, Objectives], tuple[Tensor, Tensor]]
StepLoop = Callable[[GradientFunction], Tensor]


def _run_and_check(network: Network, loop: StepLoop) -> Tensor:
    """Run `loop`, and check all its gradients afterwards, since a check waits for the device."""
    checksum = torch.zeros((), device=network.device)

    def compute_gradients(images: Tensor, objectives: Objectives) -> tuple[Tensor, Tensor]:
        logits, gradients = network.compute_gradients(images, objectives, check_finite=False)
        checksum.add_(gradients.sum())
        return logits, gradients

    result = loop(compute_gradients)
    network.check_gradients(checksum)
    return result


def run_step_loop(network: Network, loop: StepLoop, image_count: int, sign_steps: int) -> Tensor:
    """Return `loop(compute_gradients)`, whose argument is like `network.compute_gradients`.

    `sign_steps` is the number of steps that use only the gradient's sign. With enough of those and
    of images, logits and gradients may be bfloat16's, so the caller must evaluate the result. If
    that fails, `loop` is called again in float32.
    """
    batch_count = image_count / network.batch_size
    # Less work does not amortise the copy, and the time of a smaller batch is Python's.
    is_amortised = batch_count >= 1 / 8 and min(batch_count, 1) * sign_steps >= _MIN_BFLOAT16_STEPS
    if is_amortised and network.bfloat16_copy is not None:
        with suppress(Exception):  # on images that take another branch than the probe's
            return _run_and_check(network.bfloat16_copy, loop)
    return _run_and_check(network, loop)
