import numpy as np
import pandas as pd
import pytest

from nbsupport.evaluation.judge import Judge
from tests.evaluation.score_tables import RULE_A, build_rows


@pytest.fixture(scope="module")
def judge():
    """Class 1 is 4% of the images and has the highest clean scores."""
    generator, frames = np.random.default_rng(0), []
    for part in ("validation", "calibration", "test"):
        classes = (np.arange(5000) < 200).astype(int)
        scores = generator.normal(3 * classes)
        frames.append(
            build_rows(part, "clean", "correct", scores, label=classes, predicted=classes)
        )
    scores, weights = generator.normal(2.5 + classes), 1 + 3 * classes
    frames.append(build_rows("test", "X", "successful", scores, predicted=classes, weight=weights))
    return Judge(pd.concat(frames), 0.05)


def test_only_deployed_protocol_caps_the_rate_of_a_rare_class(judge):
    is_rare = judge.test.rows.label == 1
    paper, deployed = (judge.flag_test_rows(RULE_A, name) for name in ("paper", "deployed"))
    assert (paper == (judge.test.signals["a"] > judge.compute_threshold(RULE_A, "paper"))).all()
    assert paper[is_rare].mean() > 0.7
    assert deployed[is_rare].mean() == pytest.approx(3 * judge.fp, abs=0.07)
    assert judge.test.fp_all(deployed) <= 100 * judge.fp
