"""From a run's saved detectors to one in service."""

import pytest
import torch

import nbsupport
from tests.study.projects import create_study, generate_images
from tests.test_docs import find_code_block


def test_saved_detector_is_rewritten_only_if_it_would_change(project):
    def save_detector(fp=None):
        study = create_study()
        study.save_results(study.scores.tune_detectors(["max_softmax"], fp))
        return study.directory / "detectors/max_softmax.safetensors"

    path = save_detector()
    written = path.stat().st_mtime_ns
    assert save_detector().stat().st_mtime_ns == written
    path.write_bytes(b"truncated")
    repaired = save_detector().read_bytes()
    assert len(repaired) > 1000
    assert save_detector(0.2).read_bytes() != repaired
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("hashes_text", [None, "{}", '{"max_softmax": 1}', "[", "[]"])
def test_rerun_keeps_detector_that_user_saved_over_its_own(hashes_text, project, capsys):
    study = create_study()
    tuning = study.scores.tune_detectors(["max_softmax"])
    study.save_results(tuning)
    path = study.directory / "detectors/max_softmax.safetensors"
    nbsupport.load_detector(path, study.cnn.model).at(0.3).save(path)
    if hashes_text:
        (study.directory / "detector_hashes.json").write_text(hashes_text)
    study.save_results(tuning)
    (kept_path,) = set(path.parent.iterdir()) - {path}
    assert kept_path.name in capsys.readouterr().out
    rates = [nbsupport.load_detector(item, study.cnn.model).fp for item in (path, kept_path)]
    assert rates == [study.settings.fp, 0.3]


def test_documented_service_example_runs(project):
    study = create_study()
    study.save_results(study.scores.tune_detectors(["fused"]))
    traffic, images = (generate_images(seed)[0] for seed in (1, 2))
    namespace = {"clean_traffic": traffic, "images": images}
    exec(find_code_block("library", "python", "recalibrate_threshold"), namespace)
    detector = namespace["detector"]
    assert 0.02 < detector.flag(traffic).mean() <= 0.05
    expected = study.cnn.network.predict(torch.from_numpy(images[~detector.flag(images)]))
    assert namespace["accepted_classes"].tolist() == expected.tolist()
