"""Training and loading of the generative models of MagNet and PixelDefend."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from nbsupport.detectors.scorer import check_integer
from nbsupport.inputs import convert_images
from nbsupport.progress import show_progress

MAX_STEPS = 1_000_000
_CROP_SIZE = 32


class UninitialisedConv2d(nn.Conv2d):
    """A convolution whose construction draws no random numbers.

    A scorer builds its module on first use, which must not advance the caller's generator.
    """

    def reset_parameters(self) -> None:
        """Leave the weights to `initialise_weights` or `load_state_dict`."""


def initialise_weights(module: nn.Module) -> nn.Module:
    """Give every `UninitialisedConv2d` in `module` torch's default random weights."""
    for layer in module.modules():
        if isinstance(layer, UninitialisedConv2d):
            nn.Conv2d.reset_parameters(layer)
    return module


@torch.enable_grad()
def train_module(
    module: nn.Module,
    compute_loss: Callable[[Tensor], Tensor],
    images: Tensor,
    *,
    steps: int,
    batch_size: int,
    learning_rate: float,
    device: torch.device,
) -> dict[str, Tensor]:
    """Initialise `module`, train it on random crops of `images`, and return its state dict.

    Both models are fully convolutional, so weights trained on crops apply to larger images.
    """
    check_integer("steps", steps, 1, MAX_STEPS)
    initialise_weights(module).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = torch.optim.Adam(module.parameters(), learning_rate, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / 20, 1, 2 - 2 * step / steps)
    )
    for _ in show_progress(range(steps), f"Training the {type(module).__name__}"):
        top, left = (
            torch.randint(max(1, length - _CROP_SIZE + 1), ()) for length in images.shape[2:]
        )
        indices = torch.randint(len(images), (batch_size,))
        batch = convert_images(images[indices, :, top : top + _CROP_SIZE, left : left + _CROP_SIZE])
        compute_loss(batch.to(device, memory_format=torch.channels_last)).backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    return module.cpu().state_dict()


def load_frozen_module(module: nn.Module, weights: dict[str, Tensor]) -> nn.Module:
    """Load `weights` into `module`, and disable its parameters' gradients."""
    module.load_state_dict(weights)
    return module.requires_grad_(False).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
