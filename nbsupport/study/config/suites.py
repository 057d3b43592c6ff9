"""One record for each suite of attacks. One that is listed here gets its column in summary.csv."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nbsupport.attacks.art_catalogue import get_attack_spec, is_targeted
from nbsupport.attacks.art_settings import get_equivalent_attack
from nbsupport.attacks.controls import CONTROLS
from nbsupport.attacks.suites import (
    AttackVariant,
    build_hard_suite,
    build_one_step_suite,
    build_paper_suite,
    build_sieve_suite,
    build_standard_suite,
)
from nbsupport.study.config.fields import restore_infinity
from nbsupport.study.config.settings import Settings

# (settings, labels, random targets, class count) -> (positions among the labels, their targets)
TargetSelector = Callable[[Settings, Tensor, Tensor, int], tuple[Tensor, Tensor]]


def _select_all(
    settings: Settings, labels: Tensor, targets: Tensor, class_count: int
) -> tuple[Tensor, Tensor]:
    return torch.arange(len(labels)), targets


@dataclass(frozen=True)
class SuiteSpec:
    """Which attacks a suite has, and what a study does with them.

    Attributes
    ----------
    build_variants
        Returns its attacks under a profile's settings.
    is_tuned_on
        It also attacks the tuning split, on which detectors are chosen and trained.
    is_benign
        It holds corruptions, not attacks, and applies to misclassified images too.
    is_implicit
        It runs whenever the profile gives it an attack, without being listed in `attacks.suites`.
    select_targets
        Chooses the images to attack among the correctly classified ones, and their targets.
    """

    build_variants: Callable[[Settings], list[AttackVariant]]
    is_tuned_on: bool = False
    is_benign: bool = False
    is_implicit: bool = False
    select_targets: TargetSelector = _select_all


def _apply_engine(settings: Settings, variants: list[AttackVariant]) -> list[AttackVariant]:
    """Replace each attack by ART's equivalent, if the profile selects that engine."""
    if settings.engine != "art":
        return variants
    equivalents = [get_equivalent_attack(item.method, item.settings) for item in variants]
    return [
        replace(variant, method=method, settings=art_settings, engine="art")
        for variant, (method, art_settings) in zip(variants, equivalents, strict=True)
    ]


def _build_paper_variants(settings: Settings) -> list[AttackVariant]:
    attacks = settings.attacks
    variants = build_paper_suite(
        attacks.cw_steps, attacks.universal_passes, attacks.universal_images
    )
    return _apply_engine(settings, variants)


def _build_hard_variants(settings: Settings) -> list[AttackVariant]:
    attacks = settings.attacks
    return _apply_engine(settings, build_hard_suite(attacks.hard_eps, attacks.cw_steps))


def _build_standard_variants(settings: Settings) -> list[AttackVariant]:
    standard = settings.standard
    budgets = standard.eps or settings.eps, standard.l2_eps, standard.pixels
    return build_standard_suite(*budgets, standard.steps, standard.queries)


def _build_one_step_variants(settings: Settings) -> list[AttackVariant]:
    return build_one_step_suite(settings.attacks.hard_eps, settings.standard.eps or settings.eps)


def _build_sieve_variants(settings: Settings) -> list[AttackVariant]:
    sieve = settings.sieve
    return build_sieve_suite(sieve.steps, sieve.descent_eps, sieve.sign_eps)


def _select_sieve_targets(
    settings: Settings, labels: Tensor, targets: Tensor, class_count: int
) -> tuple[Tensor, Tensor]:
    """Apply `sieve.source_class`, `sieve.images` and `sieve.target`."""
    sieve = settings.sieve
    is_eligible = labels != (sieve.target if isinstance(sieve.target, int) else -1)
    if sieve.source_class is not None:
        is_eligible &= labels == sieve.source_class
    positions = is_eligible.nonzero()[: sieve.images, 0]
    if sieve.target == "random":
        return positions, targets[positions]
    if sieve.target == "all":
        repeats, targets = (labels[positions, None] != torch.arange(class_count)).nonzero().T
        return positions[repeats], targets
    return positions, torch.full_like(positions, sieve.target)


def _build_control_variants(settings: Settings) -> list[AttackVariant]:
    return [AttackVariant(name, name, name, engine="control") for name in CONTROLS]


def _build_art_variants(settings: Settings) -> list[AttackVariant]:
    """An attack that is listed again, with other settings, gains a "+" in its name."""
    variants: list[AttackVariant] = []
    for entry in settings.attacks.art:
        name = entry.name + "+" * sum(variant.family == entry.name for variant in variants)
        variant = AttackVariant(
            name,
            entry.name,
            entry.name,
            entry.settings,
            targeted=is_targeted(entry.name, entry.settings),
            is_unbounded=get_attack_spec(entry.name).is_minimal,
            engine="art",
        )
        variants.append(variant)
    return variants


def _build_plugin_variants(settings: Settings) -> list[AttackVariant]:
    return [
        AttackVariant(
            name,
            name,
            entry.source,
            restore_infinity(entry.settings),
            engine="file" if entry.source.endswith(".npz") else "plugin",
        )
        for name, entry in settings.attacks.own.items()
    ]


# The headline rates are those of the first suite in a run that is not benign.
SUITES = {
    "paper": SuiteSpec(_build_paper_variants, is_tuned_on=True),
    "hard": SuiteSpec(_build_hard_variants, is_tuned_on=True),
    "sieve": SuiteSpec(_build_sieve_variants, select_targets=_select_sieve_targets),
    "standard": SuiteSpec(_build_standard_variants),
    "one_step": SuiteSpec(_build_one_step_variants),
    "control": SuiteSpec(_build_control_variants, is_benign=True),
    "art": SuiteSpec(_build_art_variants, is_implicit=True),
    "own": SuiteSpec(_build_plugin_variants, is_implicit=True),
}
