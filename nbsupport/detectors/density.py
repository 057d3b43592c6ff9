"""Class-conditional Gaussian models of clean images' features."""

from typing import Self

import torch
from torch import Tensor

from nbsupport.storage import Stored, store_as

_PSEUDOCOUNT = 5


def compute_class_means(features: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return the (class_count, D) means of `features` (N, D), shrunk toward the overall mean.

    The shrinkage gives a usable mean to a class that is rare or absent in `labels`.
    """
    sums = features.new_zeros(class_count, features.shape[1]).index_add(0, labels, features)
    counts = labels.bincount(minlength=class_count)[:, None]
    return (sums + _PSEUDOCOUNT * features.mean(0)) / (counts + _PSEUDOCOUNT)


class ClassGaussians(Stored, tag="Gaussians"):
    """One Gaussian for each class, with a tied covariance."""

    means: Tensor = store_as("centres")
    whitening_matrix: Tensor = store_as("whitener")

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor, class_count: int) -> Self:
        """Estimate the means and a regularised covariance from `features` (N, D)."""
        means = compute_class_means(features.double(), labels, class_count)
        residuals = features - means[labels]
        scales = residuals.std(0)
        scales += 0.01 * scales.mean() + 1e-12  # dead units have zero variance
        variances, eigenvectors = torch.linalg.eigh(torch.atleast_2d((residuals / scales).T.cov()))
        # When N is not much larger than D, the small eigenvalues are mostly sampling noise.
        ridge = 1e-3 + min(features.shape[1] / len(features), 1) ** 3
        whitening_matrix = eigenvectors / (variances.clamp(min=0) + ridge).sqrt() / scales[:, None]
        return cls(means.float(), whitening_matrix.float().contiguous())

    def compute_log_distance(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return the (N,) log squared Mahalanobis distances to the means of `labels`."""
        whitened = (features - self.means[labels]) @ self.whitening_matrix
        return (whitened.square().sum(1) + 1e-12).log()
