"""Certificates in a run: its tables, findings and scan, and the attacks that can fail it."""

import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

from nbsupport.cli import app
from nbsupport.errors import SoundnessError
from nbsupport.robust import radius
from nbsupport.study.output.findings import summarise_findings
from nbsupport.study.output.metrics import read_table
from tests.study.projects import create_study, generate_images

NAME = "robust_surrogate"
OVERRIDES = {
    "only_detectors": [NAME, "max_softmax"],
    "baselines.robust_surrogate_steps": 40,
    "white_box": {"images": 6, "steps": 10, "certificates": 5},
}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("certification_cache")


def tune_study(cache, overrides=None):
    study = create_study(OVERRIDES | {"cache": cache} | (overrides or {}))
    return study, study.scores.tune_detectors()


def test_tables_findings_and_expectations_report_the_radii(project, cache):
    bounds = {"robust_certified": {"min": 1}, "robust_certified/weakest": {"max": 100}}
    expect = {NAME: bounds, "cnn_only": {"robust_certified": {"min": 1}}}
    study, tuning = tune_study(cache, {"expect": expect})
    summary = study.save_results(tuning).set_index("detector")
    images = study.cnn.images(study.cnn.get_correct_indices("test"))
    radii = study.scores.get_detector(NAME, tuning).certify_radius(images)
    by_image = read_table(study.directory, "by_image").set_index("detector")
    assert (by_image.certified_levels[NAME] / 255).tolist() == radii.tolist()
    expected = {NAME: 100 * (radii >= 8 / 255).mean(), "max_softmax": 0, "cnn_only": 0}
    assert summary.robust_certified.to_dict() == pytest.approx(expected)
    outcomes = study.gate.evaluate_run(study.directory)
    assert [outcome.is_met for outcome in outcomes] == [True, True, False]
    findings = summarise_findings(study.directory, study.settings)[0]
    assert findings.key_figures[1].sentence.startswith(f"With {NAME}, {expected[NAME]:.1f}% (")
    assert findings.notes[-1].startswith(f"{NAME}: certified training")


def test_findings_claim_no_certificate_without_one(project, cache):
    study, tuning = tune_study(cache, {"only_detectors": ["max_softmax"]})
    study.save_results(tuning)
    assert study.check_certificates(tuning).empty
    findings = summarise_findings(study.directory, study.settings)[0]
    assert not any("certif" in figure.sentence for figure in findings.key_figures)


@pytest.mark.parametrize("selection", [5, "sample"])
def test_sound_certificates_withstand_the_attacks(selection, project, cache):
    study, tuning = tune_study(cache, {"white_box.certificates": selection})
    study.check_certificates(tuning)
    (row,) = read_table(study.directory, "soundness").itertuples()
    levels = study.certification.certify_test_images(tuning)[NAME]
    sample_count = (levels[study.white_box.source_indices.numpy()] > 0).sum()
    assert row.n_attacked == (sample_count if selection == "sample" else selection)
    assert (row.n_certified, row.n_evaded) == ((levels > 0).sum(), 0)
    assert row.min_slack > 0


def test_unsound_bound_fails_the_run(project, tmp_path, monkeypatch):
    build_interval = radius.build_input_interval
    monkeypatch.setattr(radius, "build_input_interval", lambda x, eps: build_interval(x, eps / 3))
    study, tuning = tune_study(tmp_path / "cache")
    with pytest.raises(SoundnessError, match=f"{NAME} is unsound"):
        study.check_certificates(tuning)
    (row,) = read_table(study.directory, "soundness").itertuples()
    assert row.n_evaded > 0 > row.min_slack
    study.save_table("white_box_attempts", study.white_box.run_attacks(tuning))
    with pytest.raises(SoundnessError, match="attack evades at"):
        study.save_results(tuning)
    assert read_table(study.directory, "summary").empty


def test_scan_certifies_only_unflagged_images_of_the_input_size(project, cache):
    study, tuning = tune_study(cache)
    study.save_results(tuning)
    detector, directory = study.scores.get_detector(NAME, tuning), project / "scanned"
    noise = np.random.default_rng(0).integers(256, size=(100, 1, 7, 7), dtype=np.uint8)
    pixels = np.r_[generate_images(seed=1)[0][:5], noise[detector.flag(noise)][:1]]
    directory.mkdir()
    for index, array in enumerate(pixels):
        Image.fromarray(array[0]).save(directory / f"{index}.png")
    Image.fromarray(pixels[0, 0]).resize((14, 14)).save(directory / "resized.png")

    def scan_radii(*options):
        arguments = ["scan", str(study.directory), str(directory), *options]
        table = pd.read_csv(io.StringIO(CliRunner().invoke(app, arguments).stdout), dtype=str)
        assert table.columns[-1] == "certified_radius"
        return list(map(float, table.certified_radius))

    expected = detector.certify_radius(pixels)
    assert expected[0] > 0 == expected[5]
    assert scan_radii("--detector", NAME) == [*expected, 0]
    assert scan_radii("--detector", NAME, "--no-certify") == [0] * 7
    assert scan_radii("--detector", "max_softmax") == [0] * 7
