"""Sampling stratified by class, and the weights that undo it."""

from torch import Tensor

from nbsupport.data.dataset import UNLABELLED


def rank_within_class(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Count, for each of `labels`, the equal labels before it and the equal labels in all."""
    _, classes, class_sizes = labels.unique(return_inverse=True, return_counts=True)
    class_starts = class_sizes.cumsum(0) - class_sizes
    sorted_positions = classes.argsort(stable=True).argsort()
    return sorted_positions - class_starts[classes], class_sizes[classes]


def interleave_classes(indices: Tensor, labels: Tensor) -> Tensor:
    """Reorder the shuffled sample `indices` so that every prefix is stratified by class.

    The first image of every class comes first, then the second, until a class runs out. Unlabelled
    images keep their positions: they stand for many classes, and so keep their frequency.
    """
    is_labelled = labels[indices] != UNLABELLED
    labelled_indices = indices[is_labelled]
    ranks, _ = rank_within_class(labels[labelled_indices])
    return indices.masked_scatter(is_labelled, labelled_indices[ranks.argsort(stable=True)])


def compute_sampling_weights(sample_labels: Tensor, population_labels: Tensor) -> Tensor:
    """Compute each image's class frequency in the population over that in the sample.

    Returns float64 weights of the shape of `sample_labels`, with mean 1. The frequency of the
    classes that the sample lacks is divided among its other classes, in proportion.
    """
    classes, inverse, sample_sizes = sample_labels.unique(return_inverse=True, return_counts=True)
    population_sizes = (population_labels - UNLABELLED).bincount()[classes - UNLABELLED].double()
    is_labelled = classes != UNLABELLED
    labelled_count = (population_labels != UNLABELLED).sum()
    population_sizes[is_labelled] *= labelled_count / population_sizes[is_labelled].sum()
    weights = (population_sizes / sample_sizes)[inverse]
    return weights / weights.mean()
