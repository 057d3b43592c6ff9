"""The protocol of a user's detector: `function(model, images, **settings)` returns a score.

A function with a parameter named in `DATA_PARAMETERS` also gets that data.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from nbsupport.detectors import lid, plugin_checks
from nbsupport.detectors.plugin_score import PluginScorer, ScoreFunction
from nbsupport.detectors.spec import DetectorSpec
from nbsupport.errors import require
from nbsupport.inputs import Array, convert_images, dequantise_images
from nbsupport.models.network import Network
from nbsupport.user_code import attribute_errors, check_call, list_parameters

DATA_PARAMETERS = ("labels", "adversarial_images")
DIRECTION_SETTING = "check_direction"  # it is not passed to the function


def build_spec(function: Callable[..., Any]) -> DetectorSpec:
    """Return the record of a user's detector."""
    needs_examples = "adversarial_images" in list_parameters(function)
    return DetectorSpec(fit, needs_adversarial_images=needs_examples)


def check_settings(name: str, function: Callable[..., Any], settings: Mapping[str, Any]) -> None:
    """Raise `InputError` unless a study can call `function` with a profile's `settings`."""
    description = f"The detector {name}"
    for key in DATA_PARAMETERS:
        require(key not in settings, f"{description} has the setting {key}, which the study sets.")
    keywords = [key for key in list_parameters(function) if key in DATA_PARAMETERS]
    keywords += [key for key in settings if key != DIRECTION_SETTING]
    check_call(description, function, ["model", "images"], keywords)


def build_fit_settings(function: Callable[..., Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of `fit` for those of `fit_detector`."""
    named = getattr(function, "func", function)  # a `partial` has no name
    return {
        "name": getattr(named, "__name__", type(named).__name__),
        "function": function,
        "settings": {key: value for key, value in keywords.items() if key not in DATA_PARAMETERS},
    } | {key: keywords.get(key) for key in DATA_PARAMETERS}


def fit(
    network: Network,
    training_images: Tensor,
    validation_images: Tensor,
    *,
    name: str,
    function: Callable[..., Any],
    settings: Mapping[str, Any],
    labels: Tensor | None = None,
    adversarial_images: Array | None = None,
) -> PluginScorer:
    """Call `function`, and validate the score that it returns on a few `validation_images`.

    `labels` are those of `training_images`. If `function` takes `adversarial_images` and there are
    none, they are generated as for `lid`.
    """
    description = f"The detector {name}"
    arguments = {key: value for key, value in settings.items() if key != DIRECTION_SETTING}
    if labels is not None:
        arguments["labels"] = labels.clone()
    if adversarial_images is not None or "adversarial_images" in list_parameters(function):
        arguments["adversarial_images"] = None
    check_call(description, function, ["model", "images"], arguments)
    clean_images = convert_images(validation_images[: plugin_checks.PROBE_IMAGE_COUNT])
    if "adversarial_images" in arguments:
        if adversarial_images is None:
            sources = training_images[: lid.MAX_GENERATED_EXAMPLES]
            with attribute_errors(f"Generating adversarial_images for the detector {name}"):
                adversarial_images = lid.generate_examples(network, sources)
        all_examples = convert_images(network.validate_images(adversarial_images).cpu())
        indices = torch.randperm(len(all_examples))[: plugin_checks.PROBE_IMAGE_COUNT]
        arguments["adversarial_images"] = all_examples
        examples = {"its adversarial_images": all_examples[indices]}
    else:
        examples = plugin_checks.generate_probe_examples(network, clean_images)
    if training_images.dtype == torch.uint8:
        training_images = dequantise_images(training_images)
    model = network.copy_model()
    with torch.enable_grad(), attribute_errors(description):
        score_function = function(model, training_images, **arguments)
    require(
        callable(score_function),
        f"{description} returned {type(score_function).__name__}, not a function of images.",
    )
    probe_images = torch.cat(
        [
            clean_images[:8],
            *(attacked[:4] for attacked in examples.values()),
            torch.rand(3, *network.shape),
        ]
    )
    score = ScoreFunction(name, score_function, probe_images)
    plugin_checks.check_consistency(score, model, probe_images)
    if settings.get(DIRECTION_SETTING, True):
        plugin_checks.check_direction(score, clean_images, examples)
    return PluginScorer(score)
