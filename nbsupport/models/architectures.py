"""The paper's three CNN families, and a fast one for colour images on a CPU.

Each builder's defaults give the published size. `depth` counts layers as the family's authors do.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from nbsupport.errors import get_choice, require
from nbsupport.seeding import use_seed


def _build_conv(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Conv2d:
    return nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False
    )


def _build_preactivated_conv(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Sequential:
    return nn.Sequential(
        nn.BatchNorm2d(in_channels),
        nn.ReLU(inplace=True),
        _build_conv(in_channels, out_channels, kernel_size, stride),
    )


def _build_average_pool_head(in_channels: int, class_count: int) -> list[nn.Module]:
    pooling = [
        nn.BatchNorm2d(in_channels),
        nn.ReLU(inplace=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    ]
    return [*pooling, nn.Linear(in_channels, class_count)]


def simplenet(
    channel_count: int, class_count: int, depth: int = 13, width: int = 128
) -> nn.Sequential:
    """Build SimpleNet (Hasanpour et al. 2016).

    `width=32` is their slim variant. A `depth` under 13 omits the most expensive convolutions.
    """
    require(4 <= depth <= 13, f"SimpleNet's depth must be from 4 to 13, not {depth}.")
    stages = [
        [min(64, 2 * width), width, width, width],
        [width, width, 2 * width],
        [2 * width, 2 * width],
        [4 * width, max(8 * width, width**2 // 8), 2 * width],
        [max(64, 2 * width)],
    ]
    included_indices = [0, 6, 7, 12, 9, 4, 8, 5, 1, 11, 10, 2, 3][:depth]
    layers: list[nn.Module] = []
    index = 0
    for stage in stages:
        for out_channels in stage:
            if index in included_indices:
                conv = _build_conv(
                    channel_count, out_channels, kernel_size=1 if index in (10, 11) else 3
                )
                layers += [conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]
                channel_count = out_channels
            index += 1
        # Pooling before the ReLU gives the same result for a quarter of the ReLU's work.
        layers.insert(-1, nn.AdaptiveMaxPool2d(1) if stage is stages[-1] else nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channel_count, class_count))


class _DualPathEntry(nn.Module):
    """A stage's first block: a residual block, concatenated with the initial dense channels."""

    def __init__(self, in_channels: int, width: int, growth: int, stride: int) -> None:
        super().__init__()
        self.activate = nn.Sequential(nn.BatchNorm2d(in_channels), nn.ReLU(inplace=True))
        self.residual = nn.Sequential(
            _build_conv(in_channels, width, 3, stride), _build_preactivated_conv(width, width)
        )
        self.shortcut = _build_conv(in_channels, width, 1, stride)
        self.dense = _build_conv(in_channels, 2 * growth, 3, stride)

    def forward(self, x: Tensor) -> Tensor:
        x = self.activate(x)
        return torch.cat([self.residual(x) + self.shortcut(x), self.dense(x)], 1)


class _DualPathBlock(nn.Module):
    """Adds `width` output channels to the residual path and appends `growth` to the dense path."""

    def __init__(self, in_channels: int, width: int, growth: int) -> None:
        super().__init__()
        self.width = width
        out_channels = width + growth
        self.body = nn.Sequential(
            _build_preactivated_conv(in_channels, out_channels),
            _build_preactivated_conv(out_channels, out_channels),
        )

    def forward(self, x: Tensor) -> Tensor:
        y, width = self.body(x), self.width
        return torch.cat([x[:, :width] + y[:, :width], x[:, width:], y[:, width:]], 1)


