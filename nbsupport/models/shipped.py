"""Trained networks with the record of their training, and those that the package ships."""

from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor, nn

from nbsupport.errors import get_choice
from nbsupport.models.architectures import build_model
from nbsupport.models.checkpoints import load_weights
from nbsupport.storage import Stored, load_file, store_as

SHIPPED_WEIGHTS = Path(__file__).with_name("weights")


class TrainingCheckpoint(Stored, tag="Trained"):
    weights: dict[str, Tensor]
    recipe: dict[str, Any]  # the architecture and the training settings
    dataset_hash: str = store_as("data")
    training_indices: Tensor = store_as("sources")
    history: pd.DataFrame = store_as("history")
    seconds: float = store_as("seconds")


def load_shipped_checkpoint(dataset_name: str) -> TrainingCheckpoint:
    """Load the shipped weights and training record for the data set `dataset_name`."""
    paths = {path.stem: path for path in sorted(SHIPPED_WEIGHTS.glob("*.safetensors"))}
    return load_file(get_choice(paths, dataset_name, "shipped network for the data"))


def load_shipped_model(dataset_name: str) -> nn.Module:
    """Load the network for mnist, fashion_mnist or cifar10. It saw no image of the test set."""
    checkpoint = load_shipped_checkpoint(dataset_name)
    size = {key: checkpoint.recipe[key] for key in ("depth", "width")}
    channel_count = 3 if dataset_name == "cifar10" else 1
    model = build_model(checkpoint.recipe["architecture"], channel_count, 10, **size)
    return load_weights(model, checkpoint.weights).eval()
