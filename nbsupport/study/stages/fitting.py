"""The fourth stage: the profile's detectors, and their fitted scorers."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from nbsupport.attacks.engines import AdversarialSet
from nbsupport.detectors import DETECTORS, deviation, plugin
from nbsupport.detectors.fitting import fit_scorer
from nbsupport.detectors.plugin_checks import PROBE_IMAGE_COUNT
from nbsupport.detectors.plugin_score import PluginScorer
from nbsupport.detectors.scorer import Scorer
from nbsupport.detectors.spec import DetectorSpec
from nbsupport.errors import get_choice, require
from nbsupport.evaluation.robustness import NO_DETECTOR
from nbsupport.models.network import Network
from nbsupport.storage import Stored
from nbsupport.study.config.fields import restore_infinity
from nbsupport.study.config.plugins import defer_plugin
from nbsupport.study.config.settings import Settings
from nbsupport.study.keys import Lazy, compute_key, defer
from nbsupport.study.stages.attacks import AttackStage
from nbsupport.study.stages.cache import Cache
from nbsupport.study.stages.classifier import ClassifierStage
from nbsupport.study.stages.dataset import DatasetStage
from nbsupport.study.stages.fingerprints import compute_fingerprint
from nbsupport.surrogates import SURROGATE_MODELS, SurrogateEnsemble
from nbsupport.surrogates.features import SPACE_PATTERN
from nbsupport.surrogates.limits import find_surrogate_limits
from nbsupport.user_code import InconclusiveError, list_parameters

LOW_FPR, LOW_FPR_DETECTOR = 0.01, "fused_1"  # the default detector at that false-positive rate
_TRIAL_IMAGE_COUNT = 128


class FitResult(Stored):
    scorer: Scorer
    seconds: float


def _fit_timed(
    fit: Callable[..., Scorer],
    network: Network,
    training_images: Tensor,
    validation_images: Tensor,
    seed: int,
    **settings: Any,
) -> FitResult:
    start = time.perf_counter()
    scorer = fit_scorer(fit, network, training_images, validation_images, seed, settings)
    return FitResult(scorer, time.perf_counter() - start)


def _score_probe_images(result: FitResult, images: Tensor) -> Tensor:
    assert isinstance(result.scorer, PluginScorer)
    return result.scorer.score_images(images)


def _join_successful_examples(sets: list[Lazy[AdversarialSet]]) -> Tensor | None:
    """Return the successful examples as uint8, or None if there are none."""
    loaded_sets = (examples.load() for examples in sets)
    pixels = torch.cat(
        [item.pixels[(item.rows.outcome == "successful").tolist()] for item in loaded_sets]
    )
    return pixels if len(pixels) else None


def _convert_grids(grids: dict[str, dict[str, list[float]]]) -> dict[str, dict[str, list[Any]]]:
    """Check `surrogates.grids`, and give each value the type of its default."""
    converted: dict[str, dict[str, list[Any]]] = {member: {} for member in grids}
    for member, grid in grids.items():
        _, default_grid = get_choice(
            SURROGATE_MODELS, member, "surrogate in surrogates.grids named"
        )
        for key, values in grid.items():
            value_type = type(get_choice(default_grid, key, f"{member} setting")[0])
            converted[member][key] = list(map(value_type, values))
            require(
                converted[member][key] == values,
                f"surrogates.grids.{member}.{key} = {values}, but it takes integers only.",
            )
    return converted


class FittingStage:
    """A scorer is named after its detector, but surrogate detectors share one for each space."""

    def __init__(
        self,
        settings: Settings,
        data: DatasetStage,
        cnn: ClassifierStage,
        surrogate: ClassifierStage | None,
        attacks: AttackStage,
        cache: Cache,
    ) -> None:
        self._settings, self._data, self._cnn = settings, data, cnn
        self._surrogate, self._attacks, self._cache = surrogate, attacks, cache
        self._deferred: dict[str, Lazy[FitResult]] = {}
        self._grids = _convert_grids(settings.surrogates.grids)
        for name in settings.detectors:
            is_reserved = name in (*DETECTORS, LOW_FPR_DETECTOR, NO_DETECTOR)
            require(
                not is_reserved and not re.fullmatch(SPACE_PATTERN, name),
                f"detectors: the name {name} is taken. Choose another.",
            )
        self.plugins = {
            name: defer_plugin(entry.source) for name, entry in settings.detectors.items()
        }
        self.specs = DETECTORS | {
            name: plugin.build_spec(function.load()) for name, function in self.plugins.items()
        }
        for name in settings.only_detectors:
            get_choice(self.specs, name, "detector in only_detectors named")
        self._selected = settings.only_detectors or list(self.specs)

    @cached_property
    def _exceeded_limits(self) -> dict[str, str]:
        reasons = find_surrogate_limits(self._data.image_shape, self._data.class_count)
        for name, spec in self.specs.items():
            limit = None if self._surrogate and spec.takes_second_model else spec.max_image_values
            if reason := self._data.find_exceeded_size_limit(limit):
                reasons[name] = reason
        return reasons

    def list_skipped(self) -> dict[str, str]:
        """Return the reason for each detector, feature space or surrogate that is ruled out."""
        requested = set(self._selected)
        if self.list_detectors("surrogate"):
            requested |= {*self._settings.surrogates.spaces, *SURROGATE_MODELS}
        return {name: reason for name, reason in self._exceeded_limits.items() if name in requested}

    def list_detectors(self, *groups: str) -> list[str]:
        """Return the selected detectors that are within their limits: all, or those of `groups`."""
        names = [name for name, spec in self.specs.items() if spec.group in groups or not groups]
        return [
            name for name in names if name in self._selected and name not in self._exceeded_limits
        ]

    @property
    def spaces(self) -> list[str]:
        spaces = self._settings.surrogates.spaces
        return [space for space in spaces if space not in self._exceeded_limits] or ["pca64"]

    @property
    def surrogate_members(self) -> list[str]:
        return [name for name in SURROGATE_MODELS if name not in self._exceeded_limits]

    def list_scorers(self, detector: str) -> list[str]:
        spec = get_choice(self.specs, detector, "detector")
        return self.spaces if spec.surrogate_measure else [detector]

    def _get_recipe(self, scorer: str) -> tuple[DetectorSpec, dict[str, Any]]:
        """Return the record and the settings that fit `scorer` with all of its candidates."""
        if scorer in self.spaces:
            size = self._settings.surrogates.fit_size
            spec = DetectorSpec(partial(deviation.fit, "joint"), max_training_images=size)
            members = {"members": self.surrogate_members, "grids": self._grids}
            return spec, members | {"space": scorer, "fit_size": size}
        spec = get_choice(self.specs, scorer, "detector")
        if self._surrogate and spec.takes_second_model:
            return spec, {"surrogate": self._surrogate.lazy_network}
        settings = spec.get_tuning_settings(self._data.image_shape[0])
        shipped_dataset = self._settings.data if self._settings.model.shipped else None
        settings |= spec.get_profile_settings(self._settings.eps, shipped_dataset)
        for name, key in spec.study_keys.items():
            settings[name] = getattr(self._settings.baselines, key)
        data, image_count = self._data, len(self._data.splits["training"])
        if member := spec.get_member(data.image_shape, data.class_count, image_count):
            settings[member] = self.defer_scorer(member)
        if scorer in self.plugins:
            settings |= self._get_plugin_settings(scorer, spec.max_training_images)
        if spec.needs_adversarial_images and (tuning_sets := self._defer_tuning_sets()):
            settings["adversarial_images"] = defer(_join_successful_examples, tuning_sets)
        return spec, settings

    def _get_plugin_settings(self, name: str, image_count: int) -> dict[str, Any]:
        """Return the settings of `plugin.fit` for the first `image_count` training images."""
        function, values = self.plugins[name], self._settings.detectors[name].settings
        settings = {"name": name, "function": function, "settings": restore_infinity(values)}
        if "labels" in list_parameters(function.load()):
            settings["labels"] = self._cnn.labels(self._data.get_fitting_indices(image_count))
        return settings

    def _defer_tuning_sets(self) -> list[Lazy[AdversarialSet]]:
        attacks = self._attacks
        names = [name for name in attacks.list_attacks() if "tuning" in attacks.list_splits(name)]
        return [attacks.defer_examples(name, "tuning") for name in names]

    def _defer_fit(self, scorer: str) -> Lazy[FitResult]:
        spec, settings = self._get_recipe(scorer)
        arguments = (
            spec.fit,
            self._cnn.lazy_network,
            self._data.defer_fitting_images(spec.max_training_images),
            self._data.defer_images("validation"),
            self._settings.seed,
        )
        if scorer not in self.plugins:
            return self._cache.defer(f"scorer-{scorer}", _fit_timed, *arguments, **settings)
        result = defer(_fit_timed, *arguments, **settings)
        result = Lazy(result.key, cache(result.load))  # it holds code, so it stays in memory
        return Lazy(compute_key(result, self._try_plugin(scorer, result)), result.load)

    def _try_plugin(self, name: str, full_fit: Lazy[FitResult]) -> str:
        """Fit and validate a user's detector on a few images, and return its fingerprint."""
        images = self._data.defer_images("validation", PROBE_IMAGE_COUNT)
        inputs = self._cnn.lazy_network, self._data.defer_fitting_images(_TRIAL_IMAGE_COUNT), images
        settings = self._get_plugin_settings(name, _TRIAL_IMAGE_COUNT)
        small_fit = defer(_fit_timed, plugin.fit, *inputs, 0, **settings)
        with suppress(InconclusiveError):  # then the full fit, which has the same checks, decides
            return compute_fingerprint(self._cache, defer(_score_probe_images, small_fit, images))
        return compute_fingerprint(self._cache, defer(_score_probe_images, full_fit, images))

    def defer_fit(self, scorer: str) -> Lazy[FitResult]:
        if scorer not in self._deferred:
            self._deferred[scorer] = self._defer_fit(scorer)
        return self._deferred[scorer]

    def _load_scorer(self, result: Lazy[FitResult]) -> Scorer:
        scorer = result.load().scorer
        if scorer.second_model and self._surrogate:
            scorer.second_model.attach_network(self._surrogate.network)
        return scorer

    def defer_scorer(self, scorer: str) -> Lazy[Scorer]:
        result = self.defer_fit(scorer)
        return Lazy(result.key, partial(self._load_scorer, result))

    def get_scorer(self, scorer: str) -> Scorer:
        """Load or fit the scorer of a detector or of a feature space."""
        return self.defer_scorer(scorer).load()

    def get_surrogates(self, space: str) -> SurrogateEnsemble:
        scorer = self.get_scorer(space)
        assert isinstance(scorer, deviation.Deviation)
        return scorer.surrogates
