"""Weighted detection rates, in percent."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from nbsupport.evaluation.intervals import (
    PSEUDO_SOURCE_WEIGHTS,
    Estimate,
    compute_count_interval,
    draw_source_weights,
)


def compute_harmonic_rate(sae: Any, fp: Any, beta: float = 1.5) -> Any:
    """Compute the paper's harmonic rate from percentages. With `beta` = 1 it is the paper's F1."""
    return (1 + beta**2) * sae * (100 - fp) / np.maximum(beta**2 * sae + 100 - fp, 1e-12)


def estimate_harmonic_rate(sae: Estimate, fp: Estimate, beta: float = 1.5) -> Estimate:
    """Estimate the harmonic rate, which increases with `sae` and decreases with `fp`."""
    return Estimate(
        compute_harmonic_rate(sae.value, fp.value, beta),
        compute_harmonic_rate(sae.lower, fp.upper, beta),
        compute_harmonic_rate(sae.upper, fp.lower, beta),
    )


def compute_percentage(count: Any, total: Any) -> Any:
    """Compute `count` as a percentage of `total`, or NaN where `total` is 0."""
    return 100 * count / np.where(total > 0, total, np.nan)


def compute_precision_recall_f1(
    true_positives: float, false_positives: float, positives: float
) -> dict[str, float]:
    """Compute precision, recall and their F1 (not the surrogate paper's) from weighted counts."""
    flagged = true_positives + false_positives
    return {
        "precision": float(compute_percentage(true_positives, flagged)),
        "recall": float(compute_percentage(true_positives, positives)),
        "pr_f1": float(compute_percentage(2 * true_positives, flagged + positives)),
    }


def get_weights(rows: pd.DataFrame) -> np.ndarray:
    """Return the `weight` column of `rows`, with 1 where it or a value is missing."""
    return rows["weight"].fillna(1).to_numpy(float) if "weight" in rows else np.ones(len(rows))


class Rate:
    """The weighted percentage of the rows in `mask` that are flagged, or NaN if there are none.

    It is pooled over those rows or, if `by_family`, a mean over attack families, each a mean over
    its variants. A variant with no row in `mask` is omitted. Every method takes one flag per row of
    the whole table `rows`, and all rates of one table share their resamples.
    """

    def __init__(self, rows: pd.DataFrame, mask: Any, by_family: bool = False) -> None:
        self.rows = np.flatnonzero(mask)
        self.weights = get_weights(rows)[self.rows]
        self._table_sources = rows["source"]
        if by_family:
            selected = rows[["family", "attack"]].iloc[self.rows]
            self._variant_indices, _ = pd.factorize(selected["attack"])
            family_indices, families = pd.factorize(selected.drop_duplicates("attack")["family"])
        else:  # a single variant in a single family
            self._variant_indices = np.zeros(len(self.rows), int)
            family_indices, families = self._variant_indices[:1], ["pooled"][: len(self.rows)]
        self.families = list(families)
        is_member = np.eye(len(families))[:, family_indices]  # (families, variants)
        self._family_means = is_member / is_member.sum(1, keepdims=True)
        self._variant_coefficients = self._family_means.sum(0) / len(families)
        self._variant_totals = np.bincount(self._variant_indices, self.weights)

    def __call__(self, flags: np.ndarray) -> float:
        return float(self.compute_family_rates(flags).mean()) if self.families else np.nan

    def compute_family_rates(self, flags: np.ndarray) -> np.ndarray:
        """Compute the rate of each of `families`."""
        flagged_totals = np.bincount(self._variant_indices, self.weights * flags[self.rows])
        return self._family_means @ (100 * flagged_totals / self._variant_totals)

    def compute_row_weights(self) -> np.ndarray:
        """Compute the weight of each selected row in the rate. The weights sum to 1."""
        scales = self._variant_coefficients / self._variant_totals
        return self.weights * scales[self._variant_indices]

    @cached_property
    def _source_indices(self) -> np.ndarray:
        return np.unique(self._table_sources.iloc[self.rows], return_inverse=True)[1]

    @cached_property
    def _source_weights(self) -> np.ndarray:
        """The (selected sources, resamples) part of the whole table's resampling weights."""
        indices, sources = pd.factorize(self._table_sources, sort=True)
        return draw_source_weights(len(sources))[np.unique(indices[self.rows])]

    def _sum_by_source(self, values: np.ndarray) -> np.ndarray:
        """Sum one value per selected row into a (variants, selected sources) array."""
        sums = np.zeros((len(self._variant_totals), len(self._source_weights)), np.float32)
        np.add.at(sums, (self._variant_indices, self._source_indices), values.astype(np.float32))
        return sums

    @cached_property
    def _resampled_totals(self) -> tuple[np.ndarray, np.ndarray]:
        """The (variants, resamples) weight of the pseudo-source, and the total that includes it."""
        sums = self._sum_by_source(self.weights)
        pseudo_weights = sums.max(1, keepdims=True) * PSEUDO_SOURCE_WEIGHTS
        return pseudo_weights, sums @ self._source_weights + pseudo_weights

    def estimate_rate(self, flags: np.ndarray) -> Estimate:
        """Compute the rate and its resamples. `flags` may also be fractions from 0 to 1."""
        if not self.families:
            return Estimate(np.nan, *np.full((2, len(PSEUDO_SOURCE_WEIGHTS)), np.nan))
        pseudo_weights, totals = self._resampled_totals
        flagged = self._sum_by_source(self.weights * flags[self.rows]) @ self._source_weights
        lower, upper = (
            (100 * self._variant_coefficients @ (numerator / totals)).clip(0, 100)
            for numerator in (flagged, flagged + pseudo_weights)
        )
        return Estimate(self(flags), lower, upper)

    @cached_property
    def _is_plain_count(self) -> bool:
        """Whether the rows are one unweighted sample of distinct source images."""
        return (
            len(self._variant_totals) == 1
            and np.ptp(self.weights) == 0
            and self._source_indices.max() + 1 == len(self.rows)
        )

    def summarise_flags(self, flags: np.ndarray, name: str) -> dict[str, float]:
        """Compute the rate and its 95% interval, as `name`, `name`_low and `name`_high."""
        if self._is_plain_count:  # the resampled interval, in closed form
            return compute_count_interval(flags[self.rows], name)
        return self.estimate_rate(flags).build_columns(name)
