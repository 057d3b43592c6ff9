"""Attacks, detectors and the study that compares them. Exports are imported lazily."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbsupport.attacks import attack
    from nbsupport.detectors import fit_detector
    from nbsupport.detectors.loading import load_detector
    from nbsupport.errors import InputError
    from nbsupport.explorer import explore
    from nbsupport.study.output.saved import load_model, load_surrogate
    from nbsupport.study.study import Study

__all__ = [
    "InputError",
    "Study",
    "attack",
    "explore",
    "fit_detector",
    "load_detector",
    "load_model",
    "load_surrogate",
]
_DEFINING_MODULES = {
    "InputError": "errors",
    "Study": "study.study",
    "attack": "attacks",
    "explore": "explorer",
    "fit_detector": "detectors",
    "load_detector": "detectors.loading",
    "load_model": "study.output.saved",
    "load_surrogate": "study.output.saved",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'nbsupport' has no attribute {name!r}")
    return getattr(import_module(f"nbsupport.{_DEFINING_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
