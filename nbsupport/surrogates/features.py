"""The surrogates' feature spaces: pixels, HOG, and the CNN's activations."""

import math
import re

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nbsupport.batching import map_batches
from nbsupport.bpda import substitute_gradient
from nbsupport.errors import require
from nbsupport.inputs import dequantise_images
from nbsupport.models.network import LOGITS, Network, compute_channel_means
from nbsupport.storage import Stored, store_as

SPACE_PATTERN = r"raw|hog|pca[1-9]\d*"
MAX_PIXEL_VALUES = 96 * 96 * 3
MAX_ACTIVATION_CHANNELS = 4096  # a wider layer is subsampled with a constant stride


def sample_channels(values: Tensor, max_count: int) -> Tensor:
    """Return at most `max_count` columns of `values` (N, channels), with a constant stride.

    Passing the result's width as `max_count` selects the same columns.
    """
    # A strided view would keep the whole layer in memory.
    return values[:, :: math.ceil(values.shape[1] / max_count)].contiguous()


def sample_channel_means(activations: Tensor) -> Tensor:
    """Return the means of up to `MAX_ACTIVATION_CHANNELS` channels, with shape (N, channels)."""
    return sample_channels(compute_channel_means(activations), MAX_ACTIVATION_CHANNELS)


def _normalise_blocks(blocks: Tensor) -> Tensor:
    """Scale the last dimension of `blocks` to unit L2 norm."""
    return blocks / (blocks.square().sum(-1, keepdim=True) + 1e-10).sqrt()


def compute_hog(images: Tensor) -> Tensor:
    """Compute scikit-image's histogram of oriented gradients for a batch, as (N, features).

    The bin count, cell size and block size are the surrogate paper's.
    """
    is_large_rgb = images.shape[1] == 3 and min(images.shape[2:]) >= 24
    bin_count, cell_size, block_size = (9, 8, 3) if is_large_rgb else (8, 4, 1)
    images = images.double()
    gradient_y = F.pad(images[:, :, 2:] - images[:, :, :-2], (0, 0, 1, 1))
    gradient_x = F.pad(images[..., 2:] - images[..., :-2], (1, 1))
    # Unlike hypot and atan2, the complex abs and angle have a finite derivative at 0.
    gradients = torch.complex(gradient_x, gradient_y)
    magnitude, channel_index = gradients.abs().max(1, keepdim=True)
    angle = gradients.gather(1, channel_index).angle() * (bin_count / math.pi)  # in bin widths
    # The 1e-9 offset assigns exact diagonals to one bin, regardless of rounding error in atan2.
    bin_index = (angle + 1e-9).floor().long() % bin_count
    histograms = images.new_zeros(len(images), bin_count, *images.shape[2:])
    histograms.scatter_(1, bin_index, magnitude)

    def compute_soft_histograms() -> Tensor:
        """Interpolate each magnitude linearly between its two nearest bins, for BPDA."""
        offsets = angle - torch.arange(bin_count)[:, None, None]
        centre_offsets = (offsets + (bin_count - 1) / 2) % bin_count - bin_count / 2
        return magnitude * (1 - centre_offsets.abs()).relu()

    histograms = substitute_gradient(histograms, images, compute_soft_histograms)
    cells = F.avg_pool2d(histograms, cell_size)
    blocks = cells.unfold(2, block_size, 1).unfold(3, block_size, 1)
    blocks = blocks.permute(0, 2, 3, 4, 5, 1).flatten(3)
    return _normalise_blocks(_normalise_blocks(blocks).clamp(max=0.2)).flatten(1)  # L2-Hys


def compute_logits_and_activations(network: Network, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits of `images`, and the float64 inputs of the last linear layer."""
    last_layer = network.layers[-1]

    def compute_outputs(batch: Tensor) -> list[Tensor]:
        outputs = network.get_activations(batch, [last_layer], sample_channel_means, logits=True)
        return [outputs[LOGITS], outputs[last_layer].double()]

    logits, activations = map_batches(compute_outputs, images, 4 * network.batch_size)
    return logits, activations


class Features(Stored):
    """A fitted feature extractor, which maps images and activations to (N, features) float64.

    `space` is raw, hog, or pcaN: the first N principal components of the standardised activations.
    """

    space: str
    mean: Tensor | None = store_as("centre", default=None)
    projection: Tensor | None = None

    @classmethod
    def fit(cls, space: str, images: Tensor, activations: Tensor) -> "Features":
        """Validate `space`, and fit the scaler and the PCA to `activations` if it is pcaN."""
        from sklearn.decomposition import PCA
        from sklearn.preprocessing import StandardScaler

        require(
            re.fullmatch(SPACE_PATTERN, space),
            f"No feature space {space!r}. Use raw, hog or pcaN, such as pca64.",
        )
        if not space.startswith("pca"):
            require(
                images[0].numel() <= MAX_PIXEL_VALUES,
                f"The space {space} takes images of up to 96×96×3 values, got shape "
                f"{tuple(images.shape[1:])}. Use pca64.",
            )
            return cls(space)
        scaler = StandardScaler().fit(activations)
        component_count = min(int(space.removeprefix("pca")), *activations.shape)
        pca = PCA(component_count, svd_solver="full").fit(scaler.transform(activations))
        # Contiguous, as after loading: the layout decides the last bit of a matrix product.
        projection = np.ascontiguousarray((pca.components_ / scaler.scale_).T)
        return cls(space, torch.from_numpy(scaler.mean_), torch.from_numpy(projection))

    def find_layer(self, network: Network) -> str:
        """Return the layer whose input these features were fitted on: normally the last one.

        Files of format 1 may have skipped layers that subclass `nn.Linear` or `nn.Conv2d`.
        """
        for name in reversed(network.layers):
            layer = network.module.get_submodule(name)
            width = getattr(layer, "in_features", getattr(layer, "in_channels", 0))
            if self.mean is None or width == len(self.mean) or width > MAX_ACTIVATION_CHANNELS:
                return name
        return network.layers[-1]

    def __call__(self, images: Tensor, activations: Tensor) -> Tensor:
        if self.mean is not None and self.projection is not None:
            return (sample_channels(activations, len(self.mean)) - self.mean) @ self.projection
        if images.dtype == torch.uint8:
            images = dequantise_images(images)
        if self.space == "hog":
            return torch.cat([compute_hog(batch) for batch in images.split(128)])
        return images.flatten(1).double()
