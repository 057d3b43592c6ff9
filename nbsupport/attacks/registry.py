"""The table of attacks: each one's function, and the properties that `attack` reads."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nbsupport.attacks.apgd import apgd, autoattack
from nbsupport.attacks.cw import cw
from nbsupport.attacks.deepfool import deepfool
from nbsupport.attacks.jsma import jsma
from nbsupport.attacks.projected import bim, fgsm, mifgsm, pgd, run_targeted_descent
from nbsupport.attacks.settings import convert_setting
from nbsupport.attacks.sparse import run_sparse_search
from nbsupport.attacks.spatial import run_spatial_search
from nbsupport.attacks.square import square
from nbsupport.attacks.universal import add_universal_perturbation
from nbsupport.errors import check_keywords, get_choice


@dataclass(frozen=True)
class AttackSpec:
    """An attack's `function(network, images, criterion, *, settings) -> images`, and its traits."""

    function: Callable[..., Tensor]
    needs_gradient: bool = True
    needs_targets: bool = False
    samples_targets: bool = False  # draws random wrong classes if it is given no targets
    accepts_detector: bool = False
    is_single_pass: bool = False  # takes `source_predictions`; too short to optimise the model for
    needs_whole_set: bool = False  # gets all images at once, unconverted


ATTACKS = {
    "fgsm": AttackSpec(fgsm, is_single_pass=True),
    "bim": AttackSpec(bim),
    "pgd": AttackSpec(pgd),
    "mifgsm": AttackSpec(mifgsm),
    "apgd": AttackSpec(apgd, accepts_detector=True),
    "square": AttackSpec(square, needs_gradient=False, accepts_detector=True),
    "autoattack": AttackSpec(autoattack, accepts_detector=True),
    "sparse": AttackSpec(run_sparse_search, needs_gradient=False, accepts_detector=True),
    "spatial": AttackSpec(run_spatial_search, needs_gradient=False, accepts_detector=True),
    "jsma": AttackSpec(jsma, samples_targets=True),
    "deepfool": AttackSpec(deepfool),
    "cw": AttackSpec(cw),
    "universal": AttackSpec(add_universal_perturbation, needs_whole_set=True),
    "descent": AttackSpec(run_targeted_descent, needs_targets=True),
}


def convert_settings(name: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Validate the names, types and ranges of the attack `name`'s `settings`, without a model.

    None is accepted where it is the default.
    """
    function = get_choice(ATTACKS, name, "attack").function
    check_keywords(function, settings, name)
    parameters = inspect.signature(function).parameters
    return {
        key: convert_setting(key, value)
        for key, value in settings.items()
        if value is not None or parameters[key].default is not None
    }
