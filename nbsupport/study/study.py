"""One run of the study: its stages, wired together."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd

from nbsupport.errors import require
from nbsupport.evaluation.tuning import Tuning
from nbsupport.models.checkpoints import read_weights
from nbsupport.study import validation
from nbsupport.study.config.paths import get_working_directory
from nbsupport.study.config.plugins import defer_plugin
from nbsupport.study.config.profiles import Profile, load_settings
from nbsupport.study.config.settings import TRANSFER_MODEL
from nbsupport.study.keys import compute_key
from nbsupport.study.output import saved
from nbsupport.study.output.directory import RunDirectory
from nbsupport.study.output.expectations import Gate
from nbsupport.study.output.metrics import build_schemas
from nbsupport.study.output.record import build_record, read_record
from nbsupport.study.output.results import ResultWriter
from nbsupport.study.stages.attacks import AttackStage
from nbsupport.study.stages.cache import Cache, is_cache_directory
from nbsupport.study.stages.certification import CertificationStage, check_soundness
from nbsupport.study.stages.classifier import ClassifierStage
from nbsupport.study.stages.dataset import DatasetStage
from nbsupport.study.stages.fitting import LOW_FPR_DETECTOR, FittingStage
from nbsupport.study.stages.scoring import ScoringStage
from nbsupport.study.stages.swarm import SwarmStage
from nbsupport.study.stages.white_box import WhiteBoxStage

DEFAULT_CACHE = Path("runs", ".cache")


class Study:
    """One run of the study. Each stage loads or computes its results on first use.

    Parameters
    ----------
    profile : str, Path or mapping, default "quick"
        A shipped profile's name, a YAML file, or the mapping under a profile's `settings`.
    overrides : mapping, optional
        Settings that replace the profile's, with dotted keys such as "training.epochs".

    Attributes
    ----------
    settings
        The validated settings.
    data, cnn, attacks, fitting, scores, swarm, white_box, certification
        The stages. `cnn.model` is the network, and `cnn.images(split)` are clean images.
    surrogate
        The same as `cnn` for the profile's `surrogate`, or None if it names none.

    Raises
    ------
    InputError
        If a setting is invalid.
    """

    def __init__(
        self, profile: Profile = "quick", overrides: Mapping[str, Any] | None = None
    ) -> None:
        self.settings = settings = load_settings(profile, overrides)
        self._opened_directory: Path | None = None
        self._model_sources = {
            key: defer_plugin(model.source)
            for key, model in settings.models.items()
            if model.source
        }
        self._given_models: dict[str, Any] = {}
        has_external_model = any(model.external for model in settings.models.values())
        self.cache = cache = Cache(
            get_working_directory() / (settings.cache or DEFAULT_CACHE).expanduser(),
            use_workers=not (has_external_model or settings.detectors or settings.attacks.own),
        )
        self.data = data = DatasetStage(settings, partial(self._get_given_model, "model"))
        self.classifiers = {key: self._build_classifier_stage(key) for key in settings.models}
        self.cnn = cnn = self.classifiers["model"]
        self.surrogate = surrogate = self.classifiers.get("surrogate")
        transfer_source = self.classifiers.get(TRANSFER_MODEL)
        self.attacks = attacks = AttackStage(settings, data, cnn, transfer_source, cache)
        self.fitting = fitting = FittingStage(settings, data, cnn, surrogate, attacks, cache)
        self.scores = scores = ScoringStage(settings, data, cnn, attacks, fitting, cache)
        self.swarm = SwarmStage(settings, data, cnn, scores, cache)
        self.white_box = WhiteBoxStage(settings, data, cnn, attacks, scores, cache)
        self.certification = CertificationStage(settings, cnn, scores, self.white_box, cache)

    @classmethod
    def open(cls, directory: str | Path) -> "Study":
        """Return the run in `directory`, with the settings and the network that it saved."""
        directory = get_working_directory() / Path(directory).expanduser()
        settings, record = saved.read_run_settings(directory), read_record(directory) or {}
        # The record may be untrusted, and must not choose an arbitrary directory to write to.
        has_cache = "cache" in record and is_cache_directory(Path(record["cache"]))
        study = cls(settings, {"cache": record["cache"] if has_cache else None})
        study._opened_directory = directory
        hashes = study._hash_inputs()
        for name in ("data", "code", "weights"):  # not the libraries, so that it outlives upgrades
            require(
                record.get("hashes", hashes).get(name) == hashes[name],
                f"The {name} of the run in {directory} changed since it was made, so its results "
                "cannot be shown again. Its tables, report and saved detectors still hold.",
            )
        return study

    def _build_classifier_stage(self, key: str) -> ClassifierStage:
        """Return the stage of the model `key`. Models that are trained here differ in the seed."""
        models, seed = self.settings.models, self.settings.seed
        changes = {"model": models[key], "seed": seed + list(models).index(key)}
        inputs = self.data, self.cache, partial(self._get_given_model, key)
        settings = self.settings.model_copy(update=changes)
        return ClassifierStage(settings, *inputs, self._model_sources.get(key))

    def _load_given_model(self, key: str) -> Any:
        directory, model = self._opened_directory, self.settings.models[key]
        if directory and (directory / saved.get_model_file(key)).exists():
            return saved.load_saved_model(directory, key)
        if not model.external:
            return None
        path = model.weights and get_working_directory() / model.weights.expanduser()
        state = read_weights(path, model.weights_key) if path else None
        return saved.build_external_model(model, self._model_sources.get(key), state)

    def _get_given_model(self, key: str) -> Any:
        """Return the model that an opened run saved, or the user's, or None if it is untrained."""
        if key not in self._given_models:
            self._given_models[key] = self._load_given_model(key)
        return self._given_models[key]

    def _hash_inputs(self) -> dict[str, str]:
        """Hash what the settings only name."""
        dataset = self.data.dataset
        data = (
            dataset.content_hash,
            dataset.class_names,
            dataset.preprocessing,
            self.attacks.precomputed,
        )
        attacker_data = self.swarm.attacker_pixels if self.swarm.uses_own_file else None
        plugins = [*self.attacks.plugins.values(), *self.fitting.plugins.values()]
        plugins += self._model_sources.values()
        weights_hashes = [stage.weights_hash for stage in self.classifiers.values()]
        return {
            "data": compute_key(data, attacker_data),
            "code": compute_key([plugin.source_hash for plugin in plugins]),
            "libraries": compute_key(plugins),
            "weights": "-".join(weights_hashes),
        }

    @cached_property
    def output(self) -> RunDirectory:
        """The run's files. It needs the weights, so the network is trained first."""
        record = build_record(
            self.settings, self.cnn.device, self.cache.directory, self._hash_inputs()
        )
        record["dataset"] = self.data.dataset.content_hash  # for use as a baseline
        return RunDirectory(self.settings.directory, record)

    @property
    def directory(self) -> Path:
        return self._opened_directory or self.output.path

    @cached_property
    def results(self) -> ResultWriter:
        stages = self.attacks, self.fitting, self.scores, self.certification
        return ResultWriter(self.settings, self.output, self.data, self.classifiers, *stages)

    def list_skipped(self) -> dict[str, str]:
        """Return the reason for each requested attack or detector that the data rules out."""
        return self.attacks.list_skipped() | self.fitting.list_skipped()

    def list_impossible_notebooks(self) -> dict[str, str]:
        """Return the reason for each notebook that the network or `only_detectors` rules out."""
        return validation.find_impossible_notebooks(self.settings, self.cnn, self.fitting)

    def validate_inputs(self, notebooks: Sequence[str]) -> None:
        """Raise `InputError` for what would stop these notebooks, before any long work."""
        validation.check_splits(self.settings, self.data, notebooks)
        validation.check_model(self.settings, self.data, self.cnn)
        validation.check_other_models(self.settings, self.data, self.classifiers, self.cache)
        validation.check_attacks(self.settings, self.data, self.cnn, self.attacks, notebooks)
        for number, reason in self.list_impossible_notebooks().items():
            require(number not in notebooks, f"Notebook {number} cannot run: {reason}.")
        _ = self.gate
        if "07" in notebooks or ("10" in notebooks and self.settings.swarm.images):
            self.swarm.check_attacker_data()
        validation.check_plugins(self.settings, self.cnn, self.attacks, self.fitting, notebooks)

    @cached_property
    def gate(self) -> Gate:
        """The profile's `expect` and `baseline`, validated."""
        detectors = [*self.fitting.list_detectors(), LOW_FPR_DETECTOR]
        dataset = self.data.dataset
        schemas = build_schemas(detectors, self.attacks.list_attacks(), dataset.class_names)
        return Gate(self.settings, schemas, dataset.content_hash, self.data.splits["test"])

    def check_expectations(self) -> None:
        """Print the bounds of `expect` on the figures that this object has saved.

        Raises `ExpectationError`, and so fails a notebook, if one is missed.
        """
        if self.settings.expect:
            self.gate.check_saved_tables(self.directory, self.results.saved_tables)

    def claim_directory(self) -> AbstractContextManager[None]:
        """Make the profile's own directory hold this run, and keep other commands out of it."""
        return self.output.claim_directory()

    def save_table(self, name: str, table: pd.DataFrame) -> None:
        """Write `name`.csv, keeping the rows of any detector that `table` lacks."""
        self.results.save_table(name, table)

    def save_results(self, tuning: Tuning) -> pd.DataFrame:
        """Add the detectors of `tuning` to the main tables, and save them for `scan`.

        Returns their rows of summary.csv, and a last one for the network without a detector.
        """
        return self.results.save_results(tuning)

    def check_certificates(self, tuning: Tuning) -> pd.DataFrame:
        """Attack certified test images within their radii, and write and return soundness.csv.

        Raises `SoundnessError`, and so fails a notebook, if one certificate is violated.
        """
        table = self.certification.attack_certificates(tuning)
        self.save_table("soundness", table)
        check_soundness(table)
        return table

    def __repr__(self) -> str:
        return f"Study({self.settings.name!r} on {self.settings.data}, seed {self.settings.seed})"
