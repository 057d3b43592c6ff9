"""The source network of a transfer attack, trained on the target's predicted labels."""

import torch
from torch import Tensor, nn

from nbsupport.models.architectures import build_model
from nbsupport.models.checkpoints import load_weights
from nbsupport.models.network import Network
from nbsupport.models.training import train_classifier

MIN_TRANSFER_SIDE = 16  # the source network halves the image four times


def _build_source_model(target: Network, width: int, seed: int = 0) -> nn.Module:
    size = {"depth": 6, "width": width}
    return build_model("simplenet", target.shape[0], target.class_count, seed=seed, **size)


def train_source_model(
    target: Network, images: Tensor, width: int, epochs: int, seed: int
) -> dict[str, Tensor]:
    """Train a small CNN on `target`'s predictions for `images`, and return its weights."""
    seed += 1  # so that it shares no initial weights or batch order with a target of that seed
    model, labels = _build_source_model(target, width, seed), target.predict(images)
    train_classifier(
        model,
        (images, labels),
        (images[:100], labels[:100]),
        epochs=epochs,
        batch_size=128,
        optimiser="muon",
        learning_rate=0.1,
        shift=1,
        flip=False,
        seed=seed,
        device=target.device,
    )
    return model.state_dict()


def build_source_network(target: Network, width: int, weights: dict[str, Tensor]) -> Network:
    model = load_weights(_build_source_model(target, width), weights).to(target.device)
    return Network(model, torch.full((2, *target.shape), 0.5))
