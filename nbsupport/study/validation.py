"""The checks that find what would stop a run, before any long work."""

from collections.abc import Mapping, Sequence

import pandas as pd
from torch import Tensor

from nbsupport.attacks import art
from nbsupport.attacks.plugin import BUDGET_SETTINGS, check_budget, select_arguments
from nbsupport.detectors import DETECTORS, plugin
from nbsupport.detectors.calibration import check_calibration_size
from nbsupport.errors import prefix_errors, require
from nbsupport.evaluation.class_order import check_class_recalls
from nbsupport.models.network import Network
from nbsupport.models.same_classes import check_same_classes
from nbsupport.study.config.settings import Settings
from nbsupport.study.config.suites import SUITES
from nbsupport.study.stages.attacks import AttackStage
from nbsupport.study.stages.cache import Cache
from nbsupport.study.stages.classifier import ClassifierStage
from nbsupport.study.stages.dataset import HELD_OUT_SPLITS, DatasetStage
from nbsupport.study.stages.fitting import FittingStage

MIN_FITTING_IMAGES, MAX_COMPARED_IMAGES = 20, 100
_GRADIENT_NOTEBOOKS = ("02", "03", "05", "06", "08", "09", "11")
# The groups of detectors that a notebook is about. The others take any selection.
_NOTEBOOK_GROUPS = {
    "03": ("surrogate",),
    "04": ("surrogate", "control"),
    "05": ("surrogate", "control", "baseline"),
    "06": ("surrogate",),
    "07": ("surrogate",),
    "08": ("sieve", "control", "baseline"),
    "09": ("ours",),
    "13": ("robust", "ours"),
}


def _fits_detectors(settings: Settings, notebooks: Sequence[str]) -> bool:
    """Return whether the notebooks need training and validation images."""
    return not (settings.model.external and set(notebooks) <= {"01", "08"})


def check_splits(settings: Settings, data: DatasetStage, notebooks: Sequence[str]) -> None:
    check_calibration_size(settings.parts.calibration, settings.fp)
    if not _fits_detectors(settings, notebooks):
        return
    for split in ("training", "validation"):
        size = len(data.splits[split])
        require(
            size >= MIN_FITTING_IMAGES,
            f"parts.{split} = {size}, but these notebooks need at least {MIN_FITTING_IMAGES}.",
        )


def check_model(settings: Settings, data: DatasetStage, cnn: ClassifierStage) -> None:
    cnn.build_probe_network()
    if not settings.model.weights:
        return
    splits = [split for split in HELD_OUT_SPLITS if len(data.splits[split])]
    rows = pd.concat([cnn.get_clean_rows(split) for split in splits])
    check_class_recalls(rows.label.to_numpy(), rows.predicted.to_numpy(), data.dataset.class_names)


def _compare_classes(network: Network, other: Network, images: Tensor, name: str) -> None:
    check_same_classes(network(images), other(images), name)


def check_other_models(
    settings: Settings, data: DatasetStage, classifiers: Mapping[str, ClassifierStage], cache: Cache
) -> None:
    """Check that each of the user's other models takes the images, and has the model's classes."""
    for key, model in settings.models.items():
        if key != "model" and model.external:
            with prefix_errors(key):
                other = classifiers[key].lazy_network
            images = data.defer_images("calibration", MAX_COMPARED_IMAGES)
            network = classifiers["model"].lazy_network
            cache.defer(f"classes-{key}", _compare_classes, network, other, images, key).load()


def check_attacks(
    settings: Settings,
    data: DatasetStage,
    cnn: ClassifierStage,
    attacks: AttackStage,
    notebooks: Sequence[str],
) -> None:
    for entry in settings.attacks.art:
        art.check_attack(entry.name, entry.settings, cnn.build_probe_network())
    for key in ("source_class", "target"):
        value = getattr(settings.sieve, key)
        require(
            not isinstance(value, int) or value < data.class_count,
            f"sieve.{key} = {value}, but the classes are 0 to {data.class_count - 1}.",
        )
    require(
        settings.sieve.source_class != settings.sieve.target,
        f"sieve.target and sieve.source_class are both {settings.sieve.target}, but must differ.",
    )
    is_tuned = SUITES[attacks.headline_suite].is_tuned_on and settings.parts.tuning
    require(
        is_tuned or "06" not in notebooks,
        f"Notebook 06 needs an attacked tuning split, but parts.tuning = {settings.parts.tuning} "
        f"and attacks.suites = {settings.attacks.suites}.",
    )


def check_plugins(
    settings: Settings,
    cnn: ClassifierStage,
    attacks: AttackStage,
    fitting: FittingStage,
    notebooks: Sequence[str],
) -> None:
    """Check the user's files and settings, and then run the trials, which train the network."""
    for name, (examples, source_indices) in attacks.precomputed.items():
        budget = attacks.variants[name].settings
        require(
            budget.keys() <= set(BUDGET_SETTINGS),
            f"The attack {name} is a file, so its only settings are eps and norm.",
        )
        check_budget(name, cnn.images(source_indices), examples, budget)
    for name, function in attacks.plugins.items():
        select_arguments(name, function.load(), attacks.variants[name].settings)
    for name, function in fitting.plugins.items():
        plugin.check_settings(name, function.load(), settings.detectors[name].settings)
    _ = attacks.tried_plugins
    for name in fitting.list_detectors():
        if name in fitting.plugins and _fits_detectors(settings, notebooks):
            fitting.defer_fit(name)


def find_impossible_notebooks(
    settings: Settings, cnn: ClassifierStage, fitting: FittingStage
) -> dict[str, str]:
    """Return the reason for each notebook that needs a gradient, or a detector that is left out."""
    reasons: dict[str, str] = {}
    if not cnn.has_gradient:
        reasons |= dict.fromkeys(_GRADIENT_NOTEBOOKS, "it needs the network's gradient")
    for number, groups in _NOTEBOOK_GROUPS.items() if settings.only_detectors else ():
        needed = [name for name, spec in DETECTORS.items() if spec.group in groups]
        if missing := [name for name in needed if name not in settings.only_detectors]:
            reasons[number] = f"only_detectors leaves out {', '.join(missing)}"
    return reasons
