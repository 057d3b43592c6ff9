"""The sample of images that a page holds. Its size is bounded, whatever the run's."""

import base64
import math
from collections.abc import Sequence
from io import BytesIO
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from torch import Tensor

from nbsupport.attacks.pixels import compute_linf_levels, convert_to_pixels
from nbsupport.explorer.run_data import ADAPTIVE_ATTACK, RunData
from nbsupport.figures.images import amplify_perturbation, encode_data_url
from nbsupport.surrogates.features import compute_logits_and_activations

MAX_IMAGE_COUNT, MAX_TOTAL_BYTES = 640, 1_000_000
MAX_LOSSLESS_SIDE, THUMBNAIL_SIDE, THUMBNAIL_BYTES = 48, 112, 4000


def count_affordable_images(image_shape: Sequence[int]) -> int:
    """Return how many images fit into `MAX_TOTAL_BYTES`, with their sources and perturbations."""
    is_lossless = max(image_shape[1:]) <= MAX_LOSSLESS_SIDE
    card_bytes = 2 * math.prod(image_shape) if is_lossless else 3 * THUMBNAIL_BYTES
    return min(MAX_IMAGE_COUNT, MAX_TOTAL_BYTES // card_bytes)


def sample_evenly(strata: pd.DataFrame, count: int, seed: int) -> np.ndarray:
    """Return up to `count` values of the index of `strata`, at random, from each stratum in turn.

    The strata are the values of the first column. Within one, the second column takes turns too.
    """
    outer, inner = strata.columns
    shuffled = strata.sample(frac=1, random_state=seed)
    for keys in ([outer, inner], [outer]):
        shuffled = shuffled.iloc[shuffled.groupby(keys).cumcount().argsort(kind="stable")]
    return shuffled.index[:count].to_numpy()


def encode_image(image: Tensor, resampling: int = Image.Resampling.LANCZOS) -> str:
    """Return a data URL: of the exact pixels if `image` is small, and else of a JPEG thumbnail."""
    if max(image.shape[1:]) <= MAX_LOSSLESS_SIDE:
        return encode_data_url(image)
    thumbnail = Image.fromarray(convert_to_pixels(image).permute(1, 2, 0).squeeze(2).numpy())
    thumbnail.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling(resampling), None)
    thumbnail.save(buffer := BytesIO(), "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def encode_attack(source: Tensor, image: Tensor) -> dict[str, Any]:
    """Return the URLs of `image` and of its perturbation, and its L∞ norm in steps of 1/255."""
    if not (levels := int(compute_linf_levels(source[None], image[None]))):
        return {}
    # Averaging would turn a perturbation grey.
    perturbation = encode_image(amplify_perturbation(image - source), Image.Resampling.NEAREST)
    return {"attacked": encode_image(image), "perturbation": perturbation, "levels": levels}


def list_top_classes(probabilities: Tensor, count: int) -> list[list[tuple[int, int]]]:
    """Return each image's `count` most probable class indices, each with its percentage."""
    values, indices = probabilities.topk(count)
    percentages = (100 * values).round().long().tolist()
    return [list(zip(*row, strict=True)) for row in zip(indices.tolist(), percentages, strict=True)]


def describe_images(run: RunData, indices: np.ndarray, spaces: Sequence[str]) -> dict[str, Any]:
    """Return a card for each row at `indices`, and the surrogates' predictions in `spaces`."""
    rows = run.rows.iloc[indices]
    sources, images = run.load_images(indices)
    logits, activations = compute_logits_and_activations(run.study.cnn.network, images)
    cards = [
        {
            "attack": row.attack,
            "against": row.family if row.attack == ADAPTIVE_ATTACK else None,
            "outcome": row.outcome,
            "label": row.label,
            "source": row.source,
            "topClasses": top_classes,
        }
        | encode_attack(source, image)
        for row, source, image, top_classes in zip(
            rows.itertuples(), sources, images, list_top_classes(logits.softmax(1), 2), strict=True
        )
    ]
    predictions = {}
    for space in spaces:
        ensemble = run.study.fitting.get_surrogates(space)
        features = ensemble.features(images, activations)
        predictions[space] = {
            name: list_top_classes(ensemble.predict_proba(name, features), 1)
            for name in run.surrogates
        }
    unique_sources = dict(zip(rows.source, sources, strict=True))
    return {
        "cards": cards,
        "sources": {index: encode_image(image) for index, image in unique_sources.items()},
        "predictions": predictions,
    }
