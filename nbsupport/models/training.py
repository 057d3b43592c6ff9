"""Classifier training on an in-memory data set."""

import math
from typing import Literal

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nbsupport.errors import require
from nbsupport.models.architectures import Whitening
from nbsupport.models.precision import has_native_bfloat16
from nbsupport.progress import show_progress


class _Muon(torch.optim.Optimizer):
    """Orthogonalised momentum on filters of fixed norm (Jordan 2024).

    `torch.optim.Muon` accepts only matrices and uses bfloat16, which most laptops emulate.
    """

    def __init__(self, filters: list[nn.Parameter], lr: float) -> None:
        super().__init__(filters, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            update = (weight.grad + 0.7 * momentum.mul_(0.7).add_(weight.grad)).flatten(1)
            update /= update.norm() + 1e-12
            for _ in range(3):  # Newton-Schulz: pushes every singular value toward 1
                gram = update @ update.T
                update = 3.4445 * update + (2.0315 * gram @ gram - 4.775 * gram) @ update
            weight *= math.sqrt(len(weight)) / weight.norm()
            weight -= group["lr"] * update.view(weight.shape)


def _build_optimisers(
    model: nn.Module, name: str, learning_rate: float
) -> list[torch.optim.Optimizer]:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if name == "sgd":
        return [
            torch.optim.SGD(
                parameters, learning_rate, momentum=0.9, nesterov=True, weight_decay=5e-4
            )
        ]
    adamw = torch.optim.AdamW(
        [p for p in parameters if p.ndim < 4], learning_rate / 10, weight_decay=0.05
    )
    return [_Muon([p for p in parameters if p.ndim == 4], learning_rate), adamw]


def shift_randomly(images: Tensor, max_shift: int, generator: torch.Generator) -> Tensor:
    """Translate each image by up to `max_shift` pixels along each axis, with reflection padding."""
    image_count, _, height, width = images.shape
    windows = F.pad(images, [max_shift] * 4, "reflect").unfold(2, height, 1).unfold(3, width, 1)
    row_offsets, column_offsets = torch.randint(
        2 * max_shift + 1, (2, image_count), generator=generator
    )
    return windows[torch.arange(image_count), :, row_offsets, column_offsets]


def train_classifier(
    model: nn.Module,
    training: tuple[Tensor, Tensor],
    validation: tuple[Tensor, Tensor],
    *,
    epochs: int,
    batch_size: int,
    optimiser: Literal["muon", "sgd"],
    learning_rate: float,
    shift: int,
    flip: bool,
    seed: int,
    device: torch.device,
) -> pd.DataFrame:
    """Train `model` in place on (images, labels), and return loss and accuracy per epoch and split.

    There is no label smoothing: it caps the confidence on clean images, which would make attacks
    detectable for a reason unrelated to the detectors.
    """
    images, labels = (values.to(device) for values in training)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    for layer in model.modules():
        if isinstance(layer, Whitening):
            layer.fit(images[:5000])
    batch_count = math.ceil(len(images) / batch_size)
    optimisers = _build_optimisers(model, optimiser, learning_rate)
    schedulers = [
        torch.optim.lr_scheduler.LinearLR(instance, 1, 0, epochs * batch_count)
        for instance in optimisers
    ]
    generator = torch.Generator().manual_seed(seed)
    flip_mask = (torch.rand(len(images), 1, 1, 1, generator=generator) < 0.5).to(device)
    history = []
    for epoch in show_progress(range(1, epochs + 1), "Training the CNN"):
        model.train()
        training_logits = []
        order = torch.randperm(len(images), generator=generator)
        for indices in order.tensor_split(batch_count):
            batch = shift_randomly(images[indices], shift, generator)
            if flip:  # alternating, so that any two epochs include both orientations of every image
                batch = torch.where(flip_mask[indices] ^ bool(epoch % 2), batch.flip(3), batch)
            with torch.autocast(device.type, torch.bfloat16, has_native_bfloat16(device)):
                logits = model(batch.contiguous(memory_format=torch.channels_last)).float()
            F.cross_entropy(logits, labels[indices]).backward()
            for instance, scheduler in zip(optimisers, schedulers, strict=True):
                instance.step()
                instance.zero_grad()
                scheduler.step()
            training_logits.append(logits.detach())
        model.eval()
        with torch.no_grad():
            validation_logits = torch.cat(
                [model(batch.to(device)) for batch in validation[0].split(128)]
            )
        require(
            validation_logits.isfinite().all(),
            f"Training diverged. Lower training.learning_rate from {learning_rate}.",
        )
        for split, logits, split_labels in (
            ("training", torch.cat(training_logits), labels[order]),
            ("validation", validation_logits, validation[1].to(device)),
        ):
            loss = float(F.cross_entropy(logits, split_labels))
            accuracy = 100 * float((logits.argmax(1) == split_labels).double().mean())
            history.append({"epoch": epoch, "part": split, "loss": loss, "accuracy": accuracy})
    return pd.DataFrame(history)
