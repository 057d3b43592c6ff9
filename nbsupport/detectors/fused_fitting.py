"""Fitting of the fused detector, and the limits within which it trains a robust surrogate."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from nbsupport.detectors import robust_fitting
from nbsupport.detectors.augmentation import corrupt_randomly
from nbsupport.detectors.batch import ImageBatch, centre_logits
from nbsupport.detectors.density import ClassGaussians, compute_class_means
from nbsupport.detectors.fused import (
    Fused,
    compute_margin,
    compute_moments,
    compute_view_logits,
    compute_view_margins,
)
from nbsupport.detectors.paired import PairedFused
from nbsupport.detectors.pixel_features import compute_pixel_features
from nbsupport.detectors.robust_surrogate import MIN_ROBUST_RATE, RobustSurrogate
from nbsupport.detectors.spectrum import SpectrumModel
from nbsupport.errors import require
from nbsupport.inputs import convert_images
from nbsupport.models.network import Network
from nbsupport.seeding import use_seed

MAX_IMAGES = 4000  # for the signals' statistics; each is used clean and corrupted
MAX_CORRUPTED_VALIDATION_IMAGES = 2000
MIN_SURROGATE_IMAGES, MAX_SURROGATE_IMAGE_VALUES = 1500, 64 * 64 * 3


def _compute_view_weights(residuals: Tensor) -> Tensor:
    """Return non-negative weights that minimise the variance of the `residuals` (N, views).

    A view that also changes clean predictions, as mirroring does for digits, gets almost none.
    """
    covariance = residuals.T.cov()
    ridge = (1e-3 * covariance.trace() + 1e-12) * torch.eye(len(covariance))
    weights = torch.linalg.inv(covariance + ridge).sum(1).clamp(min=0)
    return (weights / weights.sum()).float()


def _measure_batch(network: Network, layers: list[str], images: Tensor) -> tuple[Tensor, ...]:
    """Return the logits, the views' logits and the density's features of float32 `images`."""
    batch = ImageBatch(network, images)
    moments = batch.get_activations(layers, compute_moments).values()
    features = torch.cat([*moments, compute_pixel_features(images)], 1)
    return batch.logits, compute_view_logits(network, images), features


def _fit_signals(network: Network, images: Tensor, layers: list[str]) -> Fused:
    """Fit the signals' statistics on `images` and on a randomly corrupted copy of each."""
    measurements = [
        _measure_batch(network, layers, version)
        for batch in map(convert_images, images.split(network.batch_size))
        for version in (batch, corrupt_randomly(batch))
    ]
    logits, view_logits, features = map(torch.cat, zip(*measurements, strict=True))
    labels, class_count = logits.argmax(1), network.class_count
    margins = torch.column_stack(
        [compute_margin(logits, labels), compute_view_margins(view_logits, labels)]
    ).double()
    # Regress each view's margin on the image's margin, with one intercept for each class.
    means = compute_class_means(margins, labels, class_count)
    margin, view_margins = (margins - means[labels]).tensor_split([1], 1)
    slopes = (margin * view_margins).sum(0) / (margin.square().sum() + 1e-12)
    view_weights = _compute_view_weights(view_margins - margin * slopes)
    return Fused(
        layers,
        view_weights,
        (means[:, 1:] - means[:, :1] * slopes).float() @ view_weights,
        float(slopes.float() @ view_weights),
        ClassGaussians.fit(centre_logits(logits - view_logits @ view_weights), labels, class_count),
        ClassGaussians.fit(features, labels, class_count),
        is_format_1=False,
    )


def _score_corrupted_copies(scorer: Fused, network: Network, images: Tensor) -> dict[str, Tensor]:
    """Return every signal of a randomly corrupted copy of each of `images`."""
    names = scorer.list_signal_names()
    values = [
        scorer.stack_signals(ImageBatch(network, corrupt_randomly(batch)), names)
        for batch in map(convert_images, images.split(network.batch_size))
    ]
    return {name: row.clone() for name, row in zip(names, torch.cat(values, 1), strict=True)}


def find_surrogate_limit(value_count: int, class_count: int, image_count: int) -> str | None:
    """Return why no surrogate is trained on `image_count` images of `value_count` values each."""
    if value_count > MAX_SURROGATE_IMAGE_VALUES:
        return f"an image has {value_count:,} values, over {MAX_SURROGATE_IMAGE_VALUES:,}"
    if class_count > robust_fitting.MAX_CLASS_COUNT:
        return f"the model has {class_count:,} classes, over {robust_fitting.MAX_CLASS_COUNT:,}"
    if image_count < MIN_SURROGATE_IMAGES:
        return f"{image_count:,} images are left to train it on, under {MIN_SURROGATE_IMAGES:,}"
    return None


def fit(
    network: Network,
    training_images: Tensor,
    validation_images: Tensor,
    *,
    layers: Sequence[str] | None = None,
    eps: float = 8 / 255,
    robust_surrogate: bool | RobustSurrogate = True,
    surrogate: nn.Module | Network | None = None,
) -> Fused:
    """Fit the signals on clean images and their benign corruptions, without labels.

    `robust_surrogate` is True to train one for `eps` within the limits of `find_surrogate_limit`,
    False to omit it, or the `scorer` of a fitted "robust_surrogate" detector. `surrogate` is a
    second classifier of the same classes, which takes its place.
    """
    robust_fitting.check_eps(eps)
    require(
        isinstance(robust_surrogate, bool | RobustSurrogate),
        "robust_surrogate must be True, False or the scorer of a 'robust_surrogate' detector, not "
        f"{robust_surrogate!r:.80}.",
    )
    if surrogate is not None:
        require(isinstance(robust_surrogate, bool), "Pass surrogate or robust_surrogate, not both.")
        robust_surrogate = robust_fitting.fit(
            network, training_images, validation_images, eps=eps, surrogate=surrogate
        )
    # Seeded apart, so that the signals are the same with a trained, a given or no surrogate.
    signal_seed, reference_seed = torch.randint(2**31, (2,)).tolist()
    with use_seed(signal_seed):
        layer_names = network.resolve_layer_names(layers)
        scorer = _fit_signals(network, training_images[:MAX_IMAGES], layer_names)
    value_count, image_count = math.prod(network.shape), len(training_images)
    limit = find_surrogate_limit(value_count, network.class_count, image_count)
    if robust_surrogate is True and limit is None:
        robust_surrogate = robust_fitting.fit(network, training_images, validation_images, eps=eps)
    if isinstance(robust_surrogate, bool):
        reason = limit if robust_surrogate and limit else "robust_surrogate=False"
        scorer = replace(scorer, omission_reason=reason)
    elif second_model := robust_surrogate.second_model:
        spectrum = SpectrumModel.fit([network, second_model.network], training_images)
        scorer = PairedFused(**vars(replace(scorer, robust=robust_surrogate)), spectrum=spectrum)
    elif robust_surrogate.robust_rate < MIN_ROBUST_RATE:  # it would only waste false positives
        scorer = replace(scorer, omission_reason=f"dropped after {robust_surrogate.description}")
    else:
        scorer = replace(scorer, robust=robust_surrogate)
    with use_seed(reference_seed):
        images = validation_images[:MAX_CORRUPTED_VALIDATION_IMAGES]
        return replace(scorer, corrupted_signals=_score_corrupted_copies(scorer, network, images))
