"""Fitting and scoring all five surrogates, against scikit-learn with the same grids."""

import warnings
from functools import partial

import numpy as np
import torch
from skimage.feature import hog
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from nbsupport.surrogates import SURROGATE_MODELS, fit_surrogates
from nbsupport.surrogates.features import compute_logits_and_activations
from tests.benchmarks.timing import time_functions

# Each surrogate's estimator, and the estimator's name for each of our hyperparameters.
BASELINE_ESTIMATORS = {
    "knn": (KNeighborsClassifier(weights="distance"), {"neighbours": "n_neighbors"}),
    "tree": (DecisionTreeClassifier(random_state=0), {"leaf_size": "min_samples_leaf"}),
    "bayes": (GaussianNB(), {"smoothing": "var_smoothing"}),
    "lr": (LogisticRegression(max_iter=1000), {"c": "C"}),
    "svm": (SVC(random_state=0), {"c": "C", "gamma": "gamma"}),
}


def _predict_with_nbsupport(network, splits, space):
    """Fit on the training and validation `splits`; return each surrogate's test predictions."""
    training, validation, test = splits
    ensemble = fit_surrogates(network, training, validation, space)
    _, activations = compute_logits_and_activations(network, test)
    batches = ensemble.features(test, activations).split(256)
    return [
        torch.cat([ensemble.predict_proba(member, batch) for batch in batches]).argmax(1).numpy()
        for member in SURROGATE_MODELS
    ]


def _extract_baseline_features(splits, activations, space):
    """Return the features of each of `splits`, computed with scikit-image or scikit-learn."""
    if space == "hog":
        return [
            np.array([hog(image[0].numpy(), 8, (4, 4), (1, 1)) for image in images])
            for images in splits
        ]
    if space == "raw":
        return [images.flatten(1).numpy() for images in splits]
    reduction = make_pipeline(StandardScaler(), PCA(int(space[3:]))).fit(activations[0])
    return [reduction.transform(values) for values in activations]


def _predict_with_scikit_learn(network, splits, space):
    """Do the same as `_predict_with_nbsupport`, with `GridSearchCV` and its estimators."""
    logits, activations = zip(
        *(compute_logits_and_activations(network, images) for images in splits), strict=True
    )
    training, validation, test = _extract_baseline_features(splits, activations, space)
    training_labels, validation_labels, _ = (values.argmax(1).numpy() for values in logits)
    folds, predictions = PredefinedSplit([-1] * len(training) + [0] * len(validation)), []
    for member, (model, names) in BASELINE_ESTIMATORS.items():
        grid = {names[key]: values for key, values in SURROGATE_MODELS[member][1].items()}
        if member == "svm":
            grid["gamma"] = [
                gamma / (training.shape[1] * training.var()) for gamma in grid["gamma"]
            ]
        search = GridSearchCV(model, grid, cv=folds, refit=False).fit(
            np.concatenate([training, validation]),
            np.concatenate([training_labels, validation_labels]),
        )
        parameters = search.best_params_ | ({"probability": True} if member == "svm" else {})
        with warnings.catch_warnings(action="ignore"):  # `probability` is deprecated
            fitted = type(model)(**model.get_params() | parameters).fit(training, training_labels)
        predictions.append(fitted.classes_[fitted.predict_proba(test).argmax(1)])
    return predictions


def benchmark_surrogates(study, image_count):
    """Time fitting on 2,000 images and scoring 7,000: a run also scores more than it fits on."""
    cnn, total_seconds = study.cnn, np.zeros(2)
    images = cnn.images("training", 9000)
    splits = images[:2000], cnn.images("validation"), images[2000:]
    for space in ("raw", "hog", "pca64"):
        (predictions, seconds), (baseline_predictions, baseline_seconds) = time_functions(
            partial(_predict_with_nbsupport, cnn.network, splits, space),
            partial(_predict_with_scikit_learn, cnn.network, splits, space),
            budget_seconds=0,
        )
        total_seconds += seconds, baseline_seconds
        agreements = {
            name: 100 * np.mean(actual == expected)
            for name, actual, expected in zip(
                SURROGATE_MODELS, predictions, baseline_predictions, strict=True
            )
        }
        yield {
            "space": space,
            "seconds": seconds,
            "speed_up": baseline_seconds / seconds,
        } | agreements
    yield {
        "space": "all",
        "seconds": total_seconds[0],
        "speed_up": total_seconds[1] / total_seconds[0],
    }
