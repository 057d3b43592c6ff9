"""The CI gate on an imbalanced inspection task, with a plain and an adversarially trained model."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from ruamel.yaml import YAML

from nbsupport import InputError, Study
from nbsupport.seeding import use_seed
from nbsupport.study.config.paths import NOTEBOOK_PATHS, PROFILE_PATHS
from nbsupport.study.output.expectations import ExpectationError
from tests.commands import run_module

CLASS_NAMES = ["ok", "scratch", "=crack"]
CLASS_FREQUENCIES = torch.tensor([0.9, 0.08, 0.02])
EPS = 8 / 255
MODEL_SOURCE = """
from torch import nn

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(144, 32), nn.ReLU(), nn.Linear(32, 3))
"""


def generate_images(labels):
    """A defect is a bright patch. Each class also has a texture, which is fainter than `EPS`."""
    textures = torch.randn(3, 1, 12, 12, generator=torch.Generator().manual_seed(0)).sign()
    images = 0.4 + 4 / 255 * textures[labels] + 0.03 * torch.randn(len(labels), 1, 12, 12)
    images[labels == 1, :, 2, 2:4] += 0.4
    images[labels == 2, :, 8:10, 9] += 0.4
    return (255 * images).round().byte()


def train_model(eps):
    namespace = {}
    exec(MODEL_SOURCE, namespace)
    model = namespace["build"]()
    optimiser = torch.optim.Adam(model.parameters(), 0.005)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, 300)
    for _ in range(300):
        labels = torch.arange(96) % 3
        clean = generate_images(labels) / 255
        images = clean + eps * torch.empty_like(clean).uniform_(-1, 1)
        for _ in range(3):  # after a single step, the model would learn to read the perturbation
            loss = F.cross_entropy(model((images.requires_grad_() - 0.4) / 0.1), labels)
            images = images.detach() + 0.7 * eps * torch.autograd.grad(loss, images)[0].sign()
            images = images.clamp(clean - eps, clean + eps)
        optimiser.zero_grad()
        F.cross_entropy(model((images - 0.4) / 0.1), labels).backward()
        optimiser.step()
        schedule.step()
    return model.state_dict()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A directory with the data, three sets of weights, and the shipped gate adapted to two."""
    directory = tmp_path_factory.mktemp("inspection")
    (directory / "inspection_net.py").write_text(MODEL_SOURCE)
    with use_seed(0):
        labels = torch.multinomial(CLASS_FREQUENCIES, 1700, replacement=True)
        pixels = generate_images(labels)[:, 0].numpy()
        weights = {"plain": train_model(0), "robust": train_model(EPS)}
    arrays = {"x_train": pixels[:200], "y_train": labels[:200]}
    np.savez(directory / "parts.npz", **arrays, x_test=pixels[200:], y_test=labels[200:])
    output_layer = {key: weights["robust"][key][[0, 2, 1]] for key in ("3.weight", "3.bias")}
    weights["swapped"] = weights["robust"] | output_layer
    for name, state in weights.items():
        torch.save(state, directory / f"{name}.pt")
        settings = YAML(typ="safe").load(PROFILE_PATHS["gate"])["settings"]
        model = {"source": "inspection_net:build", "weights": f"{name}.pt", "mean": 0.4, "std": 0.1}
        settings |= {"name": name, "data": "parts.npz", "eps": EPS, "device": "cpu"}
        settings["model"] = model | {"classes": CLASS_NAMES}
        settings["parts"] |= {"validation": 100, "calibration": 400, "test": 30}
        settings["attacks"]["only"] = ["APGD-Linf", "Square"]
        settings["standard"] = {"steps": 10, "queries": 50}
        settings["white_box"] |= {"images": 30, "steps": 10}
        YAML(typ="safe").dump({"settings": settings}, directory / f"{name}.yaml")
    return directory


@pytest.fixture(scope="module")
def runs(project):
    """The stderr of the plain model's run, and the stdout of the robust model's."""
    return SimpleNamespace(
        plain=run_module("nbsupport", "run", "plain.yaml", cwd=project, status=3),
        robust=run_module("nbsupport", "run", "robust.yaml", cwd=project),
    )


@pytest.fixture
def in_project(project, monkeypatch):
    monkeypatch.chdir(project)


def test_command_fails_the_plain_model_and_passes_the_robust_one(project, runs):
    assert "cnn_only.robust_adaptive is" in runs.plain
    assert "accuracy" not in runs.plain.partition("misses")[2]
    assert "cnn_only.robust_adaptive/weakest" in runs.robust
    assert "Missed" in (project / "runs/plain/report.html").read_text("utf-8")
    summary = pd.read_csv(project / "runs/robust/summary.csv")
    assert list(summary.detector) == ["fused", "fused_1"]


def test_papermill_fails_the_plain_model_and_passes_the_robust_one(project, runs):
    command = "papermill", NOTEBOOK_PATHS["10"], "out.ipynb", "-f"
    assert "cnn_only.robust_adaptive is" in run_module(
        *command, "plain.yaml", cwd=project, status=1
    )
    run_module(*command, "robust.yaml", cwd=project)


