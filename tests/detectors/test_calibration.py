import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbsupport.detectors.calibration import Calibration, Rule, compute_p_values, compute_threshold
from nbsupport.detectors.deviation import build_ensemble_rule
from nbsupport.detectors.paper_ensembles import flag_by_paper_protocol, list_ensemble_rules
from nbsupport.surrogates import SURROGATE_MODELS

tied_scores = st.lists(st.integers(0, 12), min_size=20, max_size=60).map(np.array)


def test_p_values_count_tied_clean_scores():
    assert compute_p_values(np.array([0, 2, 3, 9]), np.array([3, 1, 2, 2])).tolist() == [
        1,
        0.8,
        0.4,
        0.2,
    ]


@given(tied_scores, st.sampled_from([0.05, 0.1, 0.25, 1 / 3]))
def test_threshold_agrees_with_p_values(clean, fp):
    scores = np.arange(-1, 14, 0.5)
    assert np.array_equal(
        scores > compute_threshold(clean, fp), compute_p_values(scores, clean) <= fp
    )


@given(tied_scores, st.sampled_from([0.1, 0.25]))
def test_leave_one_out_false_positive_rate_is_at_most_fp(scores, fp):
    flags = [
        score > compute_threshold(np.delete(scores, index), fp)
        for index, score in enumerate(scores)
    ]
    assert np.mean(flags) <= fp


@pytest.mark.parametrize(("votes", "p_value"), [(1, 0.2), (2, 0.5), (3, 1.0)])
def test_rule_score_is_kth_smallest_p_value(votes, p_value):
    reference = {"a": np.arange(9), "b": 100 * np.arange(9), "c": -np.arange(9)}
    signals = {"a": np.array([8]), "b": np.array([500]), "c": np.array([-20])}
    assert Rule(("a", "b", "c"), votes).score(signals, reference) == pytest.approx(-np.log(p_value))
    assert Rule(("a", "b", "c"), same_scale=True).score(signals, {}) == 500


def test_ensemble_with_small_reference_detects_outliers():
    generator, rule = np.random.default_rng(0), Rule(tuple("abcde"))
    reference, clean = ({name: generator.normal(size=n) for name in "abcde"} for n in (20, 1000))
    attacked = clean | {"a": clean["a"] + 20}
    assert (
        rule.score(attacked, reference) > compute_threshold(rule.score(clean, reference), 0.05)
    ).all()


@given(
    st.lists(st.tuples(st.integers(0, 30), st.sampled_from([0, 0, 0, 1, 1, 3])), min_size=20),
    st.sampled_from([0.05, 0.1, 0.25, 1 / 3, 0.6]),
)
def test_class_thresholds_agree_with_p_values(samples, fp):
    calibration = Calibration(*np.array(samples).T)
    scores, predicted = (grid.ravel() for grid in np.meshgrid(np.arange(-1, 32, 0.5), range(5)))
    flags = calibration.flag(scores, predicted, fp)
    assert np.array_equal(flags, calibration.compute_p_values(scores, predicted) <= fp)
    assert np.array_equal(flags, scores > calibration.compute_thresholds(fp, 5)[predicted])
    assert flags[scores > 30].all()  # including the classes 2 and 4, which have no images


@pytest.mark.parametrize("fp", [0.01, 0.05, 0.2])
def test_leave_one_out_rates_hold_overall_and_for_each_class(fp):
    classes = np.repeat([0, 1, 2, 3], [540, 48, 12, 3])
    scores = np.random.default_rng(0).normal(2 * classes).round(1)
    flags = np.concatenate(
        [
            Calibration(np.delete(scores, index), np.delete(classes, index)).flag(
                scores[[index]], classes[[index]], fp
            )
            for index in range(len(scores))
        ]
    )
    assert 0 < flags.mean() <= fp
    for label in range(4):
        assert flags[classes == label].mean() <= max(3 * fp, 1 / np.sum(classes == label))
    assert Calibration(scores, None).flag(scores, classes, fp)[classes >= 2].mean() > 3 * fp


def test_class_p_values_match_closed_form():
    scores, classes = np.arange(99.0), np.repeat([0, 1], [95, 4])
    calibration = Calibration(scores, classes)
    p_values = calibration.compute_p_values(
        np.array([96.5, 96.5, 96.5, 99, 0]), np.array([0, 1, 2, 1, 1])
    )
    assert p_values == pytest.approx([0.03, 3 / 5 / 3, 0.03, 0.01, 1])
    assert calibration.list_undersampled_classes(0.05, 3) == [1, 2]
    assert calibration.list_undersampled_classes(0.1, 3) == [2]


def sample_signals(seed):
    """Return independent signals, of which each exceeds 1 on 10% of 20,000 images."""
    generator = np.random.default_rng(seed)
    return {
        f"{measure}/raw/{member}": generator.uniform(0, 1 / 0.9, 20_000)
        for measure in ("prediction", "distance", "confidence")
        for member in SURROGATE_MODELS
    }


def test_paper_protocol_rate_matches_binomial_distribution():
    clean, rules = (
        sample_signals(0),
        list_ensemble_rules("distance", "raw", sample_signals(0), 0.05),
    )
    assert len(set(rules)) == 31
    # With five members at 5%, at least one flags 22.6% of images, and at least two 2.26%.
    assert rules[-1] == build_ensemble_rule("distance", "raw", list(SURROGATE_MODELS), 2)
    assert flag_by_paper_protocol(
        rules[-1], sample_signals(1), {}, clean, 0.05
    ).mean() == pytest.approx(0.0226, abs=0.004)
    single_member_flags = flag_by_paper_protocol(
        build_ensemble_rule("prediction", "raw", ["svm"]), clean, {}, clean, 0.05
    )
    assert single_member_flags.mean() == pytest.approx(0.1, abs=0.01)


def test_joint_rule_flags_label_mismatches_and_meets_fp():
    clean, reference, test_signals = map(sample_signals, range(3))
    rule = build_ensemble_rule("joint", "raw", ["knn", "svm"], 2)
    assert rule in list_ensemble_rules("joint", "raw", clean, 0.05)
    flags = flag_by_paper_protocol(rule, test_signals, reference, clean, 0.05)
    assert flags[
        (test_signals["prediction/raw/knn"] > 1) & (test_signals["prediction/raw/svm"] > 1)
    ].all()
    assert flags.mean() == pytest.approx(0.05, abs=0.007)
