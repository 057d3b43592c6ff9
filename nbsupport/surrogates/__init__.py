"""Shallow surrogate classifiers, fitted to the CNN's predictions."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from nbsupport.errors import get_choice, require
from nbsupport.models.network import Network
from nbsupport.storage import Stored, store_as
from nbsupport.surrogates.features import Features, compute_logits_and_activations
from nbsupport.surrogates.shallow import (
    DecisionTree,
    LogisticClassifier,
    NaiveBayes,
    NearestNeighbours,
    SurrogateClassifier,
)
from nbsupport.surrogates.svm import SVMClassifier

Grid = Mapping[str, Sequence[Any]]

SURROGATE_MODELS: dict[str, tuple[type[SurrogateClassifier], Grid]] = {
    "knn": (NearestNeighbours, {"neighbours": [3, 5, 9, 15]}),
    "tree": (DecisionTree, {"leaf_size": [3, 10, 30]}),
    "bayes": (NaiveBayes, {"smoothing": [1e-4, 1e-3, 1e-2, 1e-1, 1.0]}),
    "lr": (LogisticClassifier, {"c": [0.01, 0.1, 1.0]}),
    "svm": (SVMClassifier, {"c": [1.0, 10.0], "gamma": [0.5, 1.0, 2.0]}),
}
MAX_IMAGES = 20_000  # the SVM's kernel matrix is then 3.2 GB


class SurrogateEnsemble(Stored, tag="Panel"):
    """The fitted surrogate classifiers of one feature space."""

    features: Features
    models: dict[str, SurrogateClassifier]
    settings: dict[str, dict[str, Any]]  # the selected hyperparameters of each model
    # The sorted class indices that the CNN predicted on the training images.
    predicted_classes: Tensor = store_as("known")
    class_count: int = store_as("classes")
    search: pd.DataFrame | None  # the grid search's results, one row for each grid point

    def get_best_parameter_grids(self) -> dict[str, Grid]:
        """Return one-point grids of the selected hyperparameters, for refitting on other images."""
        return {
            member: {key: [value] for key, value in parameters.items()}
            for member, parameters in self.settings.items()
        }

    def predict_proba(self, member: str, features: Tensor) -> Tensor:
        """Return the (N, class_count) probabilities of `member`; 0 outside `predicted_classes`."""
        probabilities = self.models[member].predict_proba(features)
        zeros = probabilities.new_zeros(len(probabilities), self.class_count)
        return zeros.index_copy(1, self.predicted_classes, probabilities)


def fit_surrogates(
    network: Network,
    training: Tensor,
    validation: Tensor,
    space: str,
    members: Sequence[str] = tuple(SURROGATE_MODELS),
    grids: Mapping[str, Grid] | None = None,
) -> SurrogateEnsemble:
    """Fit `members` to the CNN's predictions on the `training` images, in the feature `space`.

    A grid search selects the hyperparameters with the highest agreement with the CNN on the
    `validation` images. `grids` overrides axes of the default grids in `SURROGATE_MODELS`.
    """
    from sklearn.model_selection import ParameterGrid

    require(
        len(training) <= MAX_IMAGES,
        f"Surrogates are fitted on at most {MAX_IMAGES} training images, got {len(training)}.",
    )
    logits, activations = compute_logits_and_activations(network, training)
    features = Features.fit(space, training, activations)
    training_features = features(training, activations)
    predicted_classes, training_labels = logits.argmax(1).unique(return_inverse=True)
    require(
        len(predicted_classes) > 1,
        f"The model predicts class {int(predicted_classes[0])} for all {len(training)} training "
        "images, but a surrogate needs at least 2 classes. Check the model's weights, and that it "
        "expects images in [0, 1].",
    )
    logits, activations = compute_logits_and_activations(network, validation)
    validation_features, cnn_predictions = features(validation, activations), logits.argmax(1)
    has_seen_class = torch.isin(cnn_predictions, predicted_classes)
    calibration_features = validation_features[has_seen_class]
    calibration_labels = torch.searchsorted(predicted_classes, cnn_predictions[has_seen_class])
    models, best_parameters, search_rows = {}, {}, []
    for member in members:
        model_type, default_grid = get_choice(SURROGATE_MODELS, member, "surrogate")
        best_agreement = -1.0
        for parameters in ParameterGrid({**default_grid, **(grids or {}).get(member, {})}):
            start_time = time.perf_counter()
            model = model_type.fit(training_features, training_labels, **parameters)
            # With many classes and few images, the two splits may have no class in common.
            if has_seen_class.any():
                model = model.calibrate_probabilities(calibration_features, calibration_labels)
            predictions = predicted_classes[model.predict_proba(validation_features).argmax(1)]
            agreement = 100 * float((predictions == cnn_predictions).double().mean())
            if agreement > best_agreement:
                best_agreement = agreement
                models[member], best_parameters[member] = model, parameters
            description = ", ".join(f"{key}={value:g}" for key, value in parameters.items())
            seconds = time.perf_counter() - start_time
            search_rows.append((space, member, description, agreement, seconds))
    columns = ["space", "surrogate", "settings", "agreement", "seconds"]
    search = pd.DataFrame(search_rows, columns=columns)
    return SurrogateEnsemble(
        features, models, best_parameters, predicted_classes, network.class_count, search
    )
