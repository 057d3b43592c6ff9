"""MagNet's detectors (Meng and Chen 2017): the effect of a denoising autoencoder."""

from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor, nn

from nbsupport.detectors.batch import ImageBatch
from nbsupport.detectors.calibration import Rule
from nbsupport.detectors.generative import UninitialisedConv2d, load_frozen_module, train_module
from nbsupport.detectors.scorer import Scorer
from nbsupport.errors import require
from nbsupport.models.network import Network
from nbsupport.storage import store_as

DIVERGENCES = ("divergence-10", "divergence-40")


class Autoencoder(nn.Module):
    """Three 3×3 convolutions with sigmoid activations and three hidden channels."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        sizes = ((channel_count, 3), (3, 3), (3, channel_count))
        self.layers = nn.ModuleList(UninitialisedConv2d(*size, 3, padding=1) for size in sizes)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(4 * x - 2).sigmoid()  # centred inputs converge in far fewer steps
        return x


def compute_jensen_shannon(p: Tensor, q: Tensor) -> Tensor:
    """Return the (N,) Jensen-Shannon divergences, in nats, between the rows of `p` and `q`."""
    entropy = torch.special.entr
    return (entropy((p + q) / 2) - (entropy(p) + entropy(q)) / 2).sum(1)


class MagNet(Scorer):
    """Compares images with their reconstructions. Signal names are magnet/noise/measure."""

    weights: dict[str, dict[str, Tensor]]  # training noise σ -> autoencoder state dict
    channel_count: int = store_as("channels")
    measures: tuple[str, ...]

    @cached_property
    @torch.inference_mode(False)  # a later attack differentiates through the module
    def autoencoders(self) -> dict[str, nn.Module]:
        return {
            noise: load_frozen_module(Autoencoder(self.channel_count), state_dict)
            for noise, state_dict in self.weights.items()
        }

    def list_candidate_rules(self) -> list[Rule]:
        all_measures = (*DIVERGENCES, "error")
        single_measures = [(measure,) for measure in all_measures]
        measure_sets = dict.fromkeys([self.measures, DIVERGENCES, all_measures, *single_measures])
        return [
            Rule(tuple(f"magnet/{noise}/{measure}" for measure in measures))
            for noise in self.weights
            for measures in measure_sets
        ]

    def compute_signals(self, batch: ImageBatch, names: Sequence[str]) -> list[Tensor]:
        reconstruct = cache(lambda noise: self.autoencoders[noise](batch.images))
        get_logits = cache(lambda noise: batch.network(reconstruct(noise)))

        def compute_signal(noise: str, measure: str) -> Tensor:
            if measure == "error":
                return (batch.images - reconstruct(noise)).square().mean((1, 2, 3))
            temperature = int(measure.removeprefix("divergence-"))
            return compute_jensen_shannon(
                *(
                    (logits.double() / temperature).softmax(1)
                    for logits in (batch.logits, get_logits(noise))
                )
            )

        return [compute_signal(*name.split("/")[1:]) for name in names]


def fit(
    network: Network,
    training: Tensor,
    validation: Tensor,
    *,
    noise: float | Sequence[float] | None = None,
    reconstruction: bool = False,
    steps: int = 1500,
) -> MagNet:
    """Train one autoencoder for each σ in `noise`: by default 0.1 for greyscale, 0.025 for colour.

    These are the authors' values. The default rule combines the divergences at T = 10 and 40 and,
    with `reconstruction`, the mean squared error.
    """
    channel_count = network.shape[0]
    noise = (0.1 if channel_count == 1 else 0.025) if noise is None else noise
    sigmas = np.ravel(noise).tolist()
    require(
        0 < len(sigmas) <= 10
        and all(isinstance(sigma, int | float) and 0 <= sigma <= 1 for sigma in sigmas),
        f"noise must be a number from 0 to 1, or a list of up to 10 of them, not {noise!r}.",
    )

    def train_autoencoder(sigma: float) -> dict[str, Tensor]:
        model = Autoencoder(channel_count)

        def compute_loss(batch: Tensor) -> Tensor:
            noisy = batch + sigma * torch.randn(batch.shape).to(batch.device)
            return (model(noisy.clamp(0, 1)) - batch).square().mean()

        return train_module(
            model,
            compute_loss,
            training,
            steps=steps,
            batch_size=16,
            learning_rate=0.01,
            device=network.device,
        )

    measures = (*DIVERGENCES, "error") if reconstruction else DIVERGENCES
    return MagNet(
        {f"{sigma:g}": train_autoencoder(sigma) for sigma in sigmas}, channel_count, measures
    )
