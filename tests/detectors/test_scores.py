"""Each score is compared with its formula, SciPy, scikit-learn or ART."""

import itertools

import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial.distance import jensenshannon
from sklearn.covariance import EmpiricalCovariance

from nbsupport.detectors import (
    deviation,
    filters,
    magnet,
    mahalanobis,
    sieve,
    squeezing,
    subset_scanning,
)
from nbsupport.detectors.generative import initialise_weights
from nbsupport.detectors.pixeldefend import PixelCNN, compute_bits_per_value
from nbsupport.models.network import Network
from nbsupport.seeding import use_seed
from tests.oracles import build_art_subset_scanner

COLOUR_IMAGES = torch.rand(2, 3, 9, 11, generator=torch.Generator().manual_seed(0))


def compute_default_score(scorer, network, images):
    rule = scorer.list_candidate_rules()[0]
    return rule.score(scorer.compute_signals_batched(network, images, rule.signals), {})


def test_surrogate_measures_match_closed_forms():
    cnn = torch.tensor([[0.7, 0.2, 0.1], [1, 0, 0]], dtype=torch.float64)
    surrogate = torch.tensor([[0.3, 0.6, 0.1], [1, 1e-30, 0]], dtype=torch.float64)
    assert deviation.compute_distance_deviation(cnn, surrogate).tolist() == pytest.approx([0.8, 0])
    assert deviation.compute_prediction_deviation(cnn, surrogate).tolist() == pytest.approx(
        [1.7, 0]
    )
    assert deviation.compute_confidence_drop(cnn, surrogate).tolist() == pytest.approx(
        [0.4, 1e-30], abs=0, rel=1e-9
    )


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_median_filter_matches_scipy(size):
    expected = ndimage.median_filter(COLOUR_IMAGES.numpy(), (1, 1, size, size))
    assert np.array_equal(filters.apply_median_filter(COLOUR_IMAGES, size), expected)


@pytest.mark.parametrize(("size", "sigma"), [(3, 0.8), (5, 1.1)])
def test_gaussian_filter_matches_scipy(size, sigma):
    expected = ndimage.gaussian_filter(COLOUR_IMAGES.numpy(), sigma, radius=size // 2, axes=(2, 3))
    np.testing.assert_allclose(
        filters.apply_gaussian_filter(COLOUR_IMAGES, size), expected, atol=1e-6
    )


def test_non_local_means_matches_definition():
    padded = np.pad(COLOUR_IMAGES[0].numpy(), ((0, 0), (7, 7), (7, 7)), "symmetric")
    for y, x in ((0, 0), (4, 9)):
        patches = np.array(
            [padded[:, y + i : y + i + 3, x + j : x + j + 3] for i, j in np.ndindex(13, 13)]
        )
        weights = np.exp(-np.square(255 * (patches - patches[84]) / 60).mean((1, 2, 3)))
        expected = weights @ patches[:, :, 1, 1] / weights.sum()
        np.testing.assert_allclose(
            filters.apply_non_local_means(COLOUR_IMAGES, 60)[0, :, y, x], expected, atol=1e-5
        )


@torch.no_grad()
def test_squeezing_and_sieve_match_formulas(study, model, correct):
    images, network = correct[0], study.cnn.network
    p = model(images).softmax(1)
    changes = [
        (p - model(x).softmax(1)).abs()
        for x in (
            images.round(),
            filters.apply_median_filter(images, 2),
            filters.apply_median_filter(images, 5),
        )
    ]
    score = compute_default_score(squeezing.fit(network, images, images), network, images)
    np.testing.assert_allclose(score, changes[0].sum(1).maximum(changes[1].sum(1)), atol=1e-4)
    score = compute_default_score(sieve.fit("median", network, images, images), network, images)
    np.testing.assert_allclose(score, changes[2][range(16), p.argmax(1)], atol=1e-4)


def test_magnet_reconstructs_images_and_divergence_matches_scipy(study, model, correct):
    images, network = correct[0], study.cnn.network
    with use_seed(0):
        scorer = magnet.fit(network, study.cnn.images("training"), images, steps=300)
    names = ["magnet/0.1/error", "magnet/0.1/divergence-10"]
    error, divergence, _ = scorer.compute_signals_batched(network, images, names).values()
    assert error.mean() < images.var() / 8
    p, q = (
        (model(x).detach().double() / 10).softmax(1)
        for x in (images, scorer.autoencoders["0.1"](images))
    )
    np.testing.assert_allclose(divergence, jensenshannon(p, q, axis=1) ** 2, rtol=1e-2)


@pytest.mark.parametrize("colour_count", [1, 3])
def test_pixelcnn_is_causal(colour_count):
    with use_seed(0):
        model, image = (
            initialise_weights(PixelCNN(colour_count, 24, 2)),
            torch.rand(1, 4, 5, colour_count),
        )

    def compute_subpixel_logits(x):
        return model(x.permute(0, 3, 1, 2))[..., 7].flatten()

    dependencies = (
        torch.autograd.functional.jacobian(compute_subpixel_logits, image).flatten(1) != 0
    )
    assert not dependencies.triu().any()
    assert (
        dependencies.diagonal(-1).sum() >= len(dependencies) - 4
    )  # all but a row's first depend on the previous


def test_pixelcnn_probabilities_sum_to_one():
    images = torch.tensor(list(itertools.product(range(256), repeat=2))).view(-1, 1, 1, 2) / 255
    with torch.no_grad():
        bits = compute_bits_per_value(initialise_weights(PixelCNN(1, 3, 1)), images)
    assert float((2 ** (-2 * bits.double())).sum()) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("layer_index", [0, -1])
def test_subset_scanning_matches_art(layer_index, study, model):
    network, background, images = (
        study.cnn.network,
        study.cnn.images("validation"),
        study.cnn.images("rest"),
    )
    layer = network.select_default_layers()[layer_index]
    scores = compute_default_score(
        subset_scanning.fit(network, images, background, layer=layer), network, images
    )
    np.testing.assert_allclose(
        scores, build_art_subset_scanner(model, layer, background)(images), rtol=5e-3
    )


def test_mahalanobis_matches_scikit_learn(linear):
    training, test_images = torch.rand(2, 500, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    network = Network(linear[0], test_images)
    x, labels = training.flatten(1).numpy(), network.predict(training).numpy()
    means = np.array([x[labels == label].mean(0) for label in range(4)])
    oracle = EmpiricalCovariance(assume_centered=True).fit(x - means[labels])
    expected = np.min(
        [oracle.mahalanobis(test_images.flatten(1).numpy() - mean) for mean in means], axis=0
    )
    scores = compute_default_score(
        mahalanobis.fit(network, training, test_images), network, test_images
    )
    np.testing.assert_allclose(scores**2, expected, rtol=1e-3)
