"""Which of ART's evasion attacks are supported, and how each is called. It does not import ART."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from nbsupport.errors import get_choice, require


@dataclass(frozen=True)
class ArtAttackSpec:
    """How one of ART's attack classes differs from the common calling convention."""

    # Whether `eps` is a radius in the Lp norm `norm`, which is L∞ without that setting.
    has_radius: bool = False
    # Whether it searches for the smallest perturbation, however large that is.
    is_minimal: bool = False
    needs_gradient: bool = True
    # Whether `generate` needs adversarial starting points, which ART would draw without a seed.
    needs_start: bool = False
    # Whether `generate` reads `y` as target classes. None leaves it to the setting `targeted`.
    targeted: bool | None = None
    # Which images one call of `generate` gets: all, those with one target class, or a single one.
    grouping: Literal["all", "target", "image"] = "all"
    # Settings whose ART default fails, or changes no image.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Settings for which only these values work.
    choices: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)


_BOUNDED = ArtAttackSpec(has_radius=True)
_MINIMAL = ArtAttackSpec(is_minimal=True)
_DECISION_BASED = ArtAttackSpec(is_minimal=True, needs_gradient=False, needs_start=True)

SUPPORTED_ATTACKS = {
    # Its `targeted` adds targeted runs to an untargeted attack, so `y` stays the labels.
    "AutoAttack": ArtAttackSpec(
        has_radius=True, targeted=False, choices={"parallel_pool_size": (0,)}
    ),
    "AutoConjugateGradient": _BOUNDED,
    "AutoProjectedGradientDescent": _BOUNDED,
    "BasicIterativeMethod": _BOUNDED,
    "BoundaryAttack": _DECISION_BASED,
    "CarliniL0Method": _MINIMAL,
    "CarliniL2Method": _MINIMAL,
    "CarliniLInfMethod": _MINIMAL,
    "DeepFool": _MINIMAL,
    "ElasticNet": _MINIMAL,
    "FastGradientMethod": _BOUNDED,
    "HopSkipJump": _DECISION_BASED,
    "MomentumIterativeMethod": _BOUNDED,
    "NewtonFool": _MINIMAL,
    "PixelAttack": ArtAttackSpec(needs_gradient=False),
    "ProjectedGradientDescent": _BOUNDED,
    "ProjectedGradientDescentNumpy": _BOUNDED,
    "ProjectedGradientDescentPyTorch": _BOUNDED,
    "RescalingAutoConjugateGradient": _BOUNDED,
    "SaliencyMapMethod": ArtAttackSpec(targeted=True),
    # Its `batch_size` is the number of noise samples for one image.
    "ShadowAttack": ArtAttackSpec(grouping="image", defaults={"batch_size": 400}),
    # The comparison in its targeted binary search is inverted, so that it reaches no target.
    "SignOPTAttack": ArtAttackSpec(
        is_minimal=True, needs_gradient=False, choices={"targeted": (False,)}
    ),
    # On NCHW images, ART computes the range of translations from the channel count.
    "SpatialTransformation": ArtAttackSpec(
        needs_gradient=False,
        defaults={"max_rotation": 30.0, "num_rotations": 31},
        choices={"max_translation": (0,)},
    ),
    # ART accepts norm 1, and then returns the images unchanged.
    "SquareAttack": ArtAttackSpec(
        has_radius=True, needs_gradient=False, choices={"norm": ("inf", 2)}
    ),
    "TargetedUniversalPerturbation": ArtAttackSpec(
        has_radius=True,
        targeted=True,
        grouping="target",
        defaults={"attacker_params": {"targeted": True}},
    ),
    # The default search, CMA-ES, needs the package cma. 1 selects differential evolution.
    "ThresholdAttack": ArtAttackSpec(needs_gradient=False, defaults={"es": 1}),
    "UniversalPerturbation": _BOUNDED,
    "Wasserstein": ArtAttackSpec(),
    "ZooAttack": ArtAttackSpec(
        is_minimal=True, needs_gradient=False, defaults={"batch_size": 1, "use_resize": False}
    ),
}

_UNSUPPORTED_BY_REASON = {
    "it returns a patch, not adversarial images": (
        "AdversarialPatch AdversarialPatchNumpy AdversarialPatchPyTorch"
    ),
    "it needs a guide image for each source image": (
        "FeatureAdversariesNumpy FeatureAdversariesPyTorch"
    ),
    "it needs an object mask and a target image for each source image, and OpenCV": (
        "GRAPHITEBlackbox GRAPHITEWhiteboxPyTorch"
    ),
    "it needs a classifier that returns probabilities, not logits": (
        "SimBA VirtualAdversarialMethod"
    ),
    "it calls np.mat, which NumPy 2 removed": "GeoDA",
    "it needs kornia, RGB images and settings that are Python tuples": (
        "CompositeAdversarialAttackPyTorch"
    ),
    "it needs a Python object that generates laser beams": "LaserAttack",
    "it needs a TensorFlow model": (
        "AdversarialPatchTensorFlowV2 FeatureAdversariesTensorFlowV2 MalwareGDTensorFlow "
        "ProjectedGradientDescentTensorFlowV2"
    ),
    "it attacks object detectors or trackers": (
        "AdversarialTexturePyTorch DPatch OverloadPyTorch RobustDPatch SNAL"
    ),
    "it attacks video classifiers": "FrameSaliencyAttack OverTheAirFlickeringPyTorch",
    "it attacks speech recognisers": "CarliniWagnerASR ImperceptibleASR ImperceptibleASRPyTorch",
    "it attacks classifiers of tabular data": "LowProFool",
    "it attacks decision trees": "DecisionTreeAttack",
    "it attacks Gaussian processes": "HighConfidenceLowUncertainty",
}
UNSUPPORTED_ATTACKS = {
    name: reason for reason, names in _UNSUPPORTED_BY_REASON.items() for name in names.split()
}


def get_attack_spec(name: str) -> ArtAttackSpec:
    """Return the spec of ART's class `name`, or raise an `InputError` with the reason."""
    require(
        name not in UNSUPPORTED_ATTACKS,
        f"ART's {name} is not supported: {UNSUPPORTED_ATTACKS.get(name)}. "
        f"Choose from: {', '.join(SUPPORTED_ATTACKS)}.",
    )
    return get_choice(SUPPORTED_ATTACKS, name, "supported ART evasion attack")


def is_targeted(name: str, settings: Mapping[str, Any]) -> bool:
    """Return whether ART's attack `name` needs target classes with these `settings`."""
    targeted = SUPPORTED_ATTACKS.get(name, ArtAttackSpec()).targeted
    return settings.get("targeted") is True if targeted is None else targeted