def test_rare_class_is_sampled_and_weighted_back(project, runs):
    by_class = pd.read_csv(project / "runs/plain/by_class.csv").query("detector == 'cnn_only'")
    assert list(by_class["class"]) == ["ok", "scratch", "'=crack"]
    assert by_class.n_attacked.min() >= 8
    frequencies = by_class.n_clean / by_class.n_clean.sum()
    overall = pd.read_csv(project / "runs/plain/cnn_only.csv").robust_oblivious[0]
    assert overall == pytest.approx((frequencies * by_class.robust_oblivious).sum(), abs=2)
    assert (
        "The weakest class in robust_adaptive" in (project / "runs/plain/report.html").read_text()
    )


def test_swapped_outputs_are_rejected_for_their_order(in_project):
    with pytest.raises(InputError, match="class order"):
        Study("swapped.yaml").validate_inputs(["10"])


def evaluate_bounds(name, expect, **overrides):
    study = Study(Study(f"{name}.yaml").settings.model_dump() | {"expect": expect} | overrides)
    return study.gate.evaluate_run(study.directory)


@pytest.mark.parametrize(
    ("owner", "key", "table", "query", "column"),
    [
        ("fused", "fp_all", "summary", "detector == 'fused'", "fp_all"),
        ("cnn_only", "accuracy_low", "cnn_only", "detector == 'cnn_only'", "accuracy_low"),
        ("Square", "success", "attacks", "attack == 'Square'", "success"),
        ("fused", "fp_all/=crack", "by_class", "detector == 'fused' and label == 2", "fp_all"),
        ("fused", "fp_all/1", "by_class", "detector == 'fused' and label == 1", "fp_all"),
        ("fused", "fp_all/weakest", "by_class", "detector == 'fused'", "fp_all"),
        (
            "Square",
            "success/ok",
            "attacks_by_class",
            "attack == 'Square' and label == 0",
            "success",
        ),
    ],
)
def test_bound_reads_its_own_figure(owner, key, table, query, column, runs, in_project):
    expected = pd.read_csv(f"runs/plain/{table}.csv").query(query)[column].max()
    bounds = {"min": expected + 1, "max": expected}
    outcomes = evaluate_bounds("plain", {owner: {key: bounds}})
    assert [outcome.is_met for outcome in outcomes] == [False, True]
    assert f"is {expected:g}," in outcomes[0].description


def test_figure_that_was_not_measured_meets_no_bound(runs, in_project):
    (outcome,) = evaluate_bounds("plain", {"fused": {"hard_all": {"min": 1}}})
    assert not outcome.is_met
    assert outcome.description == "fused.hard_all was not measured, so it misses its min of 1."


@pytest.mark.parametrize("key", ["robust_adaptive", "robust_adaptive/weakest"])
def test_baseline_comparison_fails_only_the_less_robust_model(key, runs, in_project):
    expect = {"cnn_only": {key: {"max_drop": 2}}}
    assert not evaluate_bounds("plain", expect, baseline="runs/robust")[0].is_met
    assert evaluate_bounds("robust", expect, baseline="runs/plain")[0].is_met


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"baseline": "runs/robust", "seed": 1}, "other test images"),
        ({"baseline": "runs/robust", "eps": 0.1}, "`eps` of the baseline"),
        ({"baseline": "runs/plain"}, "own directory"),
        ({"expect.fused.fp_all.max_rise": 1}, "set `baseline`"),
        ({"expect.fused.fp_all/dent.max": 1}, "no label 'dent'"),
        ({"expect.fused.accuracy.min": 1}, "column in expect.fused"),
        ({"expect.magnet.fp_all.max": 1}, "detector or attack in expect"),
        ({"expect.fused.robust_adaptive.min": 0.5}, "in percent"),
        ({"attacks.target_classes": "dent"}, "class in attacks.target_classes"),
    ],
)
def test_invalid_gate_is_rejected_before_the_run(overrides, message, runs, in_project):
    with pytest.raises(InputError, match=message):
        Study("plain.yaml", overrides).validate_inputs(["10"])


def test_notebook_checks_only_the_figures_that_it_saves(runs, in_project, tmp_path, capsys):
    study = Study("plain.yaml", {"out": tmp_path, "expect.fused.fp_all": {"min": 99, "max": 100}})
    study.check_expectations()
    study.save_results(study.scores.tune_detectors())
    with pytest.raises(ExpectationError, match=r"fused\.fp_all is .* under its min of 99"):
        study.check_expectations()
    assert "fused.robust_adaptive is not checked" in capsys.readouterr().out


def test_named_classes_restrict_the_sources_and_the_successes(in_project):
    classes = {"attacks.source_classes": "=crack", "attacks.target_classes": "scratch"}
    study = Study("plain.yaml", classes | {"parts.test": 10, "standard.eps": 0.1})
    rows = study.attacks.get_examples("APGD-Linf").rows
    assert set(rows.label) == {2}
    assert set(rows.predicted[rows.outcome == "successful"]) == {1}
