"""The checks of a user's score on a few images, for mistakes that would give plausible rates."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from nbsupport.attacks import attack
from nbsupport.detectors.plugin_score import ScoreFunction
from nbsupport.errors import require
from nbsupport.models.identity import hash_weights
from nbsupport.models.network import Network
from nbsupport.user_code import InconclusiveError

PROBE_IMAGE_COUNT = 32
_MIN_DIRECTION_IMAGES = 12
_SPREAD_TOLERANCE = 0.02  # of the scores' mean absolute deviation


def generate_probe_examples(network: Network, images: Tensor) -> dict[str, Tensor]:
    """Return the successful examples of a minimal and of a large attack, if there are any.

    Iterative attacks are left out, since their high confidence reverses many sound detectors.
    """
    if not network.has_gradient:
        return {}
    labels = network.predict(images)
    results = {
        "DeepFool": attack("deepfool", network, images, labels, steps=10),
        "FGSM": attack("fgsm", network, images, labels, eps=0.1),
    }
    return {name: item.images[item.fooled] for name, item in results.items() if item.fooled.any()}


def check_consistency(score: ScoreFunction, model: nn.Module, images: Tensor) -> None:
    """Raise `InputError` unless `score` is a finite, non-constant function of each image alone."""
    description, weights_hash = f"The detector {score.name}", hash_weights(model)
    scores = score(images)
    if not scores.isfinite().all():
        raise InconclusiveError(f"{description} returned NaN or infinite scores.")
    dtypes = {torch.float32, *(item.dtype for item in model.parameters())}
    precision = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)
    spread = (scores - scores.median()).abs().mean()
    tolerance = _SPREAD_TOLERANCE * spread + 4 * precision * scores.abs()

    def is_reproduced(other_scores: Tensor) -> bool:
        # One image may differ, since rounding can change a rank or a sign.
        return int((~((other_scores - scores).abs() <= tolerance)).sum()) <= 1

    require(
        is_reproduced(score(images)),
        f"{description} gives the same images other scores on a second call, so it is random or "
        "stateful. Keep the model in eval mode, and draw any noise once, while fitting.",
    )
    small_batches = images.tensor_split([1, 2, 3, 4, 4 + (len(images) - 4) // 2])
    require(
        is_reproduced(score(images.roll(1, 0)).roll(-1))
        and is_reproduced(torch.cat([score(batch) for batch in small_batches if len(batch)])),
        f"{description} gives an image a score that depends on the other images in its batch, or "
        "on their order. Compute any normalisation while fitting, and keep the model in eval mode.",
    )
    require(
        hash_weights(model) == weights_hash,
        f"{description} changes the model's weights or buffers while scoring.",
    )
    if spread <= torch.finfo(torch.float32).eps * scores.abs().max():
        raise InconclusiveError(
            f"{description} has the constant score {scores[0]:.6g} on {len(images)} clean, "
            "adversarial and noise images."
        )


def check_direction(
    score: ScoreFunction, clean_images: Tensor, examples: Mapping[str, Tensor]
) -> None:
    """Raise `InputError` if no set of `examples` scores above `clean_images`, and one far below.

    Each AUROC has a standard error of about 0.07, and a useless score has 0.5.
    """
    clean_scores = score(clean_images)
    aurocs = {
        name: float((score(images)[:, None] - clean_scores).sign().mean() + 1) / 2
        for name, images in examples.items()
        if min(len(images), len(clean_images)) >= _MIN_DIRECTION_IMAGES
    }
    if aurocs and max(aurocs.values()) < 0.55 and min(aurocs.values()) < 0.25:
        figures = ", ".join(f"{auroc:.0%} on {name}" for name, auroc in aurocs.items())
        raise InconclusiveError(
            f"The detector {score.name} looks reversed: its AUROC is {figures}. A higher score "
            "must mean more suspicious, so negate it. If it is as intended, add the setting "
            "check_direction=False."
        )