def dualpath(
    channel_count: int, class_count: int, depth: int = 28, width: int = 160
) -> nn.Sequential:
    """Build a dual-path wide ResNet (Chen et al. 2017), with stages of 1, 2 and 4 × `width`."""
    require(
        depth >= 10 and depth % 6 == 4, f"DualPath's depth must be 10, 16, 22, ..., not {depth}."
    )
    layers: list[nn.Module] = [_build_conv(channel_count, 16)]
    channel_count = 16
    for scale, stride in ((1, 1), (2, 2), (4, 2)):
        growth = scale * max(1, width // 10)
        layers.append(_DualPathEntry(channel_count, scale * width, growth, stride))
        channel_count = scale * width + 2 * growth
        for _ in range((depth - 10) // 6):
            layers.append(_DualPathBlock(channel_count, scale * width, growth))
            channel_count += growth
    return nn.Sequential(*layers, *_build_average_pool_head(channel_count, class_count))


class _DenseLayer(nn.Module):
    def __init__(self, in_channels: int, growth: int) -> None:
        super().__init__()
        self.body = _build_preactivated_conv(in_channels, growth)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.body(x)], 1)


def densenet(
    channel_count: int, class_count: int, depth: int = 40, width: int = 12
) -> nn.Sequential:
    """Build DenseNet (Huang et al. 2017) without bottlenecks. `width` is the growth rate."""
    require(depth >= 7 and depth % 3 == 1, f"DenseNet's depth must be 7, 10, 13, ..., not {depth}.")
    layers: list[nn.Module] = [_build_conv(channel_count, 16)]
    channel_count = 16
    for block in range(3):
        if block:
            layers += [
                _build_preactivated_conv(channel_count, channel_count, kernel_size=1),
                nn.AvgPool2d(2),
            ]
        for _ in range((depth - 4) // 3):
            layers.append(_DenseLayer(channel_count, width))
            channel_count += width
    return nn.Sequential(*layers, *_build_average_pool_head(channel_count, class_count))


class Whitening(nn.Conv2d):
    """Frozen 2x2 filters that decorrelate image patches, each with both signs."""

    def __init__(self, channel_count: int) -> None:
        super().__init__(channel_count, 8 * channel_count, 2)
        self.weight.requires_grad_(False)

    @torch.no_grad()
    def fit(self, images: Tensor) -> None:
        """Set the weight and bias from the patch covariance of `images` (N, C, H, W)."""
        patches = nn.functional.unfold(images, 2, stride=2).mT.flatten(0, 1)
        eigenvalues, eigenvectors = torch.linalg.eigh(patches.T.cov())
        filters = (eigenvectors / (eigenvalues + 3e-5).sqrt()).T
        filters = torch.cat([filters, -filters])
        self.weight.copy_(filters.view(self.weight.shape))
        self.get_parameter("bias").copy_(-filters @ patches.mean(0))


def airbench(
    channel_count: int, class_count: int, depth: int = 7, width: int = 64
) -> nn.Sequential:
    """Build Airbench (Jordan 2024): patch whitening, then three identity-initialised groups."""
    require(depth >= 7 and depth % 3 == 1, f"Airbench's depth must be 7, 10, 13, ..., not {depth}.")
    layers: list[nn.Module] = [Whitening(channel_count), nn.GELU()]
    channel_count *= 8
    for out_channels in (width, 2 * width, 2 * width):
        for index in range(depth // 3):
            conv = _build_conv(channel_count, out_channels)
            nn.init.dirac_(conv.weight.data[:channel_count])
            pooling = [] if index else [nn.MaxPool2d(2)]
            layers += [conv, *pooling, nn.BatchNorm2d(out_channels), nn.GELU()]
            channel_count = out_channels
    head = [nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(channel_count, class_count)]
    return nn.Sequential(*layers, *head)


ARCHITECTURES: dict[str, Callable[..., nn.Module]] = {
    "simplenet": simplenet,
    "dualpath": dualpath,
    "densenet": densenet,
    "airbench": airbench,
}


def build_model(
    name: str, channel_count: int, class_count: int, *, seed: int = 0, **size: int
) -> nn.Module:
    """Build the architecture `name`, initialised from `seed`. `size` has `depth` and `width`."""
    with use_seed(seed):
        return get_choice(ARCHITECTURES, name, "architecture")(channel_count, class_count, **size)
