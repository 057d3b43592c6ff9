"""Subset Scanning against ART's implementation."""

from functools import partial

import numpy as np
import torch

from nbsupport.detectors import subset_scanning
from tests.benchmarks.timing import time_functions
from tests.oracles import build_art_subset_scanner


def benchmark_subset_scanning(study, image_count):
    """Time scoring at a wide layer and a narrow one, for three batch sizes."""
    cnn = study.cnn
    background = cnn.images("validation", 1000)
    for layer in cnn.network.select_default_layers(2):
        scorer = subset_scanning.fit(cnn.network, background, background, layer=layer)
        scanner = build_art_subset_scanner(cnn.model, layer, background)
        for images in (cnn.images("calibration", size) for size in (1, 16, 8 * image_count)):
            compute_signals = partial(
                scorer.compute_signals_batched, cnn.network, images, scorer.list_signal_names()
            )
            get_activations = partial(cnn.network.get_activations, images, [layer], torch.flatten)
            (signals, seconds), (art_scores, art_seconds), (_, forward_seconds) = time_functions(
                compute_signals, partial(scanner, images), get_activations
            )
            scores = signals[scorer.list_signal_names()[0]]
            yield {
                "units": len(scorer.backgrounds[layer]),
                "images": len(images),
                "speed_up": art_seconds / seconds,
                "speed_up_upper_bound": art_seconds / forward_seconds,
                "seconds": seconds,
                "art_seconds": art_seconds,
                "max_relative_difference": np.abs(scores / art_scores - 1).max(),
            }
