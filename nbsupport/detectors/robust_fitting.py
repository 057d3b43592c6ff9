"""Fitting of the robust surrogate: the choice of its training method, on validation images."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from nbsupport.detectors.calibration import PREDICTED, Calibration
from nbsupport.detectors.generative import MAX_STEPS
from nbsupport.detectors.robust_surrogate import (
    SIGNAL,
    RobustSurrogate,
    compute_min_margins,
    compute_pgd_slack,
)
from nbsupport.detectors.scorer import check_integer
from nbsupport.detectors.second_model import SecondModel
from nbsupport.errors import InputError, require
from nbsupport.inputs import convert_images
from nbsupport.models.network import Network
from nbsupport.models.same_classes import COMPARED_IMAGES
from nbsupport.robust.adversarial import (
    AdversarialSurrogate,
    can_fine_tune,
    train_adversarial_surrogate,
)
from nbsupport.robust.certified import CertifiedSurrogate, train_certified_surrogate
from nbsupport.robust.distillation import MAX_SCALE_IMAGES, Recipe
from nbsupport.robust.radius import verify_margins
from nbsupport.robust.shipped import load_shipped_surrogate

Surrogate = CertifiedSurrogate | AdversarialSurrogate

MAX_IMAGES = 60_000
MAX_IMAGE_VALUES = 96 * 96 * 3  # larger images are trained on only with an explicit `steps`
MAX_CLASS_COUNT = 5000  # the bounds need (images, classes, hidden units) values
MAX_CPU_FINE_TUNING_PARAMETERS = 2_000_000  # above it, adversarial training takes hours
METHODS = ("auto", "certified", "adversarial")
_DEFAULT_EPOCHS, _MIN_DEFAULT_STEPS, _MAX_DEFAULT_STEPS = 10, 100, 3000
_PILOT_STEPS = 800  # of certified training, from which "auto" decides
_MIN_CERTIFIED_RATE = 0.3  # from which "auto" does not try adversarial training
_VALIDATION_FP, _MAX_ATTACKED_IMAGES = 0.05, 200


def _estimate_tie_tolerance(network: Network, images: Tensor) -> float:
    """Return 0.2% of the logits' median range, or more if their dtype rounds more coarsely.

    For the shipped Fashion-MNIST network that is 0.027, and TF32 moves a logit by up to 0.007.
    """
    logits = network(images[:MAX_SCALE_IMAGES])
    median_range = float((logits.amax(1) - logits.amin(1)).median())
    dtypes = {p.dtype for p in network.original.parameters() if p.is_floating_point()}
    precision = max(torch.finfo(dtype).eps for dtype in {torch.float32, *dtypes})
    return max(2e-3 * median_range, 4 * precision * float(logits.abs().amax(1).median()))


def _measure_rates(scorer: RobustSurrogate, network: Network, images: Tensor) -> RobustSurrogate:
    """Return `scorer` with its agreement rate and robust rate on the validation `images`."""
    signals = scorer.compute_signals_batched(network, images[:MAX_SCALE_IMAGES], [SIGNAL])
    scores, predicted = signals[SIGNAL], signals[PREDICTED]
    fp = max(_VALIDATION_FP, 1 / (len(scores) + 1))
    thresholds = Calibration(scores, predicted).compute_thresholds(fp, network.class_count)
    is_unflagged = torch.from_numpy(scores <= thresholds[predicted])
    indices = is_unflagged[:_MAX_ATTACKED_IMAGES].nonzero()[:, 0]
    robust_count = 0
    for chunk in indices.split(network.batch_size):
        batch, classes = convert_images(images[chunk]), torch.from_numpy(predicted)[chunk]
        min_margins = compute_min_margins(torch.from_numpy(thresholds), classes)
        is_robust = compute_pgd_slack(scorer, network, batch, classes, min_margins, scorer.eps) > 0
        if isinstance(scorer.surrogate, CertifiedSurrogate) and is_robust.any():
            layers = scorer.surrogate.get_layers(network.device)
            batch, classes, min_margins = (
                values[is_robust].to(network.device) for values in (batch, classes, min_margins)
            )
            is_robust = verify_margins(layers, batch, classes, min_margins, scorer.eps)
        robust_count += int(is_robust.sum())
    robust_rate = robust_count / min(len(scores), _MAX_ATTACKED_IMAGES)
    return replace(scorer, agreement_rate=float((scores < 0).mean()), robust_rate=robust_rate)


def _build_certified_recipe(eps: float, steps: int, width: int) -> Recipe:
    """Return the default recipe. CROWN gains less over IBP as ε grows, so IBP gets more weight."""
    bound_weight = min(1.0, max(0.1, 3.4 * eps))
    return Recipe(eps, steps, bound_weight=bound_weight, width=width, hidden_units=8 * width)


def _build_adversarial_recipe(eps: float, steps: int) -> Recipe:
    return Recipe(1.25 * eps, steps, learning_rate=0.03, clean_weight=0)


def _count_default_steps(network: Network, image_count: int) -> int:
    value_count = math.prod(network.shape)
    require(
        value_count <= MAX_IMAGE_VALUES,
        f"An image has {value_count:,} values, and robust_surrogate's default limit is "
        f"{MAX_IMAGE_VALUES:,}, above which training can take hours. Pass steps to train anyway.",
    )
    steps = _DEFAULT_EPOCHS * image_count // Recipe.batch_size
    return min(max(steps, _MIN_DEFAULT_STEPS), _MAX_DEFAULT_STEPS)


def _is_fine_tuning_practical(network: Network) -> bool:
    parameter_count = sum(parameter.numel() for parameter in network.original.parameters())
    is_too_slow = network.device.type == "cpu" and parameter_count > MAX_CPU_FINE_TUNING_PARAMETERS
    return can_fine_tune(network) and not is_too_slow


def check_eps(eps: float) -> None:
    """Raise `InputError` unless `eps` is an L∞ radius between 0 and 1."""
    require(
        isinstance(eps, Real) and 0 < eps < 1,
        f"eps must be a number between 0 and 1, such as 8 / 255, not {eps!r}.",
    )


def _check_settings(network: Network, eps: float, method: str, tie_tolerance: float | None) -> None:
    check_eps(eps)
    require(method in METHODS, f"method must be one of {', '.join(METHODS)}, not {method!r}.")
    require(
        method != "adversarial" or can_fine_tune(network),
        "method='adversarial' fine-tunes a copy of the model, which needs float32 parameters and "
        "a gradient. Use method='certified'.",
    )
    require(
        tie_tolerance is None
        or (isinstance(tie_tolerance, Real) and 0 <= tie_tolerance < math.inf),
        f"tie_tolerance must be a finite logit gap of at least 0, not {tie_tolerance!r}.",
    )


def _check_pretrained(surrogate: Surrogate, network: Network, images: Tensor) -> None:
    require(
        isinstance(surrogate, Surrogate),
        f"pretrained must be another detector's scorer.surrogate, not {surrogate!r:.80}.",
    )
    message = "pretrained was trained for another architecture, image shape or class count."
    try:
        logits = surrogate.compute_logits(network, images)
    except (KeyError, RuntimeError) as error:
        raise InputError(message) from error
    require(logits.shape == (len(images), network.class_count), message)


def fit(
    network: Network,
    training_images: Tensor,
    validation_images: Tensor,
    *,
    eps: float = 8 / 255,
    method: str = "auto",
    steps: int | None = None,
    width: int = 16,
    tie_tolerance: float | None = None,
    pretrained: Surrogate | None = None,
    surrogate: nn.Module | Network | None = None,
) -> RobustSurrogate:
    """Train a surrogate that is robust at `eps`, or adopt `pretrained` or the model `surrogate`.

    "auto" keeps certified training unless it certifies under 30% of the validation images, and
    adversarial training then withstands PGD on more than twice as many. On a CPU it does not try
    that for a model of over `MAX_CPU_FINE_TUNING_PARAMETERS`.
    """
    _check_settings(network, eps, method, tie_tolerance)
    check_integer("width", width, 1, 256)
    require(len(validation_images), "robust_surrogate needs validation images, but there are 0.")
    if tie_tolerance is None:
        tie_tolerance = _estimate_tie_tolerance(network, validation_images)
    eps, tolerance = float(eps), float(tie_tolerance)
    if surrogate is not None:
        require(
            method == "auto" and steps is None and pretrained is None,
            "surrogate is used as it is, without training. Omit method, steps and pretrained.",
        )
        images = torch.cat([validation_images[:COMPARED_IMAGES], training_images[:COMPARED_IMAGES]])
        second_model = SecondModel.fit(network, surrogate, images)
        return RobustSurrogate(second_model, tolerance, eps, second_model.agreement_rate)
    require(
        network.class_count <= MAX_CLASS_COUNT,
        f"The model has {network.class_count:,} classes, and robust_surrogate's limit is "
        f"{MAX_CLASS_COUNT:,}.",
    )

    def build_scorer(trained: Surrogate) -> RobustSurrogate:
        return _measure_rates(RobustSurrogate(trained, tolerance, eps), network, validation_images)

    def fit_certified(step_count: int) -> RobustSurrogate:
        recipe = _build_certified_recipe(eps, step_count, int(width))
        return build_scorer(train_certified_surrogate(network, training_images, recipe))

    def fit_adversarial(step_count: int) -> RobustSurrogate:
        recipe = _build_adversarial_recipe(eps, step_count)
        return build_scorer(train_adversarial_surrogate(network, training_images, recipe))

    if pretrained is not None:
        _check_pretrained(pretrained, network, convert_images(validation_images[:2]))
        return build_scorer(pretrained)
    steps = _count_default_steps(network, len(training_images)) if steps is None else steps
    check_integer("steps", steps, 1, MAX_STEPS)
    if method == "adversarial":
        return fit_adversarial(steps)
    if method == "certified" or not _is_fine_tuning_practical(network):
        return fit_certified(steps)
    pilot = fit_certified(min(steps, _PILOT_STEPS))
    if pilot.robust_rate < _MIN_CERTIFIED_RATE:
        adversarial = fit_adversarial(steps)
        if adversarial.robust_rate > 2 * pilot.robust_rate:
            return adversarial
    return pilot if steps <= _PILOT_STEPS else fit_certified(steps)


def get_profile_settings(eps: float, shipped_dataset: str | None) -> dict[str, Any]:
    """Return a study's settings: its `eps`, and the shipped network's surrogate for that `eps`."""
    pretrained = load_shipped_surrogate(shipped_dataset, eps) if shipped_dataset else None
    return {"eps": eps, "pretrained": pretrained}
