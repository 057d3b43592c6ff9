import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from nbsupport.detectors.calibration import Rule
from nbsupport.detectors.deviation import build_ensemble_rule
from nbsupport.evaluation.judge import Judge
from nbsupport.evaluation.tuning import Tuning, evaluate_rules, select_best_rule
from tests.evaluation.score_tables import RULE_A, RULE_B, build_example_table, build_rows

MEMBERS = ["knn", "lr", "svm"]


def build_ensemble_table():
    """Attacks raise every member's score a little, so a vote of several members detects best."""
    generator, frames = np.random.default_rng(0), []
    splits = [(part, "clean", "correct", 0) for part in ("validation", "calibration", "tuning")]
    for part, attack, outcome, shift in [*splits, ("tuning", "X", "successful", 1.5)]:
        signals = {
            f"{measure}/raw/{member}": expit(generator.normal(shift, size=500))
            for measure in ("prediction", "distance", "confidence")
            for member in MEMBERS
        }
        frames.append(build_rows(part, attack, outcome, np.zeros(500), **signals))
    return pd.concat(frames, ignore_index=True)


def test_selected_rule_depends_on_tuning_family():
    candidates = {"detector": [RULE_B, Rule(("a", "copy")), RULE_A]}
    table = build_example_table()
    tuning = Tuning(Judge(table.assign(copy=table.a), 0.05), candidates)
    assert tuning.paper_rules["detector"] == RULE_A  # on a tie, the one with fewer members
    transfer = tuning.evaluate_transfer().set_index("tuned_on")
    assert transfer.rule.to_dict() == {"X": "a", "Y": "b", "all": "a", "none": "b"}
    assert transfer.sae.tolist() == [37.5, 30, 37.5, 30]


def test_each_protocol_selects_its_best_rule():
    """Misclassified images raise only the deployed threshold of a: 37.5% falls to 12.5%."""
    tuning = Tuning(Judge(build_example_table(), 0.05), {"detector": [RULE_A, RULE_B]})
    assert (tuning.paper_rules, tuning.rules) == ({"detector": RULE_A}, {"detector": RULE_B})


@pytest.mark.parametrize("kind", ["prediction", "distance", "joint"])
def test_deployed_selection_equals_exhaustive_search_over_vote_counts(kind):
    judge = Judge(build_ensemble_table(), 0.05)
    variants = [build_ensemble_rule(kind, "raw", MEMBERS, votes) for votes in (1, 2, 3)]
    expected = evaluate_rules(judge, variants, judge.tuning, "deployed")
    tuning = Tuning(judge, {"detector": variants[:1]})
    assert tuning.rules["detector"] == select_best_rule(expected)
    assert kind == "joint" or tuning.rules["detector"].votes > 1
    assert tuning.paper_rules["detector"] == variants[0]


def test_selection_ignores_test_rows_and_other_suites():
    table = build_example_table()
    altered, is_unused = table.copy(), (table.part == "test") | (table.suite == "hard")
    altered.loc[is_unused, ["a", "b"]] = table.loc[is_unused, ["b", "a"]].to_numpy()
    before, after = (
        Tuning(Judge(scores, 0.05), {"detector": [RULE_B, RULE_A]}) for scores in (table, altered)
    )
    assert (before.rules, before.paper_rules) == (after.rules, after.paper_rules)
    pd.testing.assert_frame_equal(before.rated["detector"], after.rated["detector"])


def test_threshold_ignores_tuning_and_test_rows():
    table = build_example_table()
    altered = table.assign(a=table.a + 7 * table.part.isin(["tuning", "test"]))
    for rule in (RULE_A, Rule(("a", "b"))):
        for protocol in ("paper", "deployed"):
            expected = Judge(table, 0.05).compute_threshold(rule, protocol)
            assert Judge(altered, 0.05).compute_threshold(rule, protocol) == expected


def test_default_rule_is_kept_without_tuning_split():
    tuning = Tuning(
        Judge(build_example_table().query("part != 'tuning'"), 0.05), {"d": [RULE_B, RULE_A]}
    )
    assert tuning.rules == tuning.paper_rules == {"d": RULE_B}
