"""The RBF support vector machine, with probabilities by Platt scaling and pairwise coupling."""

from dataclasses import replace
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from nbsupport.errors import require
from nbsupport.storage import store_as
from nbsupport.surrogates.shallow import SurrogateClassifier

MAX_CLASSES = 200  # coupling solves a system of this size for every image


def _compute_rbf_kernel(left: Tensor, right: Tensor, right_squares: Tensor, gamma: float) -> Tensor:
    """Return the matrix of exp(-gamma ‖left[i] - right[j]‖²), given each ‖right[j]‖²."""
    exponent = torch.addmm(-gamma * right_squares, left, right.T, alpha=2 * gamma)
    return exponent.sub_(gamma * left.square().sum(1, keepdim=True)).exp_()


def couple_pairwise_probabilities(pairwise: Tensor) -> Tensor:
    """Compute class probabilities p from pairwise[n, i, j] = P(i | i or j).

    By Wu, Lin and Weng (2004), p sums to 1 and minimises the sum of
    (pairwise[j, i] p[i] - pairwise[i, j] p[j])².
    """
    system = torch.diag_embed(pairwise.square().sum(1)) - pairwise * pairwise.mT
    # Adding 1 to every entry changes the objective by a constant, and makes the system invertible.
    solution = torch.linalg.solve(system + 1, torch.ones_like(pairwise[:, 0])).clamp(min=0)
    return solution / solution.sum(1, keepdim=True)


class SVMClassifier(SurrogateClassifier, tag="SupportVectors"):
    """A one-versus-one SVM with an RBF kernel."""

    support_vectors: Tensor = store_as("vectors")  # grouped by class
    support_counts: list[int] = store_as("counts")  # for each class
    weights: Tensor  # [vector, j]: its dual coefficient in the classifier of its class against j
    biases: Tensor  # [i, j], for i < j
    gamma: float
    platt_scale: float = store_as("slope", default=1.0)

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor, *, c: float, gamma: float) -> Self:
        """Fit the SVM. `gamma` multiplies scikit-learn's "scale": larger is a narrower kernel."""
        from sklearn.svm import SVC

        class_count = int(labels.max()) + 1
        require(
            class_count <= MAX_CLASSES,
            f"The SVM takes up to {MAX_CLASSES} classes, not {class_count}. Use members=['lr'].",
        )
        gamma /= features.shape[1] * float(features.var(correction=0))
        # The kernel is precomputed because libsvm's built-in one does not use BLAS.
        model = SVC(C=c, kernel="precomputed")
        kernel = _compute_rbf_kernel(features, features, features.square().sum(1), gamma)
        model.fit(kernel.numpy(), labels.numpy())
        sign = -1 if class_count == 2 else 1  # scikit-learn negates the binary decision function
        support_indices = torch.tensor(model.support_).long()
        weights = features.new_zeros(len(support_indices), class_count)
        is_other_class = torch.arange(class_count) != labels[support_indices, None]
        weights[is_other_class] = sign * torch.tensor(model.dual_coef_).T.flatten()
        biases = features.new_zeros(class_count, class_count)
        pair_indices = torch.triu_indices(class_count, class_count, 1)
        biases[*pair_indices] = sign * torch.tensor(model.intercept_)
        return cls(features[support_indices], model.n_support_.tolist(), weights, biases, gamma)

    @cached_property
    def _squared_norms(self) -> Tensor:
        return self.support_vectors.square().sum(1)

    def compute_pairwise_decisions(self, features: Tensor) -> Tensor:
        """Return decisions[n, i, j], the decision value of class i against class j for sample n."""
        kernel = _compute_rbf_kernel(
            features, self.support_vectors, self._squared_norms, self.gamma
        )
        class_blocks = zip(
            kernel.split(self.support_counts, 1),
            self.weights.split(self.support_counts),
            strict=True,
        )
        class_sums = torch.stack([block @ weights for block, weights in class_blocks], 1)
        upper_triangle = (class_sums + class_sums.mT + self.biases).triu(1)
        return upper_triangle - upper_triangle.mT

    def calibrate_probabilities(self, features: Tensor, labels: Tensor) -> Self:
        """Fit Platt's sigmoid, with one scale for all class pairs: rare classes would overfit."""
        from scipy.optimize import minimize_scalar

        decisions = self.compute_pairwise_decisions(features)[torch.arange(len(labels)), labels]
        margins = decisions[torch.arange(decisions.shape[1]) != labels[:, None]]
        smoothed_targets = torch.full_like(margins, (len(margins) + 1) / (len(margins) + 2))

        def compute_loss(scale: float) -> float:
            return float(F.binary_cross_entropy_with_logits(scale * margins, smoothed_targets))

        return replace(self, platt_scale=float(minimize_scalar(compute_loss, bounds=(0.1, 100)).x))

    def predict_proba(self, features: Tensor) -> Tensor:
        decisions = self.compute_pairwise_decisions(features)
        return couple_pairwise_probabilities((self.platt_scale * decisions).sigmoid())
