"""The first stage: a profile's data set, and its splits."""

import html
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nbsupport.data.classes import align_classes, are_integers, map_class_indices
from nbsupport.data.dataset import Dataset
from nbsupport.data.image_directory import load_image_directory
from nbsupport.data.named import BUILT_IN_DATASETS, find_dataset_path, load_dataset
from nbsupport.data.sampling import compute_sampling_weights
from nbsupport.data.splits import split_dataset
from nbsupport.data.summary import check_duplicates, describe_dataset
from nbsupport.errors import get_choice, require
from nbsupport.inputs import dequantise_images
from nbsupport.models import external
from nbsupport.models.network import Network
from nbsupport.models.shipped import load_shipped_checkpoint
from nbsupport.study.config.paths import get_working_directory
from nbsupport.study.config.settings import Settings
from nbsupport.study.keys import Lazy, defer

Selection = str | Tensor  # a split's name, or indices into the data set
HELD_OUT_SPLITS = ("validation", "calibration", "tuning", "test", "rest")
MAX_TRAINING_VALUES = 2**28  # 1 GB of float images, for fitting anything but the network
_TIMM_TRANSFORM_KEYS = ("crop_pct", "crop_mode", "interpolation", "mean")


def select_images(dataset: Dataset, indices: Tensor) -> Tensor:
    return dequantise_images(dataset.images[indices])


