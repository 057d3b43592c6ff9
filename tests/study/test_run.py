"""The outputs of a full ci run, through the command and through papermill."""

import json
import re

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch

from nbsupport import Study, load_detector, load_model
from nbsupport.detectors import DETECTORS
from nbsupport.study.config.paths import NOTEBOOK_PATHS, PROFILE_PATHS
from tests.commands import run_module
from tests.test_docs import find_code_block


def test_command_prints_summary_and_report_path(run):
    directory, stdout = run
    assert all(name in stdout for name in DETECTORS)
    assert str(directory / "report.html") in stdout


def test_run_directory_holds_every_table(run):
    directory, _ = run
    summary = pd.read_csv(directory / "summary.csv", index_col="detector")
    assert list(summary.index) == [*DETECTORS, "fused_1"]
    rates = summary[["fp", "sae", "fae", "harmonic", "f1", "fp_all", "sae_all", "auroc"]]
    assert ((rates >= 0) & (rates <= 100)).all(axis=None)
    assert summary.auroc["distance_deviation"] > 70
    attacks = pd.read_csv(directory / "attacks.csv")
    study = Study("ci")
    assert list(attacks.attack) == study.attacks.list_attacks()
    assert set(attacks.suite) == set(study.settings.attacks.suites)
    assert (attacks.suite == "paper").sum() == 23
    assert len(pd.read_csv(directory / "by_attack.csv")) == len(summary) * len(attacks)
    scores = pd.read_parquet(directory / "scores.parquet")
    assert scores.groupby("source").part.nunique().max() == 1
    assert (scores.suite != "clean").sum() == attacks.images.sum()
    assert json.loads((directory / "run.json").read_bytes())["seed"] == 0


def test_white_box_attack_passes_sanity_checks(run):
    table = pd.read_csv(run[0] / "white_box.csv", index_col="against")
    assert list(table.index) == ["cnn_only", *DETECTORS]
    assert (table.unbounded == 100).all()
    assert (table.extra.drop("cnn_only") >= 0).all()
    assert table.large["fused"] >= pd.read_csv(run[0] / "fused_swarm.csv").fooled_undetected[0]


def test_saved_detectors_reproduce_false_positive_rates(run):
    study, model = Study.open(run[0]), load_model(run[0])
    splits = ("test", "rest")
    images = torch.cat([study.cnn.images(split) for split in splits])
    weights = torch.cat([study.data.get_clean_weights(split) for split in splits])
    for row in pd.read_csv(run[0] / "summary.csv").itertuples():
        detector = load_detector(run[0] / f"detectors/{row.detector}.safetensors", model)
        rate = 100 * np.average(detector.flag(images), weights=weights)
        assert rate == pytest.approx(row.fp_all, abs=1e-3)


def test_report_embeds_every_figure_and_loads_no_resource(run):
    page = (run[0] / "report.html").read_text("utf-8")
    body = page.partition("<main>")[2].partition("</main>")[0]
    cells = [cell for path in run[0].glob("notebooks/*") for cell in nbformat.read(path, 4).cells]
    outputs = [output.get("data", {}) for cell in cells for output in cell.get("outputs", [])]
    figure_count = sum("application/vnd.plotly.v1+json" in output for output in outputs)
    assert body.count('class="figure"') == figure_count
    assert "<math" in body
    assert not re.search(r' src="(?!data:)', body)
    assert (run[0] / "report.html").stat().st_size < 15e6
    assert "<b>{ci}" not in page


def test_papermill_in_another_process_reproduces_summary(run, tmp_path):
    run_module(
        "papermill", NOTEBOOK_PATHS["04"], "out.ipynb", "-f", PROFILE_PATHS["ci"], cwd=tmp_path
    )
    summary = pd.read_csv(tmp_path / "runs/ci/summary.csv", index_col="detector")
    expected = pd.read_csv(run[0] / "summary.csv", index_col="detector").loc[summary.index]
    assert list(summary.index) == Study("ci").fitting.list_detectors("surrogate", "control")
    # Only notebook 10 measures robust_adaptive.
    columns = [name for name in summary if "robust_adaptive" not in name]
    pd.testing.assert_frame_equal(summary[columns], expected[columns], check_dtype=False)


def test_documented_example_reads_scores_table(run, capsys):
    exec(find_code_block("outputs", "python").replace("runs/quick", str(run[0])), {})
    false_positive_rate, detection_rate = map(float, capsys.readouterr().out.split()[-2:])
    assert false_positive_rate < 25 < detection_rate
