"""The playground: a fresh attack on one image, and every detector's decision."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from nbsupport.attacks import attack
from nbsupport.errors import get_choice
from nbsupport.explorer.images import encode_attack, encode_image, list_top_classes
from nbsupport.explorer.run_data import RunData


@dataclass(frozen=True)
class SliderSpec:
    """An integer slider for an attack's `setting`, which equals the slider's value × `unit`."""

    label: str
    setting: str
    unit: float
    maximum: int
    default: int
    fixed_settings: dict[str, Any] = field(default_factory=dict)


_EPS_SLIDER = SliderSpec("ε (in 1/255)", "eps", 1 / 255, 80, 8)
SLIDER_SPECS = {
    "pgd": _EPS_SLIDER,
    "bim": _EPS_SLIDER,
    "fgsm": _EPS_SLIDER,
    "cw": SliderSpec("Confidence", "confidence", 1, 30, 5, {"steps": 100}),
    "deepfool": SliderSpec("Overshoot (%)", "overshoot", 0.01, 100, 2),
    "jsma": SliderSpec("Changed values (%)", "gamma", 0.01, 15, 10),
}


def describe_playground(run: RunData) -> dict[str, Any]:
    """Return the ranges of the playground's controls."""
    skipped = run.study.list_skipped()
    sliders = {
        name: {"label": spec.label, "maximum": spec.maximum, "default": spec.default}
        for name, spec in SLIDER_SPECS.items()
        if name.upper() not in skipped
    }
    return {"sliders": sliders, "imageCount": len(run.study.cnn.get_correct_indices("test"))}


def attack_image(run: RunData, method: str, strength: int, image_index: int) -> dict[str, Any]:
    """Attack a correctly classified test image. Each detector scores its source, and then it."""
    spec, cnn = get_choice(SLIDER_SPECS, method, "attack"), run.study.cnn
    source_index = cnn.get_correct_indices("test")[image_index][None]
    clean, label = cnn.images(source_index), cnn.labels(source_index)
    settings: dict[str, Any] = spec.fixed_settings | {spec.setting: strength * spec.unit}
    result = attack(method, cnn.network, clean, label, **settings)
    card = {
        "label": int(label),
        "topClasses": list_top_classes(cnn.network.predict_proba(result.images), 2)[0],
    } | encode_attack(clean[0], result.images[0])
    decisions = []
    for name, detector in run.deployed_detectors.items():
        verdicts = detector.verdicts(torch.cat([clean, result.images]))
        lowest_p_value = 1 / (len(detector.calibration_scores) + 1)
        columns = [
            {
                "pValue": float(p_value),
                "isFlagged": bool(is_flagged),
                "fraction": math.log(p_value) / math.log(lowest_p_value),
            }
            for p_value, is_flagged in zip(verdicts["p_value"], verdicts["flagged"], strict=True)
        ]
        decisions.append({"detector": name, "columns": columns})
    return {
        "card": card,
        "source": encode_image(clean[0]),
        "isMisclassified": bool(result.fooled),
        "decisions": decisions,
    }
