"""Translating and validating the settings of ART's attacks. It does not import ART."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

from nbsupport.attacks.art_catalogue import get_attack_spec
from nbsupport.errors import require

MAX_INTEGER = 10_000_000
_INF = ("inf", math.inf)
_LINF_SIZES = ["eps", "eps_step", "theta"]
_WASSERSTEIN_NORMS = (("eps", "ball"), ("eps_step", "norm"))


def get_equivalent_attack(method: str, settings: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return ART's class name and settings for this package's attack `method`."""
    match method:
        case "fgsm":
            return "FastGradientMethod", {"eps": settings["eps"]}
        case "bim" | "pgd":
            return "ProjectedGradientDescent", {
                "eps": settings["eps"],
                "eps_step": settings["step"],
                "max_iter": settings["steps"],
                "num_random_init": int(method == "pgd"),  # without it, ART's PGD is BIM
            }
        case "jsma":
            return "SaliencyMapMethod", settings
        case "deepfool":
            return "DeepFool", {"epsilon": settings["overshoot"]}
        case "cw":
            return "CarliniL2Method", {"confidence": settings["confidence"]}
    attacker, inner_eps = settings["inner"], settings.get("inner_eps")
    iterative = {"eps": inner_eps, "eps_step": 0.01, "max_iter": 100, "verbose": False}
    attacker_params = {
        "fgsm": {"eps": inner_eps},
        "bim": iterative,
        "pgd": iterative | {"num_random_init": 1},
        "deepfool": {"epsilon": 0.02, "verbose": False},
        "jsma": {"theta": 1.0, "gamma": 0.145, "verbose": False},
    }[attacker]
    return "UniversalPerturbation", {
        "eps": settings["eps"],
        "max_iter": settings["passes"],
        "delta": 0.2,
        "attacker": attacker,
        "attacker_params": attacker_params,
    }


def _check_sizes(name: str, settings: Mapping[str, Any]) -> None:
    """Reject a huge count, and an L∞ size that exceeds the image range."""
    if name == "Wasserstein":  # `ball` is the norm of its `eps`, and `norm` that of its steps
        linf_keys = [key for key, norm_key in _WASSERSTEIN_NORMS if settings.get(norm_key) in _INF]
    else:
        linf_keys = _LINF_SIZES if settings.get("norm", "inf") in _INF else []
    for key, value in settings.items():
        if isinstance(value, Mapping):  # the settings of a universal attack's inner attack
            _check_sizes(name, value)
        require(
            not isinstance(value, int) or value <= MAX_INTEGER,
            f"{name}: {key} must be at most {MAX_INTEGER:,}, not {value}.",
        )
        if key in linf_keys:
            require(
                isinstance(value, int | float) and abs(value) <= 1,
                f"{name}: {key} is an L∞ size for images in [0, 1], so it must be a number of at "
                f"most 1, not {value}. For 8 levels, write 8/255.",
            )


def resolve_settings(
    attack_class: type, settings: Mapping[str, Any], common_settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Validate `settings`, and return every keyword argument of `attack_class` but the estimator.

    A setting's value comes from `settings`, or else the catalogue's defaults, or else
    `common_settings`, or else ART's default.
    """
    name = attack_class.__name__
    spec = get_attack_spec(name)
    _, *parameters = inspect.signature(attack_class).parameters.values()
    # `summary_writer` is left out: it needs TensorBoard, and writes into the working directory.
    keywords = {
        parameter.name: common_settings.get(parameter.name, parameter.default)
        for parameter in parameters
        if parameter.name != "summary_writer"
    }
    for key, value in settings.items():
        require(
            key in keywords, f"{name} has no setting {key!r}. Its settings: {', '.join(keywords)}."
        )
        choices = spec.choices.get(key, ())
        require(
            not choices or ("inf" if value in _INF else value) in choices,
            f"{name}: {key} must be {' or '.join(map(str, choices))}, not {value}.",
        )
    _check_sizes(name, settings)
    keywords |= {**spec.defaults, **settings}
    if "attacker_params" in spec.defaults:
        inner_settings = keywords["attacker_params"] or {}
        keywords["attacker_params"] = spec.defaults["attacker_params"] | inner_settings
    if name == "Wasserstein":  # it alone takes its norms as text
        keywords |= {key: str(keywords[key]) for key in ("norm", "ball")}
    elif keywords.get("norm") == "inf":
        keywords["norm"] = math.inf
    return keywords