class DatasetStage:
    """`get_external_model` returns the user's network, which decides channels, size and classes."""

    def __init__(self, settings: Settings, get_external_model: Callable[[], nn.Module]) -> None:
        self._settings, self._get_external_model = settings, get_external_model

    def _load_arrays(self) -> Dataset:
        name, model = self._settings.data, self._settings.model
        dataset = load_dataset(name, get_working_directory(), model.bit_depth)
        require(
            not model.size or dataset.images.shape[2:] == (model.size[0], model.size[-1]),
            f"model.size = {model.size} is for directories; {name} is used at its own size.",
        )
        return dataset

    def _load_directory(self, directory: Path, classes: list[str]) -> Dataset:
        model = self._settings.model
        size, channel_count, timm_transform = model.size, None, None
        if model.external:
            channel_count = external.get_input_channel_count(self._get_external_model())
        if self._published_model is not None:
            config: dict[str, Any] = self._published_model.pretrained_cfg  # type: ignore[assignment]
            size = size or config["input_size"][1:]
            timm_transform = {key: config[key] for key in _TIMM_TRANSFORM_KEYS if config.get(key)}
        dataset = load_image_directory(
            directory,
            channel_count,
            (size[0], size[-1]) if size else None,
            classes,
            labelled=self._published_model is None,
            bit_depth=model.bit_depth,
            transparency=model.transparency,
            timm_transform=timm_transform,
        )
        names = dataset.class_names
        require(
            classes or not model.external or not are_integers(names) or names == sorted(names),
            "The class directories are numbers, which sort one way as text (10 before 2, as in "
            "torchvision's ImageFolder) and another as numbers. List them in model.classes, in "
            "the order of the model's outputs.",
        )
        return dataset

    @cached_property
    def _published_model(self) -> nn.Module | None:
        """The timm network, if it has its published weights."""
        name, model = self._settings.data, self._settings.model
        if not model.pretrained or model.weights:
            return None
        require(
            name not in BUILT_IN_DATASETS,
            f"model.pretrained = {model.pretrained!r} needs a directory of photographs as its "
            f"data, not {name}. For other classes than its own, give model.weights.",
        )
        return self._get_external_model().get_submodule("model")

    @cached_property
    def dataset(self) -> Dataset:
        """The data, labelled with the indices of the model's outputs."""
        name, model = self._settings.data, self._settings.model
        classes = display_names = model.classes
        if self._published_model is not None and not classes:
            classes, display_names = external.get_imagenet_classes(self._published_model)
        path = (
            None if name in BUILT_IN_DATASETS else find_dataset_path(name, get_working_directory())
        )
        dataset = (
            self._load_directory(path, classes) if path and path.is_dir() else self._load_arrays()
        )
        output_count = None
        if model.external:
            example = dequantise_images(dataset.images[:1])
            output_count = Network(self._get_external_model(), example).class_count
        dataset = align_classes(dataset, classes, output_count)
        dataset = replace(dataset, class_names=display_names or dataset.class_names)
        check_duplicates(dataset)
        return dataset

    @property
    def image_shape(self) -> tuple[int, ...]:
        return tuple(self.dataset.images.shape[1:])

    def find_exceeded_size_limit(self, max_values: int | None) -> str | None:
        """Return why a method with this limit cannot take the images, or None if it can."""
        value_count = math.prod(self.image_shape)
        if max_values is None or value_count <= max_values:
            return None
        return f"an image has {value_count:,} values, and its limit is {max_values:,}"

    @property
    def class_count(self) -> int:
        return len(self.dataset.class_names)

    @cached_property
    def escaped_class_names(self) -> list[str]:
        """The class names for figures, which would interpret any markup in them."""
        return [html.escape(name, quote=False) for name in self.dataset.class_names]

    def _resolve_classes(self, key: str) -> list[int]:
        """Convert the names or indices in the setting `attacks.<key>` to class indices."""
        indices = map_class_indices(self.dataset.class_names)
        selection = getattr(self._settings.attacks, key)
        return [get_choice(indices, name, f"class in attacks.{key} named") for name in selection]

    @cached_property
    def target_classes(self) -> list[int] | None:
        """The classes of which an attack must reach one, or None for any wrong class."""
        return self._resolve_classes("target_classes") or None

    @cached_property
    def source_classes(self) -> list[int] | None:
        """The classes whose images are attacked, or None for all."""
        source_classes = self._resolve_classes("source_classes")
        if self.target_classes is None or len(self.target_classes) > 1:
            return source_classes or None
        # An image of the only target class has nowhere to go.
        source_classes = source_classes or list(range(self.class_count))
        source_classes = [index for index in source_classes if index not in self.target_classes]
        require(
            source_classes, "attacks.source_classes and target_classes name the same one class."
        )
        return source_classes

    def _get_shipped_training_indices(self) -> Tensor:
        """Return the images that the shipped network saw, if this is the data that it saw."""
        checkpoint, size = (
            load_shipped_checkpoint(self._settings.data),
            self._settings.parts.training,
        )
        remedy = "Set model.shipped=false to train a network of your own."
        require(
            size in (None, len(checkpoint.training_indices)),
            f"parts.training = {size}, but the shipped network was trained on "
            f"{len(checkpoint.training_indices)} images. {remedy}",
        )
        require(
            checkpoint.dataset_hash == self.dataset.content_hash,
            f"This copy of {self._settings.data} differs from the official one in its images or "
            f"their order, so it is unknown which of them the shipped network has seen. {remedy}",
        )
        return checkpoint.training_indices

    @cached_property
    def splits(self) -> dict[str, Tensor]:
        """The indices of the images in each split."""
        settings, dataset = self._settings, self.dataset
        sizes = settings.parts.model_dump()
        if settings.model.shipped:
            sizes["training"] = self._get_shipped_training_indices()
        is_seen = any(
            model.weights and not model.unseen
            for model in (settings.model, settings.surrogate)
            if model
        )
        require(
            dataset.test_set_size or not is_seen,
            f"{settings.data} has no test set, so it is unknown which images your weights have "
            "seen, and thresholds set on those would be wrong. Split it into train/ and test/ "
            "(x_train and x_test), or set model.unseen=true if the weights saw none of it, and "
            "surrogate.unseen=true for a surrogate's. " + " ".join(dataset.notes[1:]),
        )
        return split_dataset(
            dataset.training_set_size,
            dataset.test_set_size,
            **sizes,
            seed=settings.seed,
            training_set_seen=is_seen,
            labels=dataset.labels,
            source_classes=self.source_classes or (),
            original_indices=dataset.original_indices,
        )

    def get_indices(self, selection: Selection) -> Tensor:
        if isinstance(selection, str):
            return get_choice(self.splits, selection, "split")
        return selection

    def defer_dataset(self) -> Lazy[Dataset]:
        return Lazy(self.dataset.content_hash, lambda: self.dataset)

    def defer_images(self, selection: Selection, max_count: int | None = None) -> Lazy[Tensor]:
        """Return the first `max_count` float images of `selection`, as an input of a stage."""
        return defer(select_images, self.defer_dataset(), self.get_indices(selection)[:max_count])

    def get_fitting_indices(self, max_count: int | None = None) -> Tensor:
        """Return the first `max_count` training images that fit in `MAX_TRAINING_VALUES`."""
        indices = self.splits["training"][: MAX_TRAINING_VALUES // math.prod(self.image_shape)]
        return indices[:max_count]

    def defer_fitting_images(self, max_count: int | None = None) -> Lazy[Tensor]:
        return self.defer_images(self.get_fitting_indices(max_count))

    def get_weights(self, selection: Selection) -> Tensor:
        """Return the weights, with mean 1, that give `selection` the data's class frequencies.

        Those are the test set's, if there is one. A split that is a simple random sample gets ones.
        """
        dataset, indices = self.dataset, self.get_indices(selection)
        if isinstance(selection, str) and selection not in ("tuning", "test", "rest"):
            return torch.ones(len(indices), dtype=torch.float64)
        start = dataset.training_set_size if dataset.test_set_size else 0
        population_labels = dataset.labels[start:][~dataset.is_duplicate[start:]]
        return compute_sampling_weights(dataset.labels[indices], population_labels)

    def get_attacked_weights(self, split: str, indices: Tensor) -> Tensor:
        """Return the weights of `indices` in `split`, or their own if some are not in it."""
        weights = dict(
            zip(self.splits[split].tolist(), self.get_weights(split).tolist(), strict=True)
        )
        if not weights.keys() >= set(indices.tolist()):
            return self.get_weights(indices)
        return torch.tensor([weights[index] for index in indices.tolist()], dtype=torch.float64)

    def get_clean_weights(self, split: str) -> Tensor:
        """Like `get_weights`, but weight test and rest as one sample, as clean rates pool them."""
        if split not in ("test", "rest"):
            return self.get_weights(split)
        test_indices = self.splits["test"]
        weights = self.get_weights(torch.cat([test_indices, self.splits["rest"]]))
        return weights[: len(test_indices)] if split == "test" else weights[len(test_indices) :]

    def describe_data(self) -> str:
        """Return the classes, the counts, the omissions and the splits, as a run prints them."""
        return describe_dataset(self.dataset, self._settings.data, self.splits)
