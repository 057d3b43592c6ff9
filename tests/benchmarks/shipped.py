"""One detector under our adaptive attack and then the reference's, without a whole study.

`python -m tests.benchmarks.shipped cifar10 fused` publishes its row for docs/results.md. It needs
`pyautoattack`.
"""

from pathlib import Path

import pandas as pd
import torch
import typer

import nbsupport
from nbsupport.detectors.cascade import flag_images
from nbsupport.detectors.evasion import attack_within_budget, select_closest
from nbsupport.detectors.fitting import calibrate_on_images
from tests.benchmarks.certified import EvasionClassifier, attack_with_reference

RESULTS_DIRECTORY = Path(__file__).parents[2] / "docs" / "results"


def _find_robust_images(detector, task):
    """Return the indices of the unflagged images on which no adaptive attacker evades."""
    is_unflagged = ~flag_images(detector, task.images)
    examples = attack_within_budget(detector.network, detector, task, is_unflagged, False)
    is_unchanged = (select_closest(task.images, examples.values()) == task.images).flatten(1).all(1)
    return (is_unflagged & is_unchanged).nonzero()[:, 0]


@torch.no_grad()
def main(profile: str, name: str, images: int = 50, steps: int = 40, reference_images: int = 10):
    study = nbsupport.Study(profile, {"white_box.images": images, "white_box.steps": steps})
    cnn, task, scorer = study.cnn, study.white_box.task, study.fitting.get_scorer(name)
    rule, splits = scorer.list_candidate_rules()[0], map(cnn.images, ("validation", "calibration"))
    detector = calibrate_on_images(cnn.network, scorer, rule, *splits, study.settings.fp)
    robust = _find_robust_images(detector, task)
    row = {"n_adaptive": len(task.images), "steps": steps, "robust": len(robust)}
    print(row, flush=True)
    if len(sample := robust[:reference_images]):
        classifier = EvasionClassifier(detector, task.images[sample], task.labels[sample])
        with torch.enable_grad():
            row |= attack_with_reference(classifier, task.eps)
    path = RESULTS_DIRECTORY / profile / f"shipped_{name}.csv"
    pd.DataFrame([row]).to_csv(path, index=False, float_format="%.6g")


if __name__ == "__main__":
    typer.run(main)
