"""Small tables of scores with known rates."""

import numpy as np
import pandas as pd

from nbsupport.detectors.calibration import Rule

RULE_A, RULE_B = Rule(("a",)), Rule(("b",))
FLAGGED, UNFLAGGED = 300.0, 0.0  # scores above and below every threshold


def build_rows(part, attack, outcome, a, b=0.0, first_source=0, **columns):
    """Build a row per score in `a`. The family is the prefix of `attack`; `columns` override."""
    suite = attack if attack in ("clean", "hard") else "paper"
    metadata = {"part": part, "suite": suite, "family": attack.split("-")[0], "attack": attack}
    metadata |= {"source": first_source + np.arange(len(a)), "label": 0, "target": -1}
    return pd.DataFrame(metadata | {"predicted": 0, "outcome": outcome, "a": a, "b": b} | columns)


def build_table(*frames):
    """Join `frames` to validation and calibration splits whose scores are 0 to 98."""
    scores = np.arange(99.0)
    clean = [
        build_rows(part, "clean", "correct", scores, scores, first_source)
        for part, first_source in (("validation", 10_000), ("calibration", 20_000))
    ]
    return pd.concat([*clean, *frames], ignore_index=True)


def build_example_table():
    """Clean scores are 0 to 98; the 20 misclassified images score 200 and up."""
    scores, frames = np.arange(99.0), []
    for part in ("validation", "calibration", "tuning", "test"):
        frames += [
            build_rows(part, "clean", "correct", scores, scores),
            build_rows(part, "clean", "wrong", 200 + scores[:20], first_source=99),
        ]
    for part in ("tuning", "test"):
        frames += [
            build_rows(part, "X-1", "successful", [150.0] * 10),
            build_rows(part, "X-2", "successful", [300.0, 0.0] * 20),
            build_rows(part, "X-2", "failed", [300.0, 0, 0, 0], first_source=40),
            build_rows(part, "X-2", "unchanged", [300.0] * 30, first_source=44),
            build_rows(part, "X-3", "unchanged", [0.0]),
            build_rows(part, "Y", "successful", [0.0] * 5, [300.0, 300, 300, 0, 0]),
            build_rows(part, "hard", "successful", [300.0] * 5),
        ]
    return pd.concat(frames, ignore_index=True)
