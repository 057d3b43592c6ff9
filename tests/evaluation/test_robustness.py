import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

from nbsupport import InputError
from nbsupport.errors import SoundnessError
from nbsupport.evaluation import by_class, certificates, robustness
from nbsupport.evaluation.judge import Judge
from tests.evaluation.score_tables import FLAGGED, RULE_A, UNFLAGGED, build_rows, build_table

RULES, BUDGETS, EPS = {"a": RULE_A}, {"PGD": np.inf, "CW": 1.0}, 8 / 255
LABELS = np.array([0, 0, 0, 0, 0, 0, 2, 2])


def build_attack(attack, successes, detected=(), **columns):
    """Attack sources 0 to 7. The sources in `successes` are misclassified as class 1."""
    is_successful = np.isin(np.arange(8), successes)
    outcomes = np.where(is_successful, "successful", "failed")
    scores = np.where(np.isin(np.arange(8), detected), FLAGGED, UNFLAGGED)
    predicted = np.where(is_successful, 1, LABELS)
    return build_rows(
        "test", attack, outcomes, scores, label=LABELS, predicted=predicted, **columns
    )


@pytest.fixture
def table():
    """Sources 0 to 7 are correctly classified test images, and 8 and 9 are not.

    0 is flagged when clean. PGD evades on 1 and 6, and is detected on 2. CW evades within its
    budget on 3 and 6, and beyond it on 4. An attack with no budget evades on 5, within EPS.
    """
    scores = [FLAGGED] + [UNFLAGGED] * 7
    return build_table(
        build_rows("test", "clean", "correct", scores, label=LABELS, predicted=LABELS),
        build_rows("test", "clean", "wrong", [FLAGGED], first_source=8, label=2),
        build_rows("rest", "clean", "correct", [UNFLAGGED], first_source=9),
        build_attack("PGD", [1, 2, 6], detected=[2], l2=9.0, linf=np.float32(0.1)),
        build_attack("CW", [3, 4, 6], l2=[0, 0, 0, 1, 1.1, 0, 0.5, 0], linf=0.5),
        build_attack("Small", [5], l2=0.1, linf=np.float32(108 / 255) - np.float32(100 / 255)),
        build_attack("jpeg", [7], suite="control", l2=0.1, linf=0.01),
    )


def build_attempts(**levels):
    """`levels` maps each detector to its minimal ε by source."""
    attempts = [(name, *item) for name, by_source in levels.items() for item in by_source.items()]
    return pd.DataFrame(attempts, columns=["against", "source", "levels"]) if levels else None


def build_images(table, certified=None, **levels):
    """`certified` maps sources to the certified radii of detector a."""
    return robustness.build_image_table(
        Judge(table, 0.05),
        RULES,
        budgets=BUDGETS,
        eps=EPS,
        minimal_epsilons=build_attempts(**levels),
        certified_levels=certified and {"a": pd.Series(certified)},
    )


def compute_summary_row(images):
    return robustness.add_robustness(pd.DataFrame({"detector": ["a"]}), images).iloc[0]


def test_image_is_robust_only_if_unflagged_and_no_budgeted_attack_evades(table):
    images = build_images(table)
    robust_sources = images[images.robust_oblivious == 1].groupby("detector").source.apply(list)
    assert robust_sources.to_dict() == {"a": [2, 4, 5, 7], "cnn_only": [0, 4, 5, 7]}
    row = compute_summary_row(images)
    assert (row.robust_oblivious, row.n_robust_oblivious, row.n_robust_adaptive) == (50, 8, 0)
    assert row.robust_oblivious_low == pytest.approx(100 * binomtest(4, 8).proportion_ci().low)
    assert np.isnan(row.robust_adaptive)


def test_adaptive_robustness_counts_every_attack_within_eps(table):
    images = build_images(table, a={0: np.inf, 1: 9, 2: 8, 5: np.inf, 7: np.inf})
    robust = images[images.detector == "a"].set_index("source").robust_adaptive
    assert robust.dropna().to_dict() == {0: 0, 1: 1, 2: 0, 5: 0, 7: 1}
    assert images[images.detector == "cnn_only"].robust_adaptive.isna().all()


def test_example_against_a_detector_also_counts_against_the_network(table):
    images = build_images(table, a={1: 3, 2: 3}, cnn_only={0: 9, 1: 9})
    row = robustness.summarise_network(Judge(table, 0.05), images).iloc[0]
    assert (row.detector, row.accuracy, row.n_clean) == ("cnn_only", 90, 10)
    assert (row.robust_oblivious, row.robust_adaptive, row.n_robust_adaptive) == (50, 50, 2)


def test_rates_are_weighted_to_the_class_frequencies(table):
    is_rare_attacked = (table.label == 2) & (table.suite != "clean")
    table["weight"] = np.where(is_rare_attacked, 1 / 3, 1)  # class 2 is 10% of the data
    row = compute_summary_row(build_images(table, a={1: np.inf, 6: 1, 7: 1}))
    assert row.robust_oblivious == pytest.approx(100 * (3 + 1 / 3) / (6 + 2 / 3))
    assert row.robust_adaptive == pytest.approx(90)


