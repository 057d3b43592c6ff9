"""Detectors of adversarial images. `DETECTORS` lists them, and `fit_detector` fits one."""

from nbsupport.detectors.fitting import fit_detector
from nbsupport.detectors.registry import DETECTORS

__all__ = ["DETECTORS", "fit_detector"]
