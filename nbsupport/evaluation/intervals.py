"""95% intervals that hold near 0% and 100%, with the source image as the sampling unit.

Each resample gives every source image an exponential weight (the Bayesian bootstrap), and adds one
pseudo-source with the worst outcome for the lower bound and the best for the upper (Gaffke's
bound). For a plain count this is the Clopper-Pearson interval. An interval therefore never has zero
width, and one more false negative never raises a bound.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import betaincinv

RESAMPLE_COUNT = 2000
TAIL_PROBABILITY = 0.025
# Evenly spaced exponential quantiles: near 0% and 100% this weight dominates the bounds, and random
# draws would add Monte Carlo error.
PSEUDO_SOURCE_WEIGHTS = -np.log(
    (np.arange(RESAMPLE_COUNT, dtype=np.float32) + 0.5) / RESAMPLE_COUNT
)


@lru_cache(1)
def draw_source_weights(source_count: int) -> np.ndarray:
    """Draw the (source_count, RESAMPLE_COUNT) resampling weights, from a fixed seed."""
    shape = (source_count, RESAMPLE_COUNT)
    return np.random.default_rng(0).standard_exponential(shape, dtype=np.float32)


def list_interval_columns(names: Iterable[str]) -> list[str]:
    """List the columns x, x_low and x_high for each x in `names`."""
    return [name + suffix for name in names for suffix in ("", "_low", "_high")]


def build_interval_columns(name: str, value: Any, low: Any, high: Any) -> dict[str, Any]:
    """Name scalars or arrays `name`, `name`_low and `name`_high."""
    columns = (value, np.minimum(low, value), np.maximum(high, value))
    # Without the rounding, floating-point error could put a weighted rate just above 100%.
    return dict(zip(list_interval_columns([name]), np.round(columns, 10), strict=True))


@dataclass(frozen=True)
class Estimate:
    """A statistic and its resamples, with the pseudo-source at its worst (`lower`) and its best.

    Estimates from the same source images share their resamples, so their difference is paired.
    """

    value: float
    lower: np.ndarray
    upper: np.ndarray

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(
            self.value - other.value, self.lower - other.upper, self.upper - other.lower
        )

    def build_columns(self, name: str) -> dict[str, float]:
        """Return the value and its interval as `name`, `name`_low and `name`_high."""
        rank = round(TAIL_PROBABILITY * RESAMPLE_COUNT)
        low = np.partition(self.lower, rank - 1)[rank - 1]
        high = np.partition(self.upper, -rank)[-rank]
        return build_interval_columns(name, self.value, float(low), float(high))


def compute_binomial_interval(name: str, fraction: Any, sample_size: Any) -> dict[str, Any]:
    """Compute the Clopper-Pearson interval in percent. `sample_size` need not be an integer."""
    successes, failures = fraction * sample_size, (1 - fraction) * sample_size
    low = np.where(successes > 0, betaincinv(successes, failures + 1, TAIL_PROBABILITY), 0)
    high = np.where(failures > 0, betaincinv(successes + 1, failures, 1 - TAIL_PROBABILITY), 1)
    return build_interval_columns(name, 100 * fraction, 100 * low, 100 * high)


def compute_count_interval(flags: np.ndarray | pd.Series, name: str) -> dict[str, float]:
    """Compute the percentage of true `flags` and its interval, for independent, unweighted images.

    All three values are NaN if `flags` is empty.
    """
    fraction = float(flags.mean()) if len(flags) else np.nan
    return compute_binomial_interval(name, fraction, len(flags))


def summarise_groups(rows: pd.DataFrame, flags: Any, keys: list[str], name: str) -> pd.DataFrame:
    """Compute the weighted percentage of `flags` and its interval for each group of `keys`.

    `rows` needs the columns `source` and `weight`. The result is indexed by `keys`, and also has
    each group's `row_count` and `flagged_count`. There may be thousands of groups, so the interval
    is in closed form: its sample size is the group's weight over that of its heaviest source. That
    is exact for one unweighted row per source, and conservative otherwise.
    """
    flags = np.asarray(flags, dtype=bool)
    terms = rows[[*keys, "source", "weight"]].assign(
        flagged_weight=rows.weight * flags, row_count=1, flagged_count=flags
    )
    groups = terms.groupby([*keys, "source"], sort=False).sum().groupby(keys, sort=False)
    totals = groups.sum()
    interval = compute_binomial_interval(
        name, totals.flagged_weight / totals.weight, totals.weight / groups.weight.max()
    )
    return totals[["row_count", "flagged_count"]].assign(**interval)


def estimate_median(levels: np.ndarray, weights: np.ndarray, max_level: int) -> Estimate:
    """Estimate the weighted median of integer `levels` from 0 to `max_level`, one per source.

    NaN marks a source that was not measured. A level k stands for the range (k - 1, k], so ties do
    not give the interval zero width.
    """
    order = np.argsort(levels)[: np.isfinite(levels).sum()]
    sorted_levels = np.r_[0, levels[order], max_level]
    cumulative = np.cumsum(weights[order]) / weights[order].sum()
    is_below_half = (cumulative < 0.5 - 1e-9, cumulative < 0.5 + 1e-9)
    value = np.mean([sorted_levels[1 + mask.sum()] for mask in is_below_half])

    resampled = (weights[:, None] * draw_source_weights(len(levels)))[order].cumsum(0)
    resampled = np.vstack([np.zeros(RESAMPLE_COUNT), resampled])
    pseudo_weight = weights[order].max() * PSEUDO_SOURCE_WEIGHTS
    half = (resampled[-1] + pseudo_weight) / 2
    lower = sorted_levels[(resampled + pseudo_weight < half).sum(0)]
    upper = sorted_levels[(resampled < half).sum(0)]
    return Estimate(float(value), np.maximum(lower - 1, 0), upper)
