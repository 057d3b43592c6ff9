"""Coverage by seeded simulation. The nominal 95% may fall to 94% through Monte Carlo error."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom, binomtest

from nbsupport.evaluation.intervals import (
    compute_count_interval,
    estimate_median,
    summarise_groups,
)
from nbsupport.evaluation.rates import Rate, compute_harmonic_rate, estimate_harmonic_rate
from tests.evaluation.score_tables import build_rows

SOURCE_COUNT, TRIAL_COUNT = 130, 400
ATTACKS = ["CW", "PGD-1", "PGD-2", "PGD-3", "FGSM-1", "FGSM-2"]
TRUE_RATES = [0.5, 0.9, 0.97, 0.99, 0.999]
# Equal strata of classes whose frequencies are 90%, 8% and 2%.
STRATIFIED_WEIGHTS = np.resize([0.9, 0.08, 0.02], SOURCE_COUNT)
# Three standard errors of a coverage that is estimated from TRIAL_COUNT trials. It applies to each
# setting; their mean must reach 94%.
TOLERANCE = 3 * np.sqrt(0.95 * 0.05 / TRIAL_COUNT)


def build_rate(attacks=ATTACKS, weights=1.0):
    rows = pd.concat(
        build_rows("test", attack, "successful", np.zeros(SOURCE_COUNT), weight=weights)
        for attack in attacks
    )
    return Rate(rows, np.ones(len(rows), bool), by_family=True)


def sample_flags(generator, true_rate, correlation):
    """Sample flags for ATTACKS. With probability `correlation` a source's attacks share one."""
    flags = generator.random((len(ATTACKS), SOURCE_COUNT)) < true_rate
    return np.where(generator.random(SOURCE_COUNT) < correlation, flags[0], flags).ravel()


def measure_coverage(sample_interval, true_value):
    generator = np.random.default_rng(0)
    intervals = (sample_interval(generator) for _ in range(TRIAL_COUNT))
    return np.mean([row["x_low"] <= true_value <= row["x_high"] for row in intervals])


def assert_coverage(coverages):
    assert min(coverages) >= 0.95 - TOLERANCE
    assert np.mean(coverages) >= 0.94


@pytest.mark.parametrize(("hits", "total"), [(0, 7), (7, 7), (1, 130), (129, 130), (120, 2440)])
def test_count_interval_matches_scipy(hits, total):
    low, high = binomtest(hits, total).proportion_ci()
    expected = {"x": 100 * hits / total, "x_low": 100 * low, "x_high": 100 * high}
    flags = np.arange(total) < hits
    rows = build_rows("test", "X", "successful", flags, weight=0.3)
    assert compute_count_interval(flags, "x") == pytest.approx(expected)
    grouped = summarise_groups(rows, flags, ["label"], "x").iloc[0]
    assert grouped[list(expected)].to_dict() == pytest.approx(expected)
    resampled = Rate(rows, np.ones(total, bool)).estimate_rate(flags).build_columns("x")
    assert resampled == pytest.approx(expected, abs=5 * (high - low))  # 5% of the width


def test_rate_of_empty_sample_is_nan():
    assert np.isnan(list(compute_count_interval(np.ones(0, bool), "x").values())).all()


@pytest.mark.parametrize("total", [5, 50, 130])
def test_count_interval_has_exact_coverage(total):
    hits = np.arange(total + 1)
    intervals = pd.DataFrame(compute_count_interval(hits[1:] <= count, "x") for count in hits)
    for true_rate in np.linspace(0.5, 0.999, 50):
        is_covered = (intervals.x_low <= 100 * true_rate) & (100 * true_rate <= intervals.x_high)
        assert binom.pmf(hits, total, true_rate)[is_covered].sum() >= 0.95


@pytest.mark.parametrize("weights", [1.0, STRATIFIED_WEIGHTS], ids=["equal", "stratified"])
@pytest.mark.parametrize("correlation", [0, 0.5, 1])
def test_mean_over_families_has_nominal_coverage(correlation, weights):
    rate = build_rate(weights=weights)

    def measure_case(true_rate):
        return measure_coverage(
            lambda generator: rate.summarise_flags(
                sample_flags(generator, true_rate, correlation), "x"
            ),
            100 * true_rate,
        )

    assert_coverage([measure_case(true_rate) for true_rate in TRUE_RATES])


