"""Mahalanobis distance to the nearest class, at several layers (Lee et al. 2018)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nbsupport.detectors.batch import ImageBatch, map_image_batches
from nbsupport.detectors.calibration import Rule
from nbsupport.detectors.scorer import Scorer
from nbsupport.models.network import Network, compute_channel_means
from nbsupport.storage import store_as
from nbsupport.surrogates.features import sample_channel_means, sample_channels

MAX_IMAGES = 20_000


class Mahalanobis(Scorer):
    """Combines the layers by their smallest p-value, where Lee et al. train weights on attacks."""

    whitening_matrices: dict[str, Tensor] = store_as("whiteners")
    whitened_means: dict[str, Tensor] = store_as("centres")  # layer -> (classes, channels)

    def list_candidate_rules(self) -> list[Rule]:
        names = tuple(f"mahalanobis/{layer}" for layer in self.whitened_means)
        return [Rule(members) for members in dict.fromkeys([names, *((name,) for name in names)])]

    def compute_signals(self, batch: ImageBatch, names: Sequence[str]) -> list[Tensor]:
        layers = [name.removeprefix("mahalanobis/") for name in names]
        activations = batch.get_activations(layers, compute_channel_means)
        return [self._compute_distance(layer, activations[layer]) for layer in layers]

    def _compute_distance(self, layer: str, channel_means: Tensor) -> Tensor:
        """Return the (N,) Mahalanobis distances to the nearest class mean of `layer`."""
        whitening_matrix = self.whitening_matrices[layer]
        features = sample_channels(channel_means, len(whitening_matrix)).double()
        return torch.cdist(features @ whitening_matrix, self.whitened_means[layer]).amin(1)


def fit(
    network: Network, training: Tensor, validation: Tensor, *, layers: Sequence[str] | None = None
) -> Mahalanobis:
    """Fit class-conditional Gaussians with a tied covariance to each layer's channel means."""
    layer_names = list(dict.fromkeys(network.resolve_layer_names(layers)))

    def compute_outputs(batch: ImageBatch) -> list[Tensor]:
        return [*batch.get_activations(layer_names, sample_channel_means).values(), batch.predicted]

    *activations, predicted = map_image_batches(compute_outputs, network, training[:MAX_IMAGES])
    _, labels, counts = predicted.unique(return_inverse=True, return_counts=True)
    whitening_matrices, whitened_means = {}, {}
    for layer, values in zip(layer_names, activations, strict=True):
        features = values.double()
        means = (
            features.new_zeros(len(counts), features.shape[1]).index_add(0, labels, features)
            / counts[:, None]
        )
        residuals = features - means[labels]
        variances, eigenvectors = torch.linalg.eigh(residuals.T @ residuals / len(features))
        ridge = 1e-4 * variances.mean() + 1e-12  # dead units have zero variance
        whitening_matrices[layer] = eigenvectors.contiguous() / (variances + ridge).sqrt()
        whitened_means[layer] = means @ whitening_matrices[layer]
    return Mahalanobis(whitening_matrices, whitened_means)
