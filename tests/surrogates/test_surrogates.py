"""Tests of the surrogates and their features, with scikit-learn and scikit-image as oracles."""

import numpy as np
import pytest
import torch
from skimage.feature import hog as skimage_hog
from sklearn.datasets import make_blobs
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from nbsupport.models.network import Network
from nbsupport.surrogates import SURROGATE_MODELS, fit_surrogates
from nbsupport.surrogates.features import Features, compute_hog
from nbsupport.surrogates.svm import SVMClassifier, couple_pairwise_probabilities


@pytest.fixture(params=[2, 5])
def blobs(request):
    """Training features and labels, then test features and labels, of overlapping clusters."""
    features, labels = map(
        torch.tensor, make_blobs(600, 6, centers=request.param, cluster_std=8, random_state=0)
    )
    return features[:300], labels[:300], features[300:], labels[300:]


@pytest.mark.parametrize(
    ("name", "settings", "oracle"),
    [
        ("knn", {"neighbours": 5}, KNeighborsClassifier(5, weights="distance")),
        ("tree", {"leaf_size": 4}, DecisionTreeClassifier(min_samples_leaf=4, random_state=0)),
        ("bayes", {"smoothing": 0.01}, GaussianNB(var_smoothing=0.01)),
        ("lr", {"c": 0.1}, LogisticRegression(C=0.1, tol=1e-10, max_iter=5000)),
    ],
)
def test_predict_proba_matches_scikit_learn(name, settings, oracle, blobs):
    features, labels, test_features, _ = blobs
    actual = (
        SURROGATE_MODELS[name][0].fit(features, labels, **settings).predict_proba(test_features)
    )
    expected = oracle.fit(features.numpy(), labels.numpy()).predict_proba(test_features.numpy())
    np.testing.assert_allclose(actual, expected, atol=3e-3 if name == "lr" else 1e-9)


def test_svm_pairwise_decisions_match_scikit_learn(blobs):
    features, labels, test_features, test_labels = blobs
    svm = SVMClassifier.fit(features, labels, c=10, gamma=1).calibrate_probabilities(
        test_features, test_labels
    )
    oracle = SVC(C=10, gamma="scale", decision_function_shape="ovo").fit(
        features.numpy(), labels.numpy()
    )
    class_count = len(oracle.classes_)
    decisions = svm.compute_pairwise_decisions(test_features)[
        :, *torch.triu_indices(class_count, class_count, 1)
    ]
    expected = oracle.decision_function(test_features.numpy()).reshape(decisions.shape)
    np.testing.assert_allclose(decisions, -expected if class_count == 2 else expected, atol=1e-2)
    confidence, predictions = svm.predict_proba(test_features).max(1)
    assert np.mean(predictions.numpy() == oracle.predict(test_features.numpy())) > 0.93
    assert abs(confidence.mean() - (predictions == test_labels).double().mean()) <= 0.06


def test_coupling_inverts_consistent_pairwise_probabilities():
    logits = 4 * torch.randn(50, 7, generator=torch.Generator().manual_seed(0))
    expected = logits.double().softmax(1)
    pairwise = expected[:, :, None] / (expected[:, :, None] + expected[:, None])
    assert torch.allclose(couple_pairwise_probabilities(pairwise), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("shape", "settings", "feature_count"),
    [
        ((1, 28, 28), (8, 4, 1), 392),
        ((3, 32, 32), (9, 8, 3), 324),
        ((3, 14, 21), (8, 4, 1), 120),
        ((3, 40, 33), (9, 8, 3), 486),
    ],
)
def test_hog_matches_scikit_image(shape, settings, feature_count):
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(3, *shape, generator=generator).double()
    images[0] = images[0, :1].round()  # constant regions and exact diagonals
    bin_count, cell_size, block_size = settings
    expected = [
        skimage_hog(
            image.numpy(),
            bin_count,
            (cell_size, cell_size),
            (block_size, block_size),
            channel_axis=0,
        )
        for image in images
    ]
    assert compute_hog(images).shape == (3, feature_count)
    np.testing.assert_allclose(compute_hog(images), expected, atol=1e-6)


def test_pca_matches_scikit_learn_and_caps_component_count(blobs):
    features, _, test_features, _ = blobs
    expected = (
        make_pipeline(StandardScaler(), PCA(4))
        .fit(features.numpy())
        .transform(test_features.numpy())
    )
    np.testing.assert_allclose(
        Features.fit("pca4", features, features)(test_features, test_features), expected, atol=1e-9
    )
    assert Features.fit("pca64", features, features)(test_features, test_features).shape == (300, 6)


def test_ensemble_keeps_zero_column_for_unpredicted_class(linear):
    model, images, _ = linear
    model[1].bias = torch.nn.Parameter(torch.tensor([0, -1000.0, 0, 0]))
    training, validation = torch.rand(2, 200, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    ensemble = fit_surrogates(Network(model, images), training, validation, "raw")
    for member, rows in ensemble.search.groupby("surrogate"):
        probabilities = ensemble.predict_proba(member, validation.flatten(1).double())
        assert probabilities.shape == (200, 4)
        assert (probabilities[:, 1] == 0).all()
        assert torch.allclose(probabilities.sum(1), torch.ones(200).double())
        agreement = 100 * (probabilities.argmax(1) == model(validation).argmax(1)).double().mean()
        assert agreement == pytest.approx(rows.agreement.max())


@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_fit_surrogates_accepts_one_image_per_class():
    images = torch.eye(36).view(36, 1, 6, 6)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(36, 36, bias=False))
    model[1].weight.data = 2 * torch.eye(36)
    ensemble = fit_surrogates(Network(model, images), images[:24], images[24:], "raw")
    for member in ensemble.models:
        probabilities = ensemble.predict_proba(member, images.flatten(1).double())
        assert probabilities.sum(1).tolist() == pytest.approx([1] * 36)
