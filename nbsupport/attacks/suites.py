"""The named attacks of the study."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

MAX_JSMA_VALUES = 96 * 96 * 3  # it changes two values in each step


@dataclass(frozen=True)
class AttackVariant:
    """One row of the attack table. The variants of a family are averaged before the families.

    `engine` says what `method` names: one of this package's attacks, a class of ART, a benign
    corruption, a user's function, or a user's file. "transfer" runs one of this package's attacks
    on another network.
    """

    name: str
    family: str
    method: str
    settings: dict[str, Any] = field(default_factory=dict)
    targeted: bool = False
    engine: Literal["torch", "transfer", "art", "control", "plugin", "file"] = "torch"
    is_unbounded: bool = False  # its perturbation grows until it succeeds
    fit_image_count: int = 0  # training images that it fits a universal perturbation on
    max_image_values: int | None = None  # a study skips it on images with more values


def format_eps(eps: float) -> str:
    """Return "8/255" for a multiple of 1/255 that is no round decimal, and else such as "0.1"."""
    levels = 255 * eps
    is_whole_level = abs(levels - round(levels)) < 1e-6 and round(eps, 3) != eps
    return f"{round(levels)}/255" if is_whole_level else f"{eps:g}"


def build_paper_suite(
    cw_steps: int, universal_passes: int, universal_image_count: int
) -> list[AttackVariant]:
    """Return the surrogate paper's 23 attacks, in the order of its tables."""
    jsma_settings = {"gamma": 0.145, "theta": 1.0}
    variants = [
        AttackVariant("CW", "CW", "cw", {"confidence": 0.0, "steps": cw_steps}, is_unbounded=True),
        AttackVariant("DeepFool", "DeepFool", "deepfool", {"overshoot": 0.02}, is_unbounded=True),
        AttackVariant(
            "JSMA", "JSMA", "jsma", jsma_settings, targeted=True, max_image_values=MAX_JSMA_VALUES
        ),
    ]
    inner_settings: dict[str, dict[str, Any]] = {
        "JSMA": {"inner": "jsma"},
        "DeepFool": {"inner": "deepfool"},
    }
    iterative = {"step": 0.01, "steps": 100}
    for family, settings in (("FGSM", {}), ("BIM", iterative), ("PGD", iterative)):
        for eps in (0.1, 0.2, 0.3):
            name, method = f"{family}-{eps}", family.lower()
            variants.append(AttackVariant(name, family, method, settings | {"eps": eps}))
            inner_settings[name] = {"inner": method, "inner_eps": eps}
    return variants + [
        AttackVariant(
            f"Univ{name}",
            "Universal",
            "universal",
            settings | {"eps": 0.2, "passes": universal_passes},
            fit_image_count=universal_image_count,
            max_image_values=MAX_JSMA_VALUES if name == "JSMA" else None,
        )
        for name, settings in inner_settings.items()
    ]


def _build_pgd_variant(family: str, eps: float, steps: int, targeted: bool) -> AttackVariant:
    settings = {"eps": eps, "step": eps / 10, "steps": steps}
    return AttackVariant(f"{family}-{format_eps(eps)}", family, "pgd", settings, targeted)


def build_hard_suite(epsilons: Sequence[float], cw_steps: int) -> list[AttackVariant]:
    """Return PGD with imperceptible perturbations, and CW with high-confidence examples."""
    small_pgd = [_build_pgd_variant("SmallPGD", eps, 40, targeted=False) for eps in epsilons]
    targeted_pgd = _build_pgd_variant("TargetedPGD", max(epsilons), 40, targeted=True)
    confident_cw = [
        AttackVariant(
            f"ConfidentCW-{margin}",
            "ConfidentCW",
            "cw",
            {"confidence": margin, "steps": cw_steps},
            is_unbounded=True,
        )
        for margin in (5, 15)
    ]
    return [*small_pgd, targeted_pgd, *confident_cw]


def build_standard_suite(
    eps: float, l2_eps: float, pixels: int, steps: int, queries: int
) -> list[AttackVariant]:
    """Return the field's standard attacks, with an L∞, L2 or L0 budget or a spatial transform."""
    return [
        AttackVariant("APGD-Linf", "APGD-Linf", "apgd", {"eps": eps, "steps": steps}),
        AttackVariant("APGD-L2", "APGD-L2", "apgd", {"eps": l2_eps, "norm": 2, "steps": steps}),
        AttackVariant("Square", "Square", "square", {"eps": eps, "queries": queries}),
        AttackVariant("MIFGSM-transfer", "MIFGSM", "mifgsm", {"eps": eps}, engine="transfer"),
        AttackVariant("Sparse", "Sparse", "sparse", {"pixels": pixels, "queries": queries}),
        AttackVariant("Spatial", "Spatial", "spatial"),
    ]


def build_one_step_suite(epsilons: Sequence[float], transfer_eps: float) -> list[AttackVariant]:
    """Return FGSM with imperceptible perturbations, and FGSM on the transfer source."""
    variants = [
        AttackVariant(f"SmallFGSM-{format_eps(eps)}", "SmallFGSM", "fgsm", {"eps": eps})
        for eps in epsilons
    ]
    name, settings = "FGSM-transfer", {"eps": transfer_eps}
    return [*variants, AttackVariant(name, name, "fgsm", settings, engine="transfer")]


def build_sieve_suite(
    steps: int, descent_epsilons: Sequence[float], sign_epsilons: Sequence[float]
) -> list[AttackVariant]:
    """Return the sieve paper's targeted descent (unbounded at eps 1), and targeted PGD."""
    variants = []
    for eps in descent_epsilons:
        name = "Descent" if eps == 1 else f"Descent-{format_eps(eps)}"
        settings = {"eps": eps, "step": 0.01, "steps": steps}
        variants.append(
            AttackVariant(
                name, "Descent", "descent", settings, targeted=True, is_unbounded=eps == 1
            )
        )
    return variants + [_build_pgd_variant("SignDescent", eps, steps, True) for eps in sign_epsilons]
