"""What it costs to score an image, in time and in forward passes of the plain network."""

import timeit
from collections.abc import Callable

import torch
from torch import Tensor

from nbsupport.detectors.detector import Detector
from nbsupport.models.network import Network


def _time_fastest_call(function: Callable[[], object]) -> float:
    return min(timeit.repeat(function, number=1, repeat=3))


@torch.no_grad()
def time_forward_pass(network: Network, images: Tensor, thread_count: int) -> float:
    """Return the seconds that the user's own module takes for `images`.

    `thread_count` is the caller's current one. It is an argument because the result depends on it.
    """
    model = network.copy_model().to(network.device)

    def run_model() -> None:
        for batch in images.split(network.batch_size):
            model(batch.to(network.device, copy=True)).cpu()

    return _time_fastest_call(run_model)


def time_detector(detector: Detector, images: Tensor, forward_seconds: float) -> dict[str, float]:
    """Time the detector's signals on `images`, beside the plain model's `forward_seconds`."""
    seconds = _time_fastest_call(lambda: detector.compute_signals(images))
    return {
        "ms_an_image": 1000 * seconds / len(images),
        "forward_passes": seconds / forward_seconds,
    }
