"""One record adds a detector or a suite of attacks to the whole study."""

import pandas as pd
import pytest

from nbsupport import explore
from nbsupport.attacks.suites import AttackVariant
from nbsupport.detectors import DETECTORS
from nbsupport.detectors.calibration import Rule
from nbsupport.detectors.scorer import Scorer
from nbsupport.detectors.spec import DetectorSpec
from nbsupport.study.config.suites import SUITES, SuiteSpec
from tests.study.projects import create_study


class BrightnessScorer(Scorer):
    training_mean: float

    def list_candidate_rules(self):
        return [Rule(("brightness",))]

    def compute_signals(self, batch, names):
        return [(batch.images.mean((1, 2, 3)) - self.training_mean).abs()]


def fit_brightness(network, training_images, validation_images):
    return BrightnessScorer(training_images.float().mean().item())


def build_custom_variants(settings):
    return [AttackVariant("Custom", "Custom", "fgsm", {"eps": 0.25})]


def test_new_records_reach_tables_explorer_and_white_box_attack(project, monkeypatch):
    monkeypatch.setitem(DETECTORS, "brightness", DetectorSpec(fit_brightness))
    monkeypatch.setitem(SUITES, "custom", SuiteSpec(build_custom_variants))
    study = create_study(
        {"attacks": {"suites": ["paper", "custom"], "only": ["FGSM-0.3", "Custom"]}}
    )
    tuning = study.scores.tune_detectors(["brightness"])
    study.save_results(tuning)

    training_mean = study.fitting.get_scorer("brightness").training_mean
    assert training_mean == pytest.approx(study.cnn.images("training").mean().item())
    summary = pd.read_csv(study.directory / "summary.csv", index_col="detector")
    assert 0 <= summary.custom_all["brightness"] <= 100
    by_attack = pd.read_csv(study.directory / "by_attack.csv")
    assert "Custom" in set(by_attack.query("detector == 'brightness'").attack)
    assert (study.directory / "detectors/brightness.safetensors").exists()
    rates = explore(study).compute_rates(detector="brightness", attacks="custom")
    assert rates.sae["Custom"] == pytest.approx(summary.custom_all["brightness"], abs=1e-3)
    assert "brightness" in set(study.white_box.run_attacks(tuning).against)
