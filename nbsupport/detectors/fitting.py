"""The one way to fit a detector: `fit_scorer`, then `calibrate_detector`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nbsupport.detectors import plugin
from nbsupport.detectors.calibration import Rule, Signals, check_calibration_size
from nbsupport.detectors.detector import Detector
from nbsupport.detectors.duplicates import find_distinct_indices
from nbsupport.detectors.registry import DEFAULT_DETECTOR, DETECTORS
from nbsupport.detectors.scorer import Scorer
from nbsupport.errors import check_keywords, get_choice, require
from nbsupport.inputs import check_images, convert_images, convert_labels
from nbsupport.models.network import Network
from nbsupport.seeding import use_seed
from nbsupport.torch_state import use_torch_defaults

MIN_TRAINING_IMAGES = 8
MAX_VALIDATION_IMAGES = 3000


@torch.no_grad()
def fit_scorer(
    fit: Callable[..., Scorer],
    network: Network,
    training_images: Tensor,
    validation_images: Tensor,
    seed: int,
    settings: Mapping[str, Any],
) -> Scorer:
    """Call a detector's `fit` function under `seed`, leaving the caller's random state as it is."""
    with use_seed(seed):
        return fit(network, training_images, validation_images, **settings)


def calibrate_detector(
    network: Network,
    scorer: Scorer,
    rule: Rule,
    validation_signals: Signals,
    calibration_signals: Signals,
    fp: float,
) -> Detector:
    """Set the threshold of `rule` for the false-positive rate `fp`, and check that it can flag."""
    detector = Detector(network, scorer, rule, validation_signals, calibration_signals, fp)
    detector.check_can_flag()
    return detector


def calibrate_on_images(
    network: Network,
    scorer: Scorer,
    rule: Rule,
    validation_images: Tensor,
    calibration_images: Tensor,
    fp: float,
) -> Detector:
    """Compute the signals that `rule` needs of both sets of images, and calibrate it on them."""
    validation_signals: Signals = {}
    if rule.needs_reference:
        validation_signals = scorer.compute_signals_batched(
            network, validation_images, rule.signals
        )
    calibration_signals = scorer.compute_signals_batched(network, calibration_images, rule.signals)
    return calibrate_detector(network, scorer, rule, validation_signals, calibration_signals, fp)


def _select_images(images: Tensor, indices: Tensor, batch_size: int) -> Tensor:
    """Copy `images[indices]` to the CPU. uint8 stays uint8, and floats become float32."""
    if images.dtype == torch.uint8:
        return images[indices].cpu()
    selected = torch.empty(len(indices), *images.shape[1:], dtype=torch.float32)
    for start in range(0, len(indices), batch_size):
        batch = images[indices[start : start + batch_size]]
        selected[start : start + batch_size] = convert_images(batch)
    return selected


@use_torch_defaults()
@torch.inference_mode(False)
@torch.no_grad()
def fit_detector(
    name: Any = DEFAULT_DETECTOR,
    model: Any = None,
    train_images: Any = None,
    calibration_images: Any = None,
    *,
    fp: float = 0.05,
    seed: int = 0,
    **settings: Any,
) -> Detector:
    """Fit a detector on clean images, and set its threshold for a false-positive rate.

    Parameters
    ----------
    name : str or callable, default "fused"
        A key of `DETECTORS`, or your own `function(model, images, **settings)` that returns a
        function from images to scores. It may be left out, as in
        `fit_detector(model, train_images, calibration_images)`.
    model : torch.nn.Module
        The classifier: images in [0, 1] to logits. It is not modified.
    train_images : array of shape (N, C, H, W), uint8 or floats in [0, 1]
        Clean images. A quarter (half with a `surrogate`), up to 3,000, is held out for grid
        searches and for the p-values of an ensemble's members.
    calibration_images : array of shape (M, C, H, W)
        Clean images that set the threshold. They must be new to the model and the detector, and
        distributed like the images to be checked. In both sets, duplicates count once.
    fp : float, default 0.05
        The target false-positive rate, between 0 and 1. No predicted class gets more than three
        times as much, if it has enough calibration images.
    seed : int, default 0
        Seeds the split of `train_images` and the fit.
    **settings
        The detector's settings: the keyword-only parameters of its `fit` function. Your own
        function may also take `labels`, one for each of `train_images`, and `adversarial_images`.

    Returns
    -------
    Detector
        The calibrated detector.

    Raises
    ------
    InputError
        If an argument is invalid, the two sets overlap, the detector could never flag, or your
        own function fails a check.
    """
    arguments = [x for x in (model, train_images, calibration_images) if x is not None]
    if len(arguments) < 3 and not (isinstance(name, str) or isinstance(model, nn.Module | Network)):
        return fit_detector(DEFAULT_DETECTOR, name, *arguments, fp=fp, seed=seed, **settings)
    require(
        train_images is not None and calibration_images is not None,
        "train_images or calibration_images is None. fit_detector needs a model and both arrays.",
    )
    is_plugin = callable(name)
    spec = plugin.build_spec(name) if is_plugin else get_choice(DETECTORS, str(name), "detector")
    if not is_plugin:
        check_keywords(spec.fit, settings, name)
    images = check_images(train_images)
    network = model if isinstance(model, Network) else Network(model, images)
    calibration_images = network.validate_images(calibration_images)
    train_indices, calibration_indices = find_distinct_indices(
        images, calibration_images, network.batch_size
    )
    check_calibration_size(len(calibration_indices), fp)
    require(
        len(train_indices) >= MIN_TRAINING_IMAGES,
        f"train_images has {len(train_indices)} distinct images, but fitting needs at least "
        f"{MIN_TRAINING_IMAGES}.",
    )
    if len(calibration_indices) < len(calibration_images):
        calibration_images = calibration_images[calibration_indices]
    with use_seed(seed):  # users' images often come sorted by class
        order = torch.tensor(train_indices)[torch.randperm(len(train_indices))]
    has_second_model = spec.takes_second_model and settings.get("surrogate") is not None
    # A second model needs no training, so more images can go to the signals' p-values.
    validation_count = min(len(order) // (2 if has_second_model else 4), MAX_VALIDATION_IMAGES)
    member = spec.get_member(network.shape, network.class_count, len(order) - validation_count)
    max_training_images = (DETECTORS[member] if member else spec).max_training_images
    used_indices = order[: validation_count + max_training_images]
    used_images = _select_images(images, used_indices, network.batch_size)
    validation_images, training_images = used_images.tensor_split([validation_count])
    if is_plugin:
        if (labels := settings.get("labels")) is not None:
            labels = convert_labels(labels, len(images), network.class_count).cpu()
            settings["labels"] = labels[used_indices[validation_count:]]
        settings = plugin.build_fit_settings(name, settings)
    scorer = fit_scorer(spec.fit, network, training_images, validation_images, seed, settings)
    rule = scorer.list_candidate_rules()[0]
    return calibrate_on_images(network, scorer, rule, validation_images, calibration_images, fp)
