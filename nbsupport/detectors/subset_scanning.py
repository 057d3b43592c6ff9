"""Subset Scanning (Speakman et al. 2018): the most anomalous subset of a layer's units."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from nbsupport.bpda import substitute_gradient
from nbsupport.detectors.batch import ImageBatch, map_image_batches
from nbsupport.detectors.calibration import Rule
from nbsupport.detectors.scorer import Scorer
from nbsupport.errors import require
from nbsupport.models.network import Network
from nbsupport.storage import store_as

MAX_UNITS = 16_384  # a wider layer is scanned on a fixed random sample of its units
MAX_BACKGROUND_IMAGES = 1000


def _count_ranks(values: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return counts[n, k]: the units where exactly k of `background` are >= image n's value.

    `values` is (units, N), and `background` is (units, ranks), sorted in each row.
    """
    rank_count, image_count = background.shape[1], values.shape[1]
    counts = np.zeros(image_count * rank_count)
    block_size = 1 + 2**16 // image_count  # units in a block that fits the CPU cache
    for start in range(0, len(background), block_size):
        block, clean = values[start : start + block_size], background[start : start + block_size]
        flat_indices = np.flatnonzero(block > clean[:, :1])
        unit_indices, keys, span = flat_indices // image_count, block.take(flat_indices), rank_count
        # A vectorised, branch-free binary search, which is faster than np.searchsorted.
        positions = unit_indices * rank_count
        while step := span // 2:
            positions += (clean.ravel()[step:].take(positions) < keys) * step
            span -= step
        image_indices = flat_indices - unit_indices * image_count
        np.add.at(counts, (image_indices + unit_indices + 1) * rank_count - 1 - positions, 1.0)
    return counts.reshape(image_count, rank_count)


def compute_berk_jones(activations: Tensor, upper_half: Tensor, clean_count: int) -> Tensor:
    """Return the maximum over k of k · log(1 / p₍ₖ₎), for the units' sorted p-values up to 0.5.

    `activations` is (N, units). `upper_half` is (units, ·): each unit's highest values on
    `clean_count` clean images, sorted. Any lower value has p > 0.5.
    """
    require(activations.sum().isfinite(), "The model's activations are NaN or infinite.")
    # Uniform image regions give exact ties, which a convolution's rounding error must not break.
    lowered = activations.detach().T.contiguous() - 1e-6 * upper_half[:, -1].abs().max()
    # There are few possible p-values, so counting them replaces a sort.
    counts = _count_ranks(lowered.numpy(), upper_half.numpy())
    p_values = np.arange(1, upper_half.shape[1] + 1) / (clean_count + 1)
    scores = torch.from_numpy((counts.cumsum(1) * -np.log(p_values)).max(1))

    def compute_smooth_excess() -> Tensor:
        medians, ranges = upper_half[:, 0], upper_half[:, -1] - upper_half[:, 0]
        return ((activations - medians).relu() / (ranges + ranges.mean()) * 20).log1p().sum(1)

    return substitute_gradient(scores, activations, compute_smooth_excess)


@cache
def _sample_indices(unit_count: int, sample_size: int) -> np.ndarray:
    """Return a fixed sample, as an array: autograd rejects a tensor cached in inference mode."""
    generator = torch.Generator().manual_seed(0)
    return torch.randperm(unit_count, generator=generator)[:sample_size].numpy().copy()


def sample_units(activations: Tensor, max_count: int = MAX_UNITS) -> Tensor:
    """Flatten `activations` to (N, units), and keep a fixed sample of up to `max_count`."""
    flat = activations.flatten(1)
    if flat.shape[1] <= max_count:
        return flat
    return flat[:, _sample_indices(flat.shape[1], max_count)]


class SubsetScanning(Scorer):
    """Scores one layer's activations by their Berk-Jones statistic."""

    backgrounds: dict[str, Tensor]  # layer -> the upper half of each unit's sorted clean values
    clean_count: int = store_as("images")

    def list_candidate_rules(self) -> list[Rule]:
        return [Rule((f"subset/{layer}",)) for layer in self.backgrounds]

    def select_signals(self, names: Sequence[str]) -> "SubsetScanning":
        layers = [name.removeprefix("subset/") for name in names]
        return SubsetScanning(
            {layer: self.backgrounds[layer] for layer in layers}, self.clean_count
        )

    def compute_signals(self, batch: ImageBatch, names: Sequence[str]) -> list[Tensor]:
        layers = [name.removeprefix("subset/") for name in names]
        activations = batch.get_activations(layers, sample_units)
        return [
            compute_berk_jones(activations[layer], self.backgrounds[layer], self.clean_count)
            for layer in layers
        ]


def fit(
    network: Network, training: Tensor, validation: Tensor, *, layer: str | None = None
) -> SubsetScanning:
    """Record clean inputs of `layer`. The default is the authors': the first layer's output."""
    layers = list(dict.fromkeys(network.resolve_layer_names(layer)))
    clean = validation[:MAX_BACKGROUND_IMAGES]
    activations = map_image_batches(
        lambda batch: list(batch.get_activations(layers, sample_units).values()), network, clean
    )
    backgrounds = {
        name: values.T.contiguous().sort(1).values[:, len(clean) // 2 :].contiguous()
        for name, values in zip(layers, activations, strict=True)
    }
    return SubsetScanning(backgrounds, len(clean))
