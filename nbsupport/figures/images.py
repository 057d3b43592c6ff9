"""Figures of images, as HTML that wraps at any width and takes the page's text colour.

Only perturbations are contrast-scaled, and their captions give the scale. Text is never read as
markup, whether or not the caller has escaped it, and a newline in a caption starts a new line.
"""

import base64
import html
import math
from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import NamedTuple

import jinja2
import numpy as np
import torch
from IPython.display import HTML
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from nbsupport.attacks.pixels import convert_to_pixels
from nbsupport.detectors.calibration import PREDICTED
from nbsupport.detectors.detector import Detector
from nbsupport.figures.theme import BLUE, GREEN, PINK, RED

_MAX_IMAGE_SIDE = 256
_MIN_CLASS_COUNT = 3


class Decision(NamedTuple):
    """A detector's (N,) `scores`. It flags an image whose score exceeds its `threshold`."""

    name: str
    scores: ArrayLike
    threshold: ArrayLike  # one number, or one for each image

    @classmethod
    def from_detector(cls, name: str, detector: Detector, images: Tensor) -> "Decision":
        """Score `images`, each against the threshold of its predicted class."""
        predicted = detector.compute_signals(images)[PREDICTED]
        return cls(name, detector.score(images), detector.thresholds[predicted])


def encode_data_url(image: Tensor) -> str:
    """Encode a (C, H, W) `image` in [0, 1] as a PNG data URL, subsampled if it is large."""
    stride = math.ceil(max(image.shape[1:]) / _MAX_IMAGE_SIDE)
    pixels = convert_to_pixels(image[:, ::stride, ::stride]).permute(1, 2, 0).squeeze(2)
    buffer = BytesIO()
    Image.fromarray(pixels.numpy()).save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def amplify_perturbation(perturbation: Tensor) -> Tensor:
    """Rescale each image's `perturbation` to [0, 1]: 0 maps to 0.5, and ± its L∞ norm to 1 or 0."""
    linf_norms = perturbation.abs().amax((-3, -2, -1), keepdim=True)
    return 0.5 + perturbation / (2 * linf_norms).clamp(min=1e-9)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("nbsupport.figures", "."),
    autoescape=True,
    finalize=lambda value: html.unescape(value) if type(value) is str else value,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["data_url"] = encode_data_url


def _render_figure(macro_name: str, **arguments: object) -> HTML:
    macro = getattr(_TEMPLATES.get_template("images.html.j2").module, macro_name)
    return HTML(str(macro(**arguments)))


def plot_gallery(rows: Mapping[str, Tensor], columns: Sequence[str], title: str) -> HTML:
    """Plot a grid of images. `rows` maps a row label to (len(columns), C, H, W) images."""
    stacks = list(zip(columns, zip(*rows.values(), strict=True), strict=True))
    return _render_figure("gallery", title=title, row_labels=list(rows), stacks=stacks)


def _select_classes(probabilities: Tensor) -> list[int]:
    """Return each row's top class, then the next most probable up to `_MIN_CLASS_COUNT`."""
    top_classes = list(dict.fromkeys(probabilities.argmax(1).tolist()))
    ranking = probabilities.amax(0).argsort(descending=True, stable=True).tolist()
    return list(dict.fromkeys(top_classes + ranking))[: max(_MIN_CLASS_COUNT, len(top_classes))]


def _format_comparison(score: float, threshold: float) -> str:
    """Format `score` against `threshold`, with enough digits to tell them apart."""
    digits = next((n for n in range(2, 17) if round(score, n) != round(threshold, n)), 2)
    return f"{score:z.{digits}f} {'>' if score > threshold else '≤'} {threshold:z.{digits}f}"


def _lay_out_decision(decision: Decision) -> list[dict[str, object]]:
    """Return each image's score and threshold as text, and as percentages of a shared axis."""
    values = np.stack(np.broadcast_arrays(np.asarray(decision.scores), decision.threshold), 1)
    positions = 8 + 84 * (values - values.min()) / (np.ptp(values) or 1)
    return [
        {"text": _format_comparison(*pair), "is_flagged": pair[0] > pair[1], "positions": position}
        for pair, position in zip(values.tolist(), positions.round(1).tolist(), strict=True)
    ]


def plot_attack(
    images: Tensor,
    probabilities: Mapping[str, Tensor],
    class_names: Sequence[str],
    title: str,
    *decisions: Decision,
    captions: Sequence[str] = ("clean", "attacked"),
) -> HTML:
    """Plot a clean image, its attacked version, the perturbation, and what is decided about them.

    `images` is (N, C, H, W): the clean image, the attacked one, and up to two further versions,
    with one of `captions` each. `probabilities` maps a model's name to its (N, classes) output.
    """
    perturbation = images[1] - images[0]
    colours = (BLUE, RED, GREEN, PINK)[: len(images)]
    classes = _select_classes(torch.cat([values.float() for values in probabilities.values()]))
    return _render_figure(
        "attack",
        title=title,
        versions=list(zip(captions, colours, images, strict=True)),
        perturbation=amplify_perturbation(perturbation),
        linf_levels=f"{255 * perturbation.abs().max():.3g}",
        models={
            name: [(class_names[index], (100 * values[:, index]).tolist()) for index in classes]
            for name, values in probabilities.items()
        },
        decisions=[(decision.name, _lay_out_decision(decision)) for decision in decisions],
    )
