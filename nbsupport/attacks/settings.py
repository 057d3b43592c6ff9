"""The accepted values of the attacks' settings. A name means the same in every attack."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from torch import Tensor

from nbsupport.errors import require

_MAX_COUNT = 10**7


@dataclass(frozen=True)
class _Domain:
    """A set of values, with a `description` that completes "<setting> must be"."""

    description: str
    contains_value: Callable[[Any], bool]


def _build_interval(low: float, high: float, number_type: type = Real, hint: str = "") -> _Domain:
    """Build the domain of finite `number_type` values from `low` to `high`, without booleans."""
    noun = "an integer" if number_type is Integral else "a finite number"
    bounds = f"from {low} to {high}" if high < math.inf else f"of at least {low}"

    def contains_value(value: Any) -> bool:
        is_number = isinstance(value, number_type) and not isinstance(value, bool)
        return is_number and low <= value <= high and value < math.inf

    return _Domain(f"{noun} {bounds}{hint}", contains_value)


def _build_choices(*choices: Any) -> _Domain:
    """Build the domain of `choices`, which are strings or numbers."""
    return _Domain(
        " or ".join(map(repr, choices)),
        lambda value: isinstance(value, str | Real) and value in choices,
    )


_COUNT = _build_interval(1, _MAX_COUNT, Integral)
_FRACTION = _build_interval(0, 1, hint=" (a fraction, not a percentage)")
_DISTANCE = _build_interval(0, math.inf, hint=" (8 levels are 8 / 255)")
_PIXEL_DISTANCE = _build_interval(0, 1, hint=" (8 levels are 8 / 255)")
_BOOLEAN = _build_choices(True, False)
_DOMAINS = {
    "eps": _DISTANCE,  # its maximum depends on the norm, so the ball checks it
    "inner_eps": _PIXEL_DISTANCE,
    "step": _DISTANCE,
    "theta": _Domain(
        "a number whose absolute value is from 1/255 to 1 (8 levels are 8 / 255)",
        lambda value: _build_interval(-1, 1).contains_value(value) and abs(value) >= 1 / 255,
    ),
    "norm": _build_choices(2, math.inf, "inf"),
    "loss": _build_choices("ce", "dlr"),
    "inner": _build_choices("fgsm", "bim", "pgd", "deepfool", "jsma"),
    "confidence": _build_interval(0, math.inf),
    "decay": _build_interval(0, 2),
    "pixels": _build_interval(0, _MAX_COUNT, Integral),
    "max_degrees": _build_interval(0, 180),
    "max_shift": _build_interval(0, math.inf),
    "fit_images": _Domain("images", lambda value: True),  # `Network.validate_images` checks them
    **dict.fromkeys(
        ["steps", "queries", "min_queries", "passes", "restarts", "candidates"], _COUNT
    ),
    **dict.fromkeys(["angle_count", "shift_count"], _build_interval(1, 1000, Integral)),
    **dict.fromkeys(["gamma", "enough", "overshoot"], _FRACTION),
    **dict.fromkeys(["both_ways", "until_success"], _BOOLEAN),
}


def convert_setting(name: str, value: Any) -> Any:
    """Validate `value` for the setting `name`. NumPy and torch scalars become Python scalars."""
    if isinstance(value, Tensor | np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    domain = _DOMAINS[name]
    require(
        domain.contains_value(value), f"{name} must be {domain.description}, not {value!r:.80}."
    )
    return value
