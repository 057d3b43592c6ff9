"""The third stage: adversarial examples, and the benign corruptions beside them."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from nbsupport.attacks.criterion import sample_random_targets
from nbsupport.attacks.engines import AdversarialSet, generate_adversarial_set
from nbsupport.attacks.plugin import run_plugin_attack
from nbsupport.attacks.suites import AttackVariant
from nbsupport.attacks.transfer import build_source_network, train_source_model
from nbsupport.data import find_data_path
from nbsupport.data.precomputed import load_precomputed_examples
from nbsupport.errors import get_choice, require
from nbsupport.evaluation.by_attack import summarise_attacks
from nbsupport.inputs import dequantise_images
from nbsupport.models.network import Network
from nbsupport.seeding import use_seed
from nbsupport.study.config.paths import get_working_directory
from nbsupport.study.config.plugins import defer_plugin
from nbsupport.study.config.settings import Settings
from nbsupport.study.config.suites import SUITES
from nbsupport.study.keys import Lazy, defer
from nbsupport.study.stages.attack_selection import AttackSelection
from nbsupport.study.stages.cache import Cache
from nbsupport.study.stages.classifier import ClassifierStage
from nbsupport.study.stages.dataset import DatasetStage
from nbsupport.study.stages.fingerprints import compute_fingerprint

_TRIAL_IMAGE_COUNT = 16


def _add_metadata(
    examples: AdversarialSet, metadata: dict[str, str], source_indices: Tensor, weights: Tensor
) -> AdversarialSet:
    rows = pd.DataFrame(metadata | {"source": source_indices.numpy(), "weight": weights.numpy()})
    return replace(examples, rows=pd.concat([rows, examples.rows], axis=1))


def _sample_targets(labels: Tensor, target_classes: Tensor, seed: int) -> Tensor:
    """Sample for each label another one of `target_classes`."""
    noise = torch.rand(
        len(labels), len(target_classes), generator=torch.Generator().manual_seed(seed)
    )
    return target_classes[noise.masked_fill(labels[:, None] == target_classes, -1).argmax(1)]


def _try_plugin(
    variant: AttackVariant, function: Callable[..., Any], network: Network, images: Tensor
) -> Tensor:
    """Return the perturbations of a user's attack, which is validated on the way."""
    inputs = network, images, network.predict(images), variant.settings
    with use_seed(0):
        return run_plugin_attack(variant.name, function, *inputs) - images


