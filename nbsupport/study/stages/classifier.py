"""The second stage: the network under attack, and its predictions on clean images."""

import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from nbsupport.data import Dataset
from nbsupport.errors import get_choice, require
from nbsupport.models.architectures import build_model
from nbsupport.models.checkpoints import load_weights
from nbsupport.models.network import Network
from nbsupport.models.shipped import TrainingCheckpoint, load_shipped_checkpoint
from nbsupport.models.training import train_classifier
from nbsupport.storage import compute_hash
from nbsupport.study.config.plugins import Plugin
from nbsupport.study.config.settings import Settings, Training
from nbsupport.study.keys import Lazy, compute_key, defer
from nbsupport.study.stages.cache import Cache
from nbsupport.study.stages.dataset import DatasetStage, Selection, select_images
from nbsupport.study.stages.fingerprints import compute_fingerprint

_ARCHITECTURE_KEYS = {"architecture", "depth", "width"}


def _build_untrained_model(architecture: dict[str, Any], dataset: Dataset, seed: int) -> nn.Module:
    channel_count, class_count = dataset.images.shape[1], len(dataset.class_names)
    size = {"depth": architecture["depth"], "width": architecture["width"]}
    return build_model(architecture["architecture"], channel_count, class_count, seed=seed, **size)


def _train_model(
    architecture: dict[str, Any],
    training: Training,
    dataset: Dataset,
    split_indices: Sequence[Tensor],
    seed: int,
    device: str,
) -> TrainingCheckpoint:
    """Train on the first of `split_indices`, and report each epoch's accuracy on the second."""
    model, start = _build_untrained_model(architecture, dataset, seed), time.perf_counter()
    splits = [
        (select_images(dataset, indices), dataset.labels[indices]) for indices in split_indices
    ]
    options = training.model_dump()
    history = train_classifier(
        model, splits[0], splits[1], **options, seed=seed, device=torch.device(device)
    )
    seconds, recipe = time.perf_counter() - start, architecture | options
    return TrainingCheckpoint(
        model.state_dict(), recipe, dataset.content_hash, split_indices[0], history, seconds
    )


def _build_network(
    model: nn.Module, example: Tensor, layers: list[str], is_external: bool
) -> Network:
    """Return the frozen copy of `model`, whose detectors read `layers`."""
    prefix = "model." if is_external else ""  # added by the normalising wrapper
    network = Network(model, example, [prefix + name for name in layers])
    for name in layers:
        user_names = dict.fromkeys(layer.removeprefix(prefix) for layer in network.layers)
        get_choice(user_names, name, "layer in model.layers named")
    return network


def _classify_split(
    network: Network, dataset: Dataset, split: str, indices: Tensor
) -> pd.DataFrame:
    """Return the metadata rows of clean images. An unlabelled one gets the predicted class."""
    predictions, labels = network.predict(dataset.images[indices]), dataset.labels[indices]
    labels = torch.where(labels < 0, predictions, labels)
    return pd.DataFrame(
        {
            "part": split,
            "suite": "clean",
            "family": "clean",
            "attack": "clean",
            "source": indices.numpy(),
            "label": labels.numpy(),
            "target": -1,
            "predicted": predictions.numpy(),
            "outcome": np.where(labels == predictions, "correct", "wrong"),
        }
    )


