import numpy as np
import pandas as pd
import pytest

from nbsupport.detectors.calibration import Rule
from nbsupport.evaluation import comparison
from nbsupport.evaluation.judge import Judge

RULES = {name: Rule((name,)) for name in ("measured", "baseline", "weak")}


def build_judge(**false_negatives):
    """Build 200 sources with two attacks. Attack A evades each detector on the given sources."""
    metadata = {"label": 0, "target": -1, "predicted": 0, "source": np.arange(200)}
    clean = metadata | {
        "suite": "clean",
        "family": "clean",
        "attack": "clean",
        "outcome": "correct",
    }
    frames = [
        pd.DataFrame(clean | {"part": part} | dict.fromkeys(false_negatives, np.arange(200.0)))
        for part in ("validation", "calibration", "test")
    ]
    for attack in "AB":
        scores = {
            name: np.where(np.isin(np.arange(200), rows) & (attack == "A"), 0.0, 999)
            for name, rows in false_negatives.items()
        }
        attack_metadata = {
            "suite": "paper",
            "family": attack,
            "attack": attack,
            "outcome": "successful",
        }
        frames.append(pd.DataFrame(metadata | attack_metadata | {"part": "test"} | scores))
    return Judge(pd.concat(frames, ignore_index=True), 0.05)


@pytest.mark.parametrize(
    ("baseline", "verdict"),
    [
        (range(112), "ahead"),
        (range(88, 200), "level"),
        (range(88), "behind"),
        (range(100), "level"),
    ],
)
def test_lead_is_significant_only_if_paired_interval_excludes_zero(baseline, verdict):
    judge = build_judge(measured=range(100), baseline=baseline, weak=range(200))
    (row,) = comparison.compare_with_best_baseline(judge, RULES, "measured").itertuples()
    assert (row.rival, row.verdict) == ("baseline", verdict)
    assert (row.misses, row.lead) == pytest.approx((25, (len(baseline) - 100) / 4))


def test_lead_table_is_empty_without_a_baseline():
    judge, rules = build_judge(measured=[]), {"measured": RULES["measured"]}
    assert comparison.compare_with_best_baseline(judge, rules, "measured").empty


def test_minimal_epsilon_is_minimum_over_attackers():
    sizes = {
        ("cnn_only", "a"): [1, 2, 3],
        ("detector", "a"): [9, 4, np.inf],
        ("detector", "b"): [5, 8, np.inf],
    }
    attempts = pd.concat(
        pd.DataFrame(
            {"against": against, "attacker": attacker, "source": [7, 8, 9], "levels": levels}
        )
        for (against, attacker), levels in sizes.items()
    )
    row = comparison.summarise_minimal_epsilons(attempts, "cnn_only", {"small": 4 / 255}).iloc[1]
    assert (row["median"], row.extra) == (5, 3)
    assert (row.small, row.unbounded) == pytest.approx((100 / 3, 200 / 3))


def summarise_seeds(rates, half_width):
    rates = np.array(rates, float)
    bounds = {"sae_low": rates - half_width, "sae_high": np.minimum(rates + half_width, 100)}
    runs = pd.DataFrame({"group": "g", "detector": "d", "sae": rates} | bounds)
    return comparison.summarise_over_seeds(runs).iloc[0]


def test_mean_over_seeds_has_student_interval():
    row = summarise_seeds([48, 50, 52], half_width=1)
    expected = (3, 50, 50 + 4.3027 * 2 / 3**0.5)
    assert (row.seeds, row.sae, row.sae_high) == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("seed_count", [1, 3])
def test_identical_seeds_keep_their_own_interval(seed_count):
    row = summarise_seeds([100] * seed_count, half_width=3)
    assert (row.sae_low, row.sae, row.sae_high) == (97, 100, 100)
