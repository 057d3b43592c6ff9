import numpy as np
import pandas as pd
import pytest

from nbsupport.detectors.deviation import SURROGATE_DETECTORS, build_ensemble_rule, index_signals
from nbsupport.evaluation.judge import Judge
from nbsupport.evaluation.thresholds import compute_scores_and_thresholds
from tests.evaluation.score_tables import build_rows

TARGETS = [0.005, 0.05, 0.1, 0.5]  # p-values of 199 calibration images equal these exactly


@pytest.fixture(scope="module")
def judge():
    """Signals with many ties, of which the prediction signals exceed 1 on a label mismatch."""
    generator, frames = np.random.default_rng(0), []
    for part in ("validation", "calibration", "test"):
        signals = {
            name: generator.beta(1, 3, 199).round(2) + (generator.random(199) < 0.1)
            for name in index_signals(["raw"], ["knn", "lr"])
        }
        classes = generator.integers(0, 8, 199)
        frames.append(build_rows(part, "clean", "correct", classes, predicted=classes, **signals))
    return Judge(pd.concat(frames), 0.05)


@pytest.mark.parametrize("measure", SURROGATE_DETECTORS.values())
@pytest.mark.parametrize(
    ("members", "votes"), [(["knn"], 1), (["knn", "lr"], 1), (["knn", "lr"], 2)]
)
def test_flagged_rows_are_above_threshold(judge, measure, members, votes):
    rule = build_ensemble_rule(measure, "raw", members, votes)
    for protocol, relation in (("paper", np.equal), ("deployed", np.less_equal)):
        scores, thresholds = compute_scores_and_thresholds(judge, rule, protocol, TARGETS)
        flags = judge.sweep_flags(rule, judge.test.signals, protocol, TARGETS)
        assert relation(flags, scores > thresholds[:, None]).all()
        assert (flags[2] == Judge(judge.table, TARGETS[2]).flag_test_rows(rule, protocol)).all()
