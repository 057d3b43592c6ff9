"""PixelDefend's detector (Song et al. 2018): the negative log-likelihood under a PixelCNN."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nbsupport.bpda import substitute_gradient
from nbsupport.detectors.batch import ImageBatch
from nbsupport.detectors.calibration import Rule
from nbsupport.detectors.generative import UninitialisedConv2d, load_frozen_module, train_module
from nbsupport.detectors.scorer import Scorer, check_integer
from nbsupport.models.network import Network
from nbsupport.storage import store_as

# The largest PixelCNN has 94 million weights.
MAX_WIDTH = 512
MAX_DEPTH = 40


class _MaskedConv(UninitialisedConv2d):
    """A convolution over the preceding pixels in raster order, and the preceding colour channels.

    Feature i belongs to colour channel i % colour_count. The first layer must be `strict`, which
    also masks the current colour channel.
    """

    mask: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        size: int,
        colour_count: int,
        strict: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, size, padding=size // 2)
        pixel_offsets = (torch.arange(size * size) - size * size // 2).view(size, size)
        output_colours = torch.arange(out_channels)[:, None] % colour_count
        colour_offsets = output_colours - torch.arange(in_channels) % colour_count
        mask = (pixel_offsets < 0) | (
            (pixel_offsets == 0) & (colour_offsets >= int(strict))[..., None, None]
        )
        self.register_buffer("mask", mask, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, self.weight * self.mask, self.bias)


class PixelCNN(nn.Module):
    """A small residual PixelCNN with a 256-way output. The paper's PixelCNN++ is far larger."""

    def __init__(self, colour_count: int, width: int, depth: int) -> None:
        super().__init__()
        self.colour_count = colour_count
        self.first = _MaskedConv(colour_count, width, 7, colour_count, strict=True)
        self.blocks = nn.ModuleList(
            _MaskedConv(width, width, 3, colour_count) for _ in range(depth)
        )
        self.mix = _MaskedConv(width, 32 * colour_count, 1, colour_count)
        # Adjacent levels start with similar embeddings, which saves most of the training steps.
        cosine_basis = torch.cos(math.pi * torch.linspace(0, 1, 256).outer(torch.arange(1, 33)))
        self.levels = nn.Parameter(cosine_basis / torch.arange(1, 33).sqrt())
        self.prior = nn.Parameter(torch.zeros(256))

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits (N, H, W, C, 256) of each subpixel's level, given its predecessors."""
        x = self.first(4 * images - 2)
        for block in self.blocks:
            x = x + block(x.relu())
        x = self.mix(x.relu()).permute(0, 2, 3, 1).unflatten(3, (32, self.colour_count)).mT
        return F.linear(x.contiguous(), self.levels, self.prior)


def compute_bits_per_value(model: nn.Module, images: Tensor) -> Tensor:
    """Return the (N,) negative log-likelihoods of `images` under `model`, in bits a subpixel."""
    logits, values = model(images), 255 * images.permute(0, 2, 3, 1)
    nats = F.cross_entropy(logits.flatten(0, 3), values.round().long().flatten(), reduction="none")

    def compute_smoothed_loss() -> Tensor:
        kernel_denominator = 1 + (values[..., None] - torch.arange(256)).square()
        return -(logits.softmax(-1) / kernel_denominator).sum(-1).log().flatten()

    nats = substitute_gradient(nats, images, compute_smoothed_loss)
    return nats.view(len(images), -1).mean(1) / math.log(2)


class PixelDefend(Scorer):
    """Scores images by their bits per subpixel."""

    weights: dict[str, Tensor]
    architecture: tuple[int, int, int] = store_as("size")  # the arguments of PixelCNN

    @cached_property
    @torch.inference_mode(False)  # a later attack differentiates through the module
    def model(self) -> nn.Module:
        return load_frozen_module(PixelCNN(*self.architecture), self.weights)

    def list_candidate_rules(self) -> list[Rule]:
        return [Rule(("pixeldefend/bits",))]

    def compute_signals(self, batch: ImageBatch, names: Sequence[str]) -> list[Tensor]:
        chunk_size = max(1, 8192 // batch.images[0].numel())  # each subpixel has 256 logits
        chunks = batch.images.split(chunk_size)
        return [torch.cat([compute_bits_per_value(self.model, chunk) for chunk in chunks])]


def fit(
    network: Network,
    training: Tensor,
    validation: Tensor,
    *,
    steps: int = 1500,
    width: int = 32,
    depth: int = 3,
) -> PixelDefend:
    """Train a PixelCNN with `depth` residual blocks of `width` channels on `training`."""
    check_integer("width", width, 3, MAX_WIDTH)
    check_integer("depth", depth, 0, MAX_DEPTH)
    architecture = (network.shape[0], int(width), int(depth))
    model = PixelCNN(*architecture)

    def compute_loss(batch: Tensor) -> Tensor:
        return compute_bits_per_value(model, batch).mean()

    weights = train_module(
        model,
        compute_loss,
        training,
        steps=steps,
        batch_size=8,
        learning_rate=0.01,
        device=network.device,
    )
    return PixelDefend(weights, architecture)
