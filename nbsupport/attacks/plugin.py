"""A user's attack: calling it, validating its images, and rounding them within their norms."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from nbsupport.attacks.balls import LinfBall, quantise_within_radius
from nbsupport.attacks.pixels import broadcast_per_image, compute_l2_norm, convert_to_pixels
from nbsupport.data.source_order import check_source_order
from nbsupport.errors import require
from nbsupport.inputs import convert_images
from nbsupport.models.network import Network
from nbsupport.user_code import attribute_errors, check_call, list_parameters

BUDGET_SETTINGS = ("eps", "norm")
_NORM_TOLERANCE = 1e-4  # relative, for the attack's float32 arithmetic


def select_arguments(
    name: str, function: Callable[..., Any], settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the validated keyword arguments of `function`, which need not take the budget."""
    unused = set(BUDGET_SETTINGS) - set(list_parameters(function))
    arguments = {key: value for key, value in settings.items() if key not in unused}
    check_call(f"The attack {name}", function, ["model", "images", "labels"], arguments)
    return arguments


def check_budget(name: str, sources: Tensor, examples: Tensor, settings: Mapping[str, Any]) -> None:
    """Raise `InputError` if a perturbation's `norm` exceeds the `eps` in `settings`."""
    if (eps := settings.get("eps")) is None:
        return
    norm = settings.get("norm", math.inf)
    require(
        isinstance(eps, int | float) and isinstance(norm, int | float),
        f"The attack {name} has eps={eps!r} and norm={norm!r}, but each must be a number or inf.",
    )
    largest = float((examples - sources).flatten(1).norm(norm, dim=1).max())
    require(
        largest <= eps * (1 + _NORM_TOLERANCE) + 1e-6,
        f"The attack {name} exceeds its budget: a perturbation has the L{norm:g} norm "
        f"{largest:.6g}, but eps={eps:.6g}.",
    )


def quantise_within_norms(sources: Tensor, examples: Tensor) -> Tensor:
    """Round `examples` to 8 bits, without raising a perturbation's L∞, L2 or L0 norm.

    So they stay within the attack's budget, also if it is not declared. `sources` are 8-bit.
    """
    perturbations = examples - sources
    ball = LinfBall(sources, broadcast_per_image(perturbations.abs().amax((1, 2, 3))))
    rounded, l2_norms = ball.project(examples), compute_l2_norm(perturbations)
    for index in (compute_l2_norm(rounded - sources) > l2_norms * (1 + 1e-6)).nonzero():
        inputs = sources[index], examples[index].clamp(ball.low[index], ball.high[index])
        rounded[index] = quantise_within_radius(*inputs, float(l2_norms[index]), 2)
    return ball.project(rounded)


@torch.enable_grad()
def run_plugin_attack(
    name: str,
    function: Callable[..., Any],
    network: Network,
    images: Tensor,
    labels: Tensor,
    settings: Mapping[str, Any],
) -> Tensor:
    """Return the validated 8-bit result of `function(model, images, labels, **settings)`."""
    description, arguments = f"The attack {name}", select_arguments(name, function, settings)
    with attribute_errors(description):
        output = function(network.copy_model(), images.clone(), labels.clone(), **arguments)
    with attribute_errors(f"Converting the images from the attack {name}"):
        examples = convert_images(output).cpu()
    require(
        examples.shape == images.shape,
        f"{description} returned shape {tuple(examples.shape)} for images of shape "
        f"{tuple(images.shape)}. The two must be equal.",
    )
    pixels = convert_to_pixels(images)
    check_source_order(description, examples, pixels, torch.arange(len(images)))
    check_budget(name, images, examples, settings)
    return quantise_within_norms(images, examples)
