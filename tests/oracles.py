"""Reference results from ART, for tests and benchmarks."""

import copy

import numpy as np
from torch import nn


def build_art_subset_scanner(model, layer, background):
    """Return a function that computes ART's score on the input of `layer` of an nn.Sequential."""
    from art.defences.detector.evasion import SubsetScanningDetector
    from art.defences.detector.evasion.subsetscanning.scanner import Scanner
    from art.estimators.classification import PyTorchClassifier

    class_count = model(background[:1]).shape[1]
    shape = tuple(background.shape[1:])
    estimator = PyTorchClassifier(
        copy.deepcopy(model), nn.CrossEntropyLoss(), shape, class_count, device_type="cpu"
    )
    detector = SubsetScanningDetector(estimator, background.numpy(), int(layer) - 1, verbose=False)

    def compute_scores(images):
        # Equivalent to `detect`, without the final thresholding.
        p_value_ranges = detector._calculate_pvalue_ranges(images.numpy())
        return np.array([Scanner.fgss_individ_for_nets(row)[0] for row in p_value_ranges])

    return compute_scores
