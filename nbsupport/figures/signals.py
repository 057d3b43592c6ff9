"""The figure of what each signal of a fusion responds to."""

from functools import partial

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from IPython.display import HTML
from torch import Tensor

from nbsupport.attacks.pixels import compute_linf_levels
from nbsupport.detectors.batch import ImageBatch
from nbsupport.detectors.calibration import Rule
from nbsupport.detectors.detector import Detector
from nbsupport.evaluation.judge import Judge
from nbsupport.figures.images import amplify_perturbation, plot_gallery


def select_signal_examples(judge: Judge, fusion: Rule) -> pd.DataFrame:
    """Return, for each signal, the successful test row where it exceeds the other signals most.

    `example_index` is the row's index among the examples of its `attack`. Without a successful
    attack, the table is empty.
    """
    test = judge.test
    rows = test.rows.assign(example_index=test.rows.groupby("attack").cumcount())
    rows = rows[test.is_successful]
    if rows.empty:
        return rows
    scores = fusion.normalise_member_scores(test.signals, judge.validation_signals)[:, rows.index]
    others = [np.delete(scores, index, 0).max(0) for index in range(len(scores))]
    # Above this limit -log p is extrapolated, which would favour the crudest perturbations.
    limit = np.log(len(judge.validation_signals[fusion.signals[0]]))
    return rows.iloc[(scores.clip(max=limit) - others).argmax(1)]


def _compute_saliency(detector: Detector, name: str, image: Tensor) -> Tensor:
    """Return the gradient magnitude (1, H, W) of the signal `name` at `image`, scaled to [0, 1]."""
    batch = ImageBatch(detector.network, image[None].clone().requires_grad_())
    signal = detector.scorer.stack_signals(batch, [name]).sum()
    magnitude = torch.autograd.grad(signal, batch.images)[0].abs().mean(1)
    smoothed = F.avg_pool2d(magnitude, 3, 1, 1)  # single pixels' gradients look like noise
    return smoothed / smoothed.max().clamp(min=1e-30)


def plot_signal_examples(
    detector: Detector, fusion: Rule, clean: Tensor, attacked: Tensor, rows: pd.DataFrame
) -> HTML:
    """Plot one attack for each signal: the images of `rows`, from `select_signal_examples`."""
    reference = detector.validation_signals
    clean_p, attacked_p = (
        np.exp(-fusion.normalise_member_scores(detector.compute_signals(images), reference))
        for images in (clean, attacked)
    )
    levels = compute_linf_levels(clean, attacked)
    captions = [
        f"{name.rpartition('/')[2]}\n{rows.attack.iloc[index]}\n±{levels[index]:.0f}/255\n"
        f"{clean_p[index, index]:.2f} → {attacked_p[index, index]:.1g}"
        for index, name in enumerate(fusion.signals)
    ]
    saliency = map(partial(_compute_saliency, detector), fusion.signals, attacked)
    gallery_rows = {
        "clean": clean,
        "attacked": attacked,
        "perturbation": amplify_perturbation(attacked - clean),
        "gradient": torch.stack(list(saliency)),
    }
    return plot_gallery(gallery_rows, captions, "An attack that each signal detects best")
