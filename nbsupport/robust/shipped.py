"""The robust surrogates of the shipped networks, and the command that trains them.

`python -m nbsupport.robust.shipped mnist` replaces the file of that data set. The shipped files
were trained on one core of an AMD EPYC with AVX2, in up to half an hour each.
"""

import math
import sys
from dataclasses import replace
from pathlib import Path

import torch

from nbsupport.data import load_dataset
from nbsupport.errors import get_choice, require
from nbsupport.models.network import Network
from nbsupport.models.shipped import SHIPPED_WEIGHTS, load_shipped_checkpoint, load_shipped_model
from nbsupport.robust.adversarial import AdversarialSurrogate, train_adversarial_surrogate
from nbsupport.robust.certified import CertifiedSurrogate, train_certified_surrogate
from nbsupport.robust.distillation import Recipe
from nbsupport.seeding import use_seed
from nbsupport.storage import load_file, save_file

# For each data set: the eps of its profile, the training function, and the recipe.
RECIPES = {
    "mnist": (
        76 / 255,
        train_certified_surrogate,
        Recipe(
            76 / 255,
            10_000,
            learning_rate=0.006,
            clean_weight=2,
            label_margin=8,
            max_shift=1,
            bound_weight=1,
            width=24,
            hidden_units=192,
            deep_stages=(1,),
        ),
    ),
    "fashion_mnist": (
        8 / 255,
        train_certified_surrogate,
        Recipe(8 / 255, 4600, learning_rate=0.01, hidden_units=192),
    ),
    "cifar10": (
        2 / 255,
        train_adversarial_surrogate,
        Recipe(2 / 255, 2400, batch_size=96, learning_rate=0.03, clean_weight=0),
    ),
}


def _get_path(dataset_name: str) -> Path:
    return SHIPPED_WEIGHTS / "surrogates" / f"{dataset_name}.safetensors"


def load_shipped_surrogate(
    dataset_name: str, eps: float
) -> CertifiedSurrogate | AdversarialSurrogate | None:
    """Load the shipped network's surrogate, or return None if there is none for `eps`."""
    if dataset_name in RECIPES and math.isclose(eps, RECIPES[dataset_name][0]):
        return load_file(_get_path(dataset_name))
    return None


def train_shipped_surrogate(dataset_name: str, device: torch.device) -> None:
    """Train and save a surrogate, on the images that the shipped network was trained on."""
    _, train_surrogate, recipe = get_choice(RECIPES, dataset_name, "shipped surrogate for")
    checkpoint, dataset = load_shipped_checkpoint(dataset_name), load_dataset(dataset_name)
    require(
        checkpoint.dataset_hash == dataset.content_hash,
        f"This copy of {dataset_name} differs from the shipped network's training data.",
    )
    images = dataset.images[checkpoint.training_indices].to(device)
    network = Network(load_shipped_model(dataset_name).to(device), images)
    with use_seed(0):
        surrogate = train_surrogate(network, images, recipe)
    if isinstance(surrogate, AdversarialSurrogate):  # half the size
        weights = {
            name: value.half() if value.ndim > 1 else value
            for name, value in surrogate.weights.items()
        }
        surrogate = replace(surrogate, weights=weights)
    save_file(surrogate, _get_path(dataset_name))


if __name__ == "__main__":
    for name in sys.argv[1:] or RECIPES:
        train_shipped_surrogate(name, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