class ClassifierStage:
    """`get_given_model` returns a network that needs no training here, or else None.

    `model_source` is the user's code behind that network, if there is any.
    """

    def __init__(
        self,
        settings: Settings,
        data: DatasetStage,
        cache: Cache,
        get_given_model: Callable[[], nn.Module | None],
        model_source: Plugin | None,
    ) -> None:
        self._settings, self._data, self._cache = settings, data, cache
        self._get_given_model, self._model_source = get_given_model, model_source
        self._architecture = settings.model.model_dump(include=_ARCHITECTURE_KEYS)
        self._correct_indices: dict[str, Tensor] = {}
        has_gpu = torch.cuda.is_available()
        require(has_gpu or settings.device != "cuda", "device = 'cuda', but torch finds no GPU.")
        self.device = torch.device("cuda" if has_gpu and settings.device != "cpu" else "cpu")

    def _load_shipped_checkpoint(self) -> TrainingCheckpoint:
        checkpoint = load_shipped_checkpoint(self._settings.data)
        for key, value in (self._architecture | self._settings.training.model_dump()).items():
            require(
                checkpoint.recipe[key] == value,
                f"{key} = {value!r}, but the shipped network has {checkpoint.recipe[key]!r}. Set "
                "model.shipped=false to train a network of your own.",
            )
        return checkpoint

    @cached_property
    def checkpoint(self) -> TrainingCheckpoint | None:
        """The record of the training, or None for a user's network."""
        settings = self._settings
        if settings.model.external:
            return None
        if settings.model.shipped:
            return self._load_shipped_checkpoint()
        split_indices = [self._data.splits["training"], self._data.splits["validation"]]
        recipe = self._architecture, settings.training
        inputs = self._data.defer_dataset(), split_indices, settings.seed, self.device.type
        return self._cache.defer("cnn", _train_model, *recipe, *inputs).load()

    def _build_untrained_model(self) -> nn.Module:
        return _build_untrained_model(self._architecture, self._data.dataset, self._settings.seed)

    @cached_property
    def model(self) -> nn.Module:
        """The ordinary torch module, in eval mode. It takes images in [0, 1] and returns logits."""
        model = self._get_given_model()
        if model is None:
            assert self.checkpoint is not None
            model = load_weights(self._build_untrained_model(), self.checkpoint.weights)
        return model.to(self.device).eval()

    @cached_property
    def weights_hash(self) -> str:
        state = self.model.state_dict().items()
        return compute_hash({name: value for name, value in state if isinstance(value, Tensor)})

    @cached_property
    def lazy_network(self) -> Lazy[Network]:
        """The network as an input of later stages, keyed by its weights, code and device."""
        settings = self._settings.model
        definition = settings.model_dump(mode="json", exclude={"weights"}), self._model_source
        model_key = compute_key(self.weights_hash, definition, self.device.type)
        model = Lazy(model_key, lambda: self.model)
        example = self._data.defer_images(torch.arange(2))
        network = defer(_build_network, model, example, settings.layers, settings.external)
        # Copied at once, so that a later change to `model` cannot be stored under this key.
        frozen_network = network.load()
        key = network.key
        if self._model_source:
            trial = Lazy(key, lambda: frozen_network(example.load()))
            key = compute_fingerprint(self._cache, trial)
        return Lazy(key, lambda: frozen_network)

    @property
    def has_gradient(self) -> bool:
        """Whether gradient attacks can run. Asking does not start a training."""
        return not self._settings.model.external or self.network.has_gradient

    def build_probe_network(self) -> Network:
        """Return a network to validate settings on. One that needs training stays untrained."""
        if self._settings.model.external:
            return self.network
        example, layers = self.images(torch.arange(2)), self._settings.model.layers
        return _build_network(self._build_untrained_model(), example, layers, is_external=False)

    @property
    def network(self) -> Network:
        """The frozen copy that attacks and detectors run on."""
        return self.lazy_network.load()

    def images(self, selection: Selection, max_count: int | None = None) -> Tensor:
        """Return clean images.

        Parameters
        ----------
        selection : str or Tensor
            The name of a split, such as "test", or indices into the data set.
        max_count : int, optional
            Return only this many, from the first.

        Returns
        -------
        Tensor
            Float32 images of shape (N, C, H, W), in [0, 1].
        """
        return select_images(self._data.dataset, self._data.get_indices(selection)[:max_count])

    def labels(self, selection: Selection) -> Tensor:
        """Return the labels of clean images.

        Parameters
        ----------
        selection : str or Tensor
            The name of a split, such as "test", or indices into the data set.

        Returns
        -------
        Tensor
            Class indices of shape (N,). An unlabelled image gets the network's prediction.
        """
        indices = self._data.get_indices(selection)
        labels = self._data.dataset.labels[indices]
        if (is_unlabelled := labels < 0).any():
            labels[is_unlabelled] = self.network.predict(self.images(indices[is_unlabelled]))
        return labels

    def get_clean_rows(self, split: str) -> pd.DataFrame:
        """Return the clean images of `split` as rows of the table of scores."""
        inputs = self.lazy_network, self._data.defer_dataset(), split, self._data.splits[split]
        rows = self._cache.defer(f"clean-{split}", _classify_split, *inputs).load()
        return rows.assign(weight=self._data.get_clean_weights(split).numpy(), l2=0.0, linf=0.0)

    def get_correct_indices(self, split: str) -> Tensor:
        """Return the images of `split` that are classified correctly. Only these are attacked."""
        if split not in self._correct_indices:
            is_correct = self.get_clean_rows(split).outcome == "correct"
            self._correct_indices[split] = self._data.splits[split][is_correct.tolist()]
        return self._correct_indices[split]