def test_weighted_rate_has_nominal_coverage_if_a_heavy_class_has_the_false_negatives():
    weights = np.where(np.arange(SOURCE_COUNT) < 10, 12.0, 1.0)  # half of the total weight
    rate = build_rate(["X"], weights)

    def measure_case(heavy_rate):
        true_rates = np.where(weights > 1, heavy_rate, 1)
        return measure_coverage(
            lambda generator: rate.summarise_flags(
                generator.random(SOURCE_COUNT) < true_rates, "x"
            ),
            50 + 50 * heavy_rate,
        )

    assert_coverage([measure_case(heavy_rate) for heavy_rate in TRUE_RATES])


@pytest.mark.parametrize("correlation", [0, 1])
def test_harmonic_rate_and_paired_difference_have_nominal_coverage(correlation):
    rate = build_rate()

    def measure_case(combine, true_value, *true_rates):
        def sample_interval(generator):
            flags = (sample_flags(generator, true_rate, correlation) for true_rate in true_rates)
            return combine(*map(rate.estimate_rate, flags)).build_columns("x")

        return measure_coverage(sample_interval, true_value)

    assert_coverage(
        [
            measure_case(
                estimate_harmonic_rate, compute_harmonic_rate(100 * sae, 100 * fp), sae, fp
            )
            for sae, fp in [(0.5, 0.05), (0.99, 0.01), (0.999, 0.001)]
        ]
    )
    assert_coverage(
        [
            measure_case(
                lambda first, second: first - second, 100 * (first - second), first, second
            )
            for first, second in [(0.6, 0.5), (0.99, 0.97), (0.999, 0.99)]
        ]
    )


@pytest.mark.parametrize("weights", [1.0, STRATIFIED_WEIGHTS], ids=["equal", "stratified"])
def test_false_negative_never_raises_a_bound(weights):
    rate, flags = build_rate(weights=weights), np.ones(len(ATTACKS) * SOURCE_COUNT, bool)
    intervals = [rate.summarise_flags(flags, "x")]
    for index in np.random.default_rng(0).permutation(len(flags)):
        flags[index] = False
        intervals.append(rate.summarise_flags(flags, "x"))
    table = pd.DataFrame(intervals)
    assert (table.diff().iloc[1:] <= 0).all(axis=None)
    assert (table.x_high - table.x_low > 1).all()
    assert (table.x_high.iloc[0], table.x_low.iloc[-1]) == (100, 0)


def test_only_independent_attacks_narrow_the_interval():
    def measure_width(correlation):
        row = build_rate().summarise_flags(
            sample_flags(np.random.default_rng(0), 0.5, correlation), "x"
        )
        return row["x_high"] - row["x_low"]

    binomial_width = 2 * 196 * np.sqrt(0.25 / SOURCE_COUNT)
    assert measure_width(1) == pytest.approx(binomial_width, rel=0.1)
    assert measure_width(0) < 0.6 * binomial_width


@pytest.mark.parametrize("image_count", [3, 20, 50])
def test_median_has_nominal_coverage(image_count):
    def sample_interval(generator):
        levels = np.minimum(np.ceil(40 * generator.lognormal(size=image_count)), 256)
        return estimate_median(levels, np.ones(image_count), 256).build_columns("x")

    assert_coverage([measure_coverage(sample_interval, 40)])


def test_median_matches_numpy_and_has_positive_width_for_ties():
    for levels in ([4.0, 1, 9], [4.0, 1, 9, 256], [7.0, np.nan, 2]):
        estimate = estimate_median(np.array(levels), np.ones(len(levels)), 256)
        assert estimate.value == np.nanmedian(levels)
    assert estimate_median(np.array([1.0, 2, 9]), np.array([1, 1, 5]), 256).value == 9
    tied = estimate_median(np.full(50, 9.0), np.ones(50), 256).build_columns("x")
    assert tied == {"x": 9, "x_low": 8, "x_high": 9}