class AttackStage(AttackSelection):
    """Generates the examples of the selected attacks. `plugins` has the user's own, by name."""

    def __init__(
        self,
        settings: Settings,
        data: DatasetStage,
        cnn: ClassifierStage,
        transfer_source: ClassifierStage | None,
        cache: Cache,
    ) -> None:
        super().__init__(settings, data, cnn)
        self._transfer_source, self._cache = transfer_source, cache
        self._deferred: dict[tuple[str, str], Lazy[AdversarialSet]] = {}
        self.plugins = {
            variant.name: defer_plugin(variant.method)
            for variant in self.variants.values()
            if variant.engine == "plugin"
        }

    @cached_property
    def tried_plugins(self) -> dict[str, Lazy[Callable[..., Any]]]:
        """`plugins` that have passed a trial on a few images, and are keyed by its output."""
        plugins = {}
        for name, function in self.plugins.items():
            images = self._data.defer_images("calibration", _TRIAL_IMAGE_COUNT)
            inputs = self.variants[name], function, self._cnn.lazy_network, images
            fingerprint = compute_fingerprint(self._cache, defer(_try_plugin, *inputs))
            plugins[name] = Lazy(fingerprint, function.load)
        return plugins

    @cached_property
    def precomputed(self) -> dict[str, tuple[Tensor, Tensor]]:
        """The images in each of the user's files, and the indices of their sources."""
        return {
            variant.name: load_precomputed_examples(
                find_data_path(variant.method, get_working_directory()), self._data.dataset
            )
            for variant in self.variants.values()
            if variant.engine == "file"
        }

    def _select_precomputed(self, name: str) -> tuple[Tensor, Tensor]:
        """Keep the file's images whose source is classified correctly, and sets no threshold."""
        images, source_indices = self.precomputed[name]
        splits = [split for split in ("test", "rest") if len(self._data.splits[split])]
        testable_indices = torch.cat([self._cnn.get_correct_indices(split) for split in splits])
        is_testable = torch.isin(source_indices, testable_indices)
        return images[is_testable], source_indices[is_testable]

    def _select_sources(self, name: str, split: str, seed: int) -> tuple[Tensor, Tensor]:
        """Return the indices of the images to attack, and a target for each."""
        suite, class_count = SUITES[self.suite_names[name]], self._data.class_count
        indices = self._cnn.get_correct_indices(split)
        indices = self._data.splits[split] if suite.is_benign else indices
        labels = self._cnn.labels(indices)
        targets = sample_random_targets(labels, class_count, seed)
        if self._data.target_classes:
            targets = _sample_targets(labels, torch.tensor(self._data.target_classes), seed)
        positions, targets = suite.select_targets(self._settings, labels, targets, class_count)
        max_count = self._settings.attacks.max_images.get(name)
        return indices[positions][:max_count], targets[:max_count]

    def _defer_source_network(self) -> Lazy[Network]:
        """Return the network that transferred attacks are computed on."""
        if self._transfer_source:
            return self._transfer_source.lazy_network
        standard, network = self._settings.standard, self._cnn.lazy_network
        images = self._data.defer_fitting_images()
        size, seed = standard.transfer_width, self._settings.seed
        weights = self._cache.defer(
            "source-network",
            train_source_model,
            network,
            images,
            size,
            standard.transfer_epochs,
            seed,
        )
        return defer(build_source_network, network, size, weights)

    def _defer_examples(self, name: str, split: str) -> Lazy[AdversarialSet]:
        variant = get_choice(self.variants, name, "attack")
        # The splits get different seeds, so that nothing is tuned on the test's perturbation.
        seed = zlib.crc32(f"{self._settings.seed} {name} {split}".encode())
        indices, targets = self._select_sources(name, split, seed)
        inputs: dict[str, Any] = {}
        if variant.fit_image_count:
            inputs["fit_images"] = self._data.defer_images("training", variant.fit_image_count)
        if variant.engine == "transfer":
            inputs["source_network"] = self._defer_source_network()
        if variant.engine == "plugin":
            inputs["plugin"] = self.tried_plugins[name]
        if variant.engine == "file":
            inputs["precomputed_images"], indices = self._select_precomputed(name)
        require(len(indices), f"{name} has no correctly classified {split} image to attack.")
        suite_name = self.suite_names[name]
        target_classes = None if SUITES[suite_name].is_benign else self._data.target_classes
        examples = self._cache.defer(
            f"attack-{name}-{split}",
            generate_adversarial_set,
            variant,
            self._cnn.lazy_network,
            self._data.defer_images(indices),
            self._cnn.labels(indices),
            targets if variant.targeted else None,
            torch.tensor(target_classes) if target_classes else None,
            seed,
            **inputs,
        )
        metadata = {"part": split, "suite": suite_name, "family": variant.family, "attack": name}
        return defer(
            _add_metadata,
            examples,
            metadata,
            indices,
            self._data.get_attacked_weights(split, indices),
        )

    def defer_examples(self, name: str, split: str = "test") -> Lazy[AdversarialSet]:
        if (name, split) not in self._deferred:
            self._deferred[name, split] = self._defer_examples(name, split)
        return self._deferred[name, split]

    def get_examples(self, name: str, split: str = "test") -> AdversarialSet:
        """Load or generate the examples of one attack on one split."""
        return self.defer_examples(name, split).load()

    def generate_examples(self, suites: Sequence[str] | None = None) -> list[Lazy[AdversarialSet]]:
        """Generate the missing examples of each attack on each split, and return all, deferred."""
        names = self.list_attacks(suites)
        if any(self.variants[name].engine == "transfer" for name in names):
            # Not in a worker, since trained weights depend on the thread count.
            self._cache.compute_missing([self._defer_source_network()], "Source network")
        sets = [
            self.defer_examples(name, split) for name in names for split in self.list_splits(name)
        ]
        self._cache.compute_missing(sets, "Attacks")
        return sets

    def get_image_pair(self, name: str, source_index: int) -> Tensor:
        """Return a clean test image and the attack's first example of it, as (2, C, H, W)."""
        examples = self.get_examples(name)
        position = examples.rows.source.tolist().index(source_index)
        attacked = dequantise_images(examples.pixels[[position]])
        return torch.cat([self._cnn.images(torch.tensor([source_index])), attacked])

    def summarise_attacks(self, suites: Sequence[str] | None = None) -> pd.DataFrame:
        """Return each attack's success, perturbation norms and time, over all of its splits."""
        tables, seconds = [], defaultdict[str, float](float)
        for examples in (item.load() for item in self.generate_examples(suites)):
            tables.append(examples.rows)
            seconds[examples.rows.attack.iloc[0]] += examples.seconds
        return summarise_attacks(pd.concat(tables), seconds)
