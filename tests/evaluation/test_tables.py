import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import auc

from nbsupport.evaluation import by_attack, robustness, tables
from nbsupport.evaluation.judge import Judge
from tests.evaluation.score_tables import (
    FLAGGED,
    RULE_A,
    RULE_B,
    UNFLAGGED,
    build_example_table,
    build_rows,
    build_table,
)

RULES = {"a": RULE_A}


def compute_summary_row(table):
    return tables.summary(Judge(table, 0.05), RULES).iloc[0]


def test_summary_matches_closed_form():
    row = compute_summary_row(build_example_table())
    assert row.fp == pytest.approx(100 * 4 / 99)
    assert row.sae == (75 + 0) / 2  # X is the mean of 100 and 50
    assert row.fae == 25
    assert row.fp_all == pytest.approx(100 * 5 / 119)
    assert row.sae_all == (25 + 0) / 2  # misclassified images raise the threshold above X-1
    assert row.sae_all_pooled == pytest.approx(100 * 20 / 55)
    assert (row.n_detected, row.n_successful, row.n_failed) == (20, 55, 4)
    assert (row.hard, row.left_out) == (100, "X-3")
    assert row.auroc == pytest.approx(100 * (99 / 119 / 4 + 1 / 8 + 5 / 8 * 0.5 / 119))
    assert row.hard_low == pytest.approx(100 * 0.025 ** (1 / 5))  # five of five


def test_every_interval_contains_its_rate_and_has_positive_width():
    clean = build_rows("test", "clean", "correct", [UNFLAGGED] * 30)
    attacks = [build_rows("test", name, "successful", [FLAGGED] * 30) for name in ("X", "hard")]
    failed = build_rows("test", "Y", "failed", [UNFLAGGED] * 30)
    row = compute_summary_row(build_table(clean, *attacks, failed))
    assert (row.harmonic, row.auroc, row.fp) == (100, 100, 0)
    for name in (name for name in row.index if f"{name}_low" in row):
        low, high = row[f"{name}_low"], row[f"{name}_high"]
        assert 0 <= low <= row[name] <= high <= 100
        assert high - low > 5


def test_each_protocol_uses_its_own_rule():
    judge = Judge(build_example_table(), 0.05)
    row = tables.summary(judge, {"mine": RULE_A}, {"mine": RULE_B}).iloc[0]
    assert (row.rule, row.sae_all, row.paper_rule, row.sae) == ("a", 12.5, "b", 30)
    rows = tables.summarise_by_attack(judge, {"mine": RULE_A}, {"mine": RULE_B})
    assert rows.set_index("attack").loc["Y", ["sae", "sae_all"]].tolist() == [60, 0]


def test_any_suite_gets_the_listed_columns():
    extra = [
        build_rows("test", "P", "successful", [FLAGGED] * 9, suite="novel"),
        build_rows("test", "Q", "successful", [UNFLAGGED], suite="novel"),
        build_rows("test", "jpeg", "failed", [FLAGGED, UNFLAGGED], suite="control"),
    ]
    judge = Judge(pd.concat([build_example_table(), *extra]), 0.05)
    images = robustness.build_image_table(judge, RULES, budgets={}, eps=0.1)
    table = robustness.add_robustness(tables.summary(judge, RULES), images)
    row = table.iloc[0]
    assert (row.novel_all, row.novel_all_pooled, row.n_novel, row.flagged_jpeg) == (50, 90, 10, 50)
    expected = tables.list_summary_columns(["paper", "hard", "novel", "control"], ["jpeg"])
    assert sorted(table.select_dtypes("number")) == sorted(expected)


def test_suite_without_successes_has_no_rate():
    clean = build_rows("test", "clean", "correct", [UNFLAGGED] * 5)
    row = compute_summary_row(build_table(clean, build_rows("test", "X", "failed", [FLAGGED] * 5)))
    assert row[["sae_all", "sae_all_low", "harmonic_high", "auroc", "paper_all"]].isna().all()
    assert (row.n_paper, row.left_out) == (0, "X")


def test_integer_weights_equal_repeated_rows():
    table = build_example_table()
    weights = np.where(table.part == "test", 1 + table.source % 4, 1)
    weighted = table.assign(weight=np.where(weights > 1, weights, np.nan))
    repeated = table.loc[table.index.repeat(weights)]
    columns = [*tables.RATES, "auroc", "sae_all_pooled"]
    assert compute_summary_row(weighted)[columns].tolist() == pytest.approx(
        compute_summary_row(repeated)[columns].tolist()
    )
    assert compute_summary_row(weighted).sae_all != compute_summary_row(table).sae_all
    curve = tables.compute_roc_curve(Judge(weighted, 0.05), RULE_A)
    assert auc(curve.fp, curve.sae) / 100 == pytest.approx(compute_summary_row(weighted).auroc)


def test_optional_columns_are_not_signals():
    judge = Judge(build_example_table().assign(weight=1.0, l2=0.0, linf=0.0), 0.05)
    assert not {"weight", "l2", "linf"} & set(judge.test.signals)


def test_attack_success_and_norms_are_weighted():
    norms = dict.fromkeys(by_attack.NORM_COLUMNS, (1.0, 5.0, 9.0))
    outcomes = ["successful", "successful", "failed"]
    rows = build_rows("test", "X", outcomes, [0.0] * 3, weight=[3, 1, 6], **norms)
    rows = pd.concat([rows, rows.assign(attack="Y", outcome="failed")])
    first, second = by_attack.summarise_attacks(rows, {"X": 1.0, "Y": 1.0}).itertuples()
    assert (first.success, first.l2, first.successful) == (40, 2, 2)
    assert second.success == 0
    assert np.isnan(second.l2)


def test_family_rates_average_to_the_suite_rate():
    table = by_attack.summarise_by_family(Judge(build_example_table(), 0.05), RULES)
    assert table[["suite", "family", "sae_all", "n_successful"]].to_numpy().tolist() == [
        ["paper", "X", 25, 50],
        ["paper", "Y", 0, 5],
        ["hard", "hard", 100, 5],
    ]


def test_sieve_precision_of_flagging_everything_equals_prevalence():
    """Each source is attacked towards nine targets, so 90% of the images are adversarial."""
    clean = build_rows("test", "clean", "correct", [UNFLAGGED] * 20)
    attacked = build_rows("test", "Descent", "successful", [FLAGGED] * 20, suite="sieve")
    judge = Judge(build_table(clean, *[attacked] * 9), 0.05, "sieve")
    detector, everything = by_attack.summarise_sieve(judge, RULES, 0.5).itertuples()
    assert (everything.precision, everything.pr_f1) == pytest.approx((90, 94.737), abs=1e-3)
    assert (detector.precision, detector.recall) == (100, 100)
    assert detector.recall_low == pytest.approx(100 * 0.025 ** (1 / 20), abs=2)  # 20, not 180