def test_image_is_certified_only_if_unflagged_and_its_radius_reaches_eps(table):
    images = build_images(table, certified={0: 9, 2: 7, 7: 8})
    assert images.certified_levels.tolist() == [0] * 8 + [0, 0, 7, 0, 0, 0, 0, 8]
    row = compute_summary_row(images)
    assert (row.robust_certified, row.n_robust_certified) == (12.5, 8)
    classes = by_class.summarise_by_class(Judge(table, 0.05), RULES, images)
    assert classes.robust_certified.dropna().tolist() == [0, 0, 0, 50]


@pytest.mark.parametrize(
    ("source", "max_sound_levels", "attack"),
    [(5, 7, "Small"), (1, 25, "PGD"), (7, 2, "jpeg"), (2, 29, "white-box")],
)
def test_known_evasion_within_a_certified_radius_raises(table, source, max_sound_levels, attack):
    judge, attempts = Judge(table, 0.05), build_attempts(a={2: 30, 5: np.inf}, cnn_only={2: 1})
    images = build_images(table, certified={source: max_sound_levels})
    certificates.check_known_evasions(judge, RULES, images, attempts)
    images = build_images(table, certified={source: max_sound_levels + 1})
    with pytest.raises(SoundnessError, match=f"Image {source} .* the {attack} attack"):
        certificates.check_known_evasions(judge, RULES, images, attempts)


def test_robustness_curves_share_the_attacked_sample(table):
    images = build_images(table, certified={1: 2, 2: 4, 7: 200})
    attempts = build_attempts(a={0: np.inf, 1: 4, 2: 5, 3: np.inf})
    curves = certificates.compute_robustness_curves(images, attempts).head(6)
    assert curves.certified.tolist() == [50, 50, 25, 25, 0, 0]
    assert curves.empirical.tolist() == [75, 75, 75, 50, 25, 25]


def test_robustness_is_nan_without_a_budgeted_attack(table):
    assert np.isnan(
        compute_summary_row(build_images(table.query("attack not in @BUDGETS"))).robust_oblivious
    )


def test_finite_budget_without_norms_raises(table):
    table = table.drop(columns=["l2", "linf"])
    assert compute_summary_row(build_images(table.query("attack != 'CW'"))).robust_oblivious == 62.5
    with pytest.raises(InputError, match="'l2'"):
        build_images(table)


def test_class_table_matches_closed_form(table):
    classes = by_class.summarise_by_class(Judge(table, 0.05), RULES, build_images(table))
    assert list(classes) == ["detector", "label", *by_class.list_class_columns()]
    common, empty, rare = classes[classes.detector == "a"].itertuples()
    assert (common.accuracy, common.n_clean, common.n_calibration) == (100, 7, 99)
    assert (common.fp_all, common.fp_predicted) == pytest.approx((100 / 7, 25))
    assert (common.success, common.detection, common.robust_oblivious) == (50, 20, 50)
    assert (rare.accuracy, rare.fp_all) == pytest.approx((200 / 3, 100 / 3))
    assert (rare.fp_predicted, rare.n_calibration, rare.success, rare.n_attacked) == (0, 0, 50, 2)
    assert rare.detection_high == pytest.approx(97.5)  # two examples of a single source
    assert empty.n_clean == 0
    assert np.isnan(empty.accuracy)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ("accuracy", 2),
        ("fp_all", 2),
        ("fp_predicted", 0),
        ("fp_predicted_high", 2),
        ("detection", 2),
    ],
)
def test_weakest_class_has_the_worst_measured_rate(table, column, expected):
    classes = by_class.summarise_by_class(Judge(table, 0.05), RULES, build_images(table))
    assert by_class.find_weakest_class(classes, "a", column).label == expected
    assert by_class.find_weakest_class(classes, "a", "robust_adaptive") is None


def test_evasion_matrix_counts_each_source_once(table):
    matrix = by_class.summarise_evasions(Judge(table, 0.05), RULES, BUDGETS)
    columns = ["detector", "label", "predicted", "n_evaded", "n_attacked"]
    assert matrix[columns].to_numpy().tolist() == [
        ["cnn_only", 0, 1, 3, 6],
        ["cnn_only", 2, 1, 1, 2],
        ["a", 0, 1, 2, 6],
        ["a", 2, 1, 1, 2],
    ]
    assert matrix.evaded.tolist() == pytest.approx([50, 50, 100 / 3, 50])
    assert by_class.summarise_evasions(Judge(table, 0.05), RULES, {}).empty


def test_attack_success_by_class_ignores_budgets(table):
    success = by_class.summarise_attacks_by_class(Judge(table, 0.05))
    success = success.set_index(["attack", "label"]).success
    assert success["CW"].tolist() == pytest.approx([100 / 3, 50])
    assert "jpeg" not in success
