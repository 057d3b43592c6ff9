"""The k-NN, decision tree, naive Bayes and logistic regression surrogates.

They are fitted with scikit-learn and evaluated from its arrays in torch. All take (N, features)
float64 features and contiguous labels that start at 0. scikit-learn takes a second to import and
inference does not need it, so each `fit` imports its estimator lazily.
"""

from functools import cached_property
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from nbsupport.storage import Stored, store_as


class SurrogateClassifier(Stored):
    """Base class of the surrogates."""

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor, *args: Any, **settings: Any) -> Self:
        """Return a model fitted to `features` and `labels`, with hyperparameters `settings`."""
        raise NotImplementedError

    def calibrate_probabilities(self, features: Tensor, labels: Tensor) -> Self:
        """Return the model calibrated on held-out data. By default it is unchanged."""
        return self

    def predict_proba(self, features: Tensor) -> Tensor:
        """Return the (N, classes) class probabilities of `features`."""
        raise NotImplementedError


class NearestNeighbours(SurrogateClassifier):
    """k-nearest neighbours, with votes weighted by inverse distance."""

    training_features: Tensor = store_as("points")
    labels: Tensor
    neighbour_count: int = store_as("neighbours")

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor, *, neighbours: int) -> Self:
        return cls(features, labels, min(neighbours, len(features)))

    @cached_property
    def _squared_norms(self) -> Tensor:
        return self.training_features.square().sum(1)

    def predict_proba(self, features: Tensor) -> Tensor:
        # The squared distances less a constant rank the points, so only k need a gradient.
        ranks = torch.addmm(
            self._squared_norms, features.detach(), self.training_features.T, alpha=-2
        )
        indices = ranks.topk(self.neighbour_count, largest=False).indices
        distances = (features[:, None] - self.training_features[indices]).norm(dim=2)
        votes = features.new_zeros(len(features), int(self.labels.max()) + 1)
        votes = votes.scatter_add(1, self.labels[indices], 1 / distances.clamp(min=1e-5))
        return votes / votes.sum(1, keepdim=True)


class DecisionTree(SurrogateClassifier, tag="Tree"):
    """A decision tree with at least `leaf_size` images in each leaf.

    An unpruned tree always outputs probability 1, so its detector would flag 0% or 100%.
    """

    feature_indices: Tensor = store_as("feature")  # the feature that each node tests
    thresholds: Tensor = store_as("threshold")
    children: Tensor  # (2, nodes): the left and right child indices, negative at a leaf
    class_probabilities: Tensor = store_as("shares")

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor, *, leaf_size: int) -> Self:
        from sklearn.tree import DecisionTreeClassifier

        model = DecisionTreeClassifier(min_samples_leaf=leaf_size, random_state=0)
        tree = model.fit(features.numpy(), labels.numpy()).tree_
        children = torch.stack(
            [torch.tensor(tree.children_left), torch.tensor(tree.children_right)]
        )
        feature_indices = torch.tensor(tree.feature).clamp(min=0)
        thresholds, probabilities = torch.tensor(tree.threshold), torch.tensor(tree.value[:, 0])
        return cls(feature_indices, thresholds, children, probabilities)

    def predict_proba(self, features: Tensor) -> Tensor:
        features = features.float()  # scikit-learn compares them in float32
        nodes = torch.zeros(len(features), dtype=torch.long)
        while (self.children[0, nodes] >= 0).any():
            values = features.gather(1, self.feature_indices[nodes, None])[:, 0]
            is_right_branch = values > self.thresholds[nodes]
            children = self.children[is_right_branch.long(), nodes]
            nodes = torch.where(children < 0, nodes, children)
        return self.class_probabilities[nodes]


class NaiveBayes(SurrogateClassifier):
    """Gaussian naive Bayes; `smoothing` is scikit-learn's `var_smoothing`."""

    means: Tensor
    variances: Tensor
    priors: Tensor

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor, *, smoothing: float) -> Self:
        from sklearn.naive_bayes import GaussianNB

        model = GaussianNB(var_smoothing=smoothing).fit(features.numpy(), labels.numpy())
        return cls(*map(torch.tensor, (model.theta_, model.var_, model.class_prior_)))

    def predict_proba(self, features: Tensor) -> Tensor:
        scaled_means = self.means / self.variances
        constant = (self.means * scaled_means + self.variances.log()).sum(1)
        quadratic = (
            features.square() @ self.variances.reciprocal().T - 2 * features @ scaled_means.T
        )
        return (self.priors.log() - (quadratic + constant) / 2).softmax(1)


class LogisticClassifier(SurrogateClassifier, tag="Logistic"):
    """Multinomial logistic regression; `c` is the inverse regularisation strength."""

    weights: Tensor
    biases: Tensor

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor, *, c: float) -> Self:
        from sklearn.linear_model import LogisticRegression

        # Centring changes only the biases, and lets L-BFGS converge in far fewer steps.
        mean = features.mean(0)
        model = LogisticRegression(C=c, max_iter=1000).fit(
            (features - mean).numpy(), labels.numpy()
        )
        weights = torch.tensor(model.coef_)
        biases = torch.tensor(model.intercept_) - weights @ mean
        if len(weights) == 1:  # for two classes, scikit-learn stores only the logit of class 1
            return cls(F.pad(weights, (0, 0, 1, 0)), F.pad(biases, (1, 0)))
        return cls(weights, biases)

    def predict_proba(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weights, self.biases).softmax(1)
