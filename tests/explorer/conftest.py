import sys

import numpy as np
import pytest

from nbsupport.storage import save_file
from tests.explorer.views import CLASS_NAMES, DETECTORS, RUN_NAME
from tests.study import projects

SETTINGS = {
    "name": RUN_NAME,
    "eps": "2/255",
    "only_detectors": DETECTORS,
    "attacks": {"suites": ["paper"], "only": ["DeepFool", "FGSM-0.1", "FGSM-0.2", "FGSM-0.3"]},
    "parts": {"validation": 20, "calibration": 45, "attacker": 0, "tuning": 12, "test": 45},
    "surrogates": {"spaces": ["raw", "pca4"]},
    "baselines": {"robust_surrogate_steps": 30},
}


@pytest.fixture(scope="module")
def tiny_study(tmp_path_factory):
    """A run with markup in its names and adaptive examples, beside a run named `other`."""
    directory = tmp_path_factory.mktemp("project")
    projects.write_project(directory)
    np.savez(directory / "images.npz", **np.load(directory / "images.npz"), classes=CLASS_NAMES)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        monkeypatch.setattr(sys, "path", list(sys.path))
        other = projects.create_study({"name": "other", "only_detectors": ["bright"]})
        other.save_results(other.scores.tune_detectors())
        study = projects.create_study(SETTINGS)
        tuning = study.scores.tune_detectors(["max_softmax"])
        study.save_table("white_box_attempts", study.white_box.run_attacks(tuning))
        examples = {"max_softmax": study.white_box.get_examples("max_softmax", tuning)}
        save_file(examples, study.directory / "white_box_examples.safetensors")
        study.save_results(study.scores.tune_detectors())
        yield study
