"""A user's network, images, detector and attacks, in a directory outside the checkout."""

import io
import sys

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image

from nbsupport import InputError, Study, data, load_model
from nbsupport.seeding import use_seed
from tests.commands import run_module
from tests.test_docs import find_code_block

NETWORK = """
from torch import nn

def build(width):
    print("building")
    layers = [nn.Conv2d(3, width, 5, 3), nn.ReLU(), nn.Dropout(0.1), nn.Conv2d(width, 16, 3)]
    return nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(16 * 24, 3))

def fit_numpy_detector(model, images, power):
    return lambda x: x.numpy().std((1, 2, 3)) ** power

def invert(model, images, labels):
    return 1 - images
"""
PROFILE = """
settings:
  data: my images
  model: {source: my_net.py:build, arguments: {width: 8}, weights: last.pt, mean: 0.3, std: 0.4}
  notebooks: [1, 2, 9, 10, 11]
  parts: {validation: 50, calibration: 60, attacker: 80, tuning: 10, test: 20}
  attacks:
    only: [FGSM-0.1, DeepFool]
    own: {inverted: "my_net:invert", theirs: theirs.npz}
  detectors:
    near: "my_ideas:knn"
    spread: {source: "my_net:fit_numpy_detector", settings: {power: 2, check_direction: false}}
  standard: {steps: 10, queries: 50, transfer_epochs: 1}
  surrogates: {spaces: [pca16]}
  baselines: {magnet_steps: 20, pixelcnn_steps: 5, pixelcnn_width: 6, pixelcnn_depth: 0}
  white_box: {images: 2, steps: 10}
  swarm: {images: 2, queries: 20}
  expect: {fused: {fp_all: {max: 50}}, max_softmax: {sae_all: {min: 99.9}}}
"""
CLASSES = {"<img src=x onerror=alert(1)>": 1, "=shoe": 7, "bag": 8}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Colour images that are not square, in directories named with markup, and a checkpoint."""
    directory, sample = tmp_path_factory.mktemp("project"), data.load_dataset("fashion_sample")
    (directory / "my_net.py").write_text(NETWORK)
    (directory / "my_ideas.py").write_text(find_code_block("own_model", "python", "def knn"))
    (directory / "mine.yaml").write_text(PROFILE, "utf-8-sig", newline="\r\n")
    split_images = {"train": [], "test": []}
    for name, label in CLASSES.items():
        grey = sample.images[sample.labels == label][:150, :, :, 4:24]
        colour = torch.cat([grey, grey // 2, 255 - grey], 1)
        for split, images in zip(split_images, colour.split([90, 60]), strict=True):
            (directory / "my images" / split / name).mkdir(parents=True)
            split_images[split].append(images)
            for index, image in enumerate(images.permute(0, 2, 3, 1).numpy()):
                Image.fromarray(image).save(
                    directory / "my images" / split / name / f"{index:03}.png"
                )
    namespace = {}
    exec(NETWORK, namespace)
    with use_seed(0):
        model, images = namespace["build"](8), (torch.cat(split_images["train"]) / 255 - 0.3) / 0.4
        optimiser = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(25):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(images), torch.arange(270) // 90).backward()
            optimiser.step()
    state = {f"module.{key}": value for key, value in model.state_dict().items()}
    torch.save({"epoch": 25, "model_state_dict": state}, directory / "last.pt")
    flipped = torch.cat(split_images["test"]).flip(2).permute(0, 2, 3, 1)
    np.savez(directory / "theirs.npz", x_adv=flipped.numpy())
    return directory


@pytest.fixture(scope="module")
def run_stderr(project):
    return run_module("nbsupport", "run", "mine.yaml", cwd=project, status=3)


@pytest.fixture
def enter_project(project, monkeypatch):
    monkeypatch.chdir(project)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_failed_expectation_is_reported_after_outputs_are_written(project, run_stderr):
    assert "max_softmax.sae_all is" in run_stderr
    assert "under its min of 99.9" in run_stderr
    assert "fused.fp_all" not in run_stderr
    assert "<img src=x" not in (project / "runs/mine/report.html").read_text("utf-8")


def test_plugin_detectors_and_attacks_are_in_every_table(project, run_stderr):
    tables = {
        name: pd.read_csv(project / f"runs/mine/{name}.csv")
        for name in ("by_attack", "white_box", "summary")
    }
    assert {"inverted", "theirs"} <= set(tables["by_attack"].query("detector == 'near'").attack)
    assert {"near", "spread"} <= set(tables["white_box"].against) & set(tables["summary"].detector)
    assert tables["summary"].own_all.notna().all()


def test_calibration_excludes_training_images_and_precomputed_sources(
    project, run_stderr, enter_project
):
    scores = pd.read_parquet(project / "runs/mine/scores.parquet")
    assert scores.source.min() >= 270  # the first 270 are the training set
    calibration_sources = set(scores.query("part == 'calibration'").source)
    assert calibration_sources.isdisjoint(scores.query("suite == 'own'").source)
    study = Study.open("runs/mine")
    examples = study.attacks.get_examples("theirs")
    assert torch.equal(
        examples.images.flip(2), study.cnn.images(torch.tensor(examples.rows.source.tolist()))
    )
    images = study.cnn.images("test")
    assert torch.equal(load_model("runs/mine")(images), study.cnn.model(images))


def test_scan_uses_external_model_and_keeps_its_output_out_of_csv(project, run_stderr):
    stdout = run_module("nbsupport", "scan", "runs/mine", "my images/test/=shoe", cwd=project)
    table = pd.read_csv(io.StringIO(stdout))
    assert len(table) == 60
    assert table["class"].mode()[0] == "'=shoe"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": "my images/test"}, "model.unseen=true"),
        ({"model.arguments.width": 9}, "weights do not fit"),
        ({"model.arguments.depth": 9}, "model.arguments"),
        ({"model.classes": [*reversed(CLASSES)]}, "class order"),
        ({"model.classes": [*CLASSES, "hat"]}, "has 3 classes, but model.classes names 4"),
        ({"parts.calibration": 10}, "at least 19 calibration images"),
    ],
)
def test_settings_that_would_bias_rates_raise_input_error(
    changes, message, enter_project, tmp_path
):
    with pytest.raises(InputError, match=message):
        Study("mine.yaml", changes | {"out": tmp_path}).validate_inputs(["09"])


def test_transformer_with_1000_classes_and_large_images_lists_skipped_methods(tmp_path):
    with use_seed(0):
        model = timm.create_model("test_vit", img_size=112).eval()
        pixels = (255 * torch.rand(150, 3, 1, 1) * torch.rand(150, 3, 112, 112)).byte()
    torch.save(model.state_dict(), tmp_path / "vit.pt")
    labels = model(pixels / 255).argmax(1)
    np.savez(tmp_path / "set.npz", x_train=pixels.numpy(), y_train=labels.numpy())
    model_settings = {"pretrained": "test_vit", "weights": tmp_path / "vit.pt", "mean": 0, "std": 1}
    model_settings |= {"arguments": {"img_size": 112}, "unseen": True, "layers": "blocks.2.mlp.fc1"}
    parts = {"validation": 30, "calibration": 30, "attacker": 0, "tuning": 5, "test": 5, "rest": 0}
    attacks = {"only": ["FGSM-0.3", "JSMA"], "suites": "paper"}
    values = {
        "model": model_settings,
        "parts": parts,
        "attacks": attacks,
        "surrogates": {"spaces": "raw"},
    }
    study = Study(values | {"data": str(tmp_path / "set.npz"), "out": tmp_path / "run"})
    study.validate_inputs(["04"])
    assert set(study.list_skipped()) >= {"JSMA", "raw", "svm", "pixeldefend"}
    tuning = study.scores.tune_detectors(["joint", "pixeldefend", "fused", "mahalanobis"])
    assert set(tuning.rules) == {"joint", "fused", "mahalanobis"}
    assert tuning.rules["mahalanobis"].signals == ["mahalanobis/model.blocks.2.mlp.fc1"]
    study.save_results(tuning)
    assert torch.allclose(load_model(tmp_path / "run")(pixels[:2] / 255), model(pixels[:2] / 255))
