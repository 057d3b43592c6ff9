"""Detectors and attacks that a profile names: their settings, their data and their mistakes."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from nbsupport import InputError, data
from nbsupport.attacks.plugin import quantise_within_norms
from nbsupport.data.source_order import check_source_order
from nbsupport.seeding import use_seed
from nbsupport.study.config.profiles import load_settings
from tests.study.projects import create_study, generate_images
from tests.test_docs import find_code_block

PLUGINS = """
import numpy
import torch
from my_ideas import fgsm

def supervised(model, images, adversarial_images):
    supervised.examples = adversarial_images
    usual = images.mean(0)
    return lambda x: (x - usual).flatten(1).norm(dim=1)

def needs_many_images(model, images):
    vars(needs_many_images).setdefault("image_counts", []).append(len(images))
    assert len(images) > 50
    return lambda x: x.std((1, 2, 3))

def centred(model, images):
    return lambda x: x.mean((1, 2, 3)) - x.mean()

def constant(model, images):
    return lambda x: torch.ones(len(x))

def shuffled(model, images, labels):
    return fgsm(model, images, labels, 0.02).roll(1, 0)

def too_far(model, images, labels):
    return fgsm(model, images, labels, 0.11)

def cropped(model, images, labels):
    return images[..., 1:]

def unclipped(model, images, labels):
    return images + 1

def unseeded(model, images, labels):
    return images.numpy() + numpy.random.default_rng().integers(0, 5, images.shape) / 255
"""
FILE_READERS = """
import numpy
import tiny_net

def build():
    model, scale = tiny_net.build(), float(numpy.loadtxt("net.txt"))
    model[-1].register_forward_hook(lambda layer, inputs, logits: scale * logits)
    return model

def shifted(model, images, labels):
    return images + round(float(numpy.loadtxt("attack.txt"))) / 255

def scaled(model, images):
    scale = float(numpy.loadtxt("detector.txt"))
    return lambda x: scale * x.mean((1, 2, 3))
"""


@pytest.fixture
def plugin_project(project):
    (project / "my_ideas.py").write_text(find_code_block("own_model", "python", "def knn"))
    (project / "mine.py").write_text(PLUGINS)
    examples = generate_images()[0][100:] + 5
    np.savez("their_attack.npz", x_adv=examples)
    np.savez("swapped.npz", x_adv=examples[[1, 0, *range(2, len(examples))]])


def test_documented_example_runs_with_two_settings(plugin_project):
    Path("example.yaml").write_text(find_code_block("own_model", "yaml", "my_ideas"))
    example = load_settings("example.yaml").model_dump()
    detectors = example["detectors"] | {"my_supervised": "mine:supervised"}
    study = create_study({"detectors": detectors, "attacks.own": example["attacks"]["own"]})
    study.validate_inputs(["09"])
    tuning = study.scores.tune_detectors(["max_softmax", *detectors])
    summary = study.save_results(tuning).set_index("detector")
    scores = pd.read_parquet(study.directory / "scores.parquet")
    differences = scores["own/wide"] - scores["own/near"]
    assert differences.min() >= 0
    assert differences.median() > 0
    assert scores.query("attack == 'my_fgsm'").linf.max() == pytest.approx(25 / 255)
    examples = study.attacks.get_examples("FGSM-0.3", "tuning")
    expected = examples.images[(examples.rows.outcome == "successful").tolist()]
    assert torch.equal(study.fitting.plugins["my_supervised"].load().examples, expected)

    latex, row = (study.directory / "summary.tex").read_text(), summary.loc["my_supervised"]
    interval = f"[{row.fp_all_low:.1f}, {row.fp_all_high:.1f}]"
    assert rf"my\_supervised & {row.fp_all:.1f} {{\tiny {interval}}} & " in latex
    assert re.findall(r"\\(\w+)rule", latex) == ["top", "mid", "bottom"]


@pytest.mark.parametrize(
    ("key", "source", "settings", "message"),
    [
        ("detectors", "mine:centred", {}, "detector bad .* batch"),
        ("detectors", "mine:constant", {}, "detector bad .* constant"),
        ("detectors", "my_ideas:knn", {"n": 3}, "detector bad .* 'n'"),
        ("detectors", "my_ideas:knn", {"labels": [1]}, "detector bad .* the study sets"),
        ("detectors", "my_ideas:knn", {"k": "print('x')"}, r"detectors\.bad\.settings = "),
        ("attacks.own", "my_ideas:fgsm", {}, "attack bad .* 'eps'"),
        ("attacks.own", "mine:shuffled", {}, "attack bad .* order"),
        ("attacks.own", "mine:too_far", {"eps": 0.1}, "attack bad exceeds"),
        ("attacks.own", "mine:too_far", {"eps": 0.5, "norm": 2}, "attack bad .* L2 norm 0.77"),
        ("attacks.own", "mine:cropped", {}, "attack bad .* shape"),
        ("attacks.own", "mine:unclipped", {}, r"attack bad .* \[0, 1\]"),
        ("attacks.own", "swapped.npz", {}, "swapped.npz .* order"),
        ("attacks.own", "their_attack.npz", {"eps": "4/255", "norm": "inf"}, "attack bad exceeds"),
    ],
)
def test_mistake_is_rejected_before_any_attack(key, source, settings, message, plugin_project):
    with pytest.raises(InputError, match=message):
        create_study({f"{key}.bad": {"source": source, "settings": settings}}).validate_inputs(
            ["09"]
        )
    assert not list(Path("runs/.cache").glob("attack-*"))


def test_full_fit_overrules_trial_on_too_few_images(plugin_project, monkeypatch):
    monkeypatch.setattr("nbsupport.study.stages.fitting._TRIAL_IMAGE_COUNT", 20)
    study = create_study({"detectors.large": "mine:needs_many_images"})
    study.validate_inputs(["09"])
    assert study.fitting.plugins["large"].load().image_counts == [20, 100]


def compute_keys(overrides):
    study = create_study(overrides)
    study.validate_inputs(["09"])
    attack, detector = study.attacks.defer_examples("shifted"), study.fitting.defer_fit("scaled")
    return np.array([study.cnn.lazy_network.key, attack.key, detector.key])


@pytest.mark.parametrize(
    ("file_name", "expected_changes"),
    [("net.txt", [1, 1, 1]), ("attack.txt", [0, 1, 0]), ("detector.txt", [0, 0, 1])],
)
def test_file_that_user_code_reads_is_tracked(file_name, expected_changes, plugin_project):
    Path("readers.py").write_text(FILE_READERS)
    for name in ("net.txt", "attack.txt", "detector.txt"):
        Path(name).write_text("2")
    overrides = {"model.source": "readers:build", "detectors.scaled": "readers:scaled"}
    overrides["attacks.own.shifted"] = "readers:shifted"
    original_keys = compute_keys(overrides)
    Path(file_name).write_text("3")
    assert (compute_keys(overrides) != original_keys).tolist() == expected_changes
    Path(file_name).write_text("2.000001")  # as another processor would round
    assert (compute_keys(overrides) == original_keys).all()


def test_attack_with_unseeded_generator_stays_cached(plugin_project):
    studies = [create_study({"attacks.own.random": "mine:unseeded"}) for _ in range(2)]
    assert torch.equal(*(study.attacks.get_examples("random").pixels for study in studies))


@pytest.mark.parametrize("image_count", [16, 300])
def test_source_order_check_accepts_large_changes_and_rejects_shuffles(image_count):
    pixels, indices = (
        data.load_dataset("fashion_sample").images[:image_count],
        torch.arange(image_count),
    )
    images = pixels / 255
    with use_seed(0):
        noise = torch.randn_like(images)
    noisy = [(images + eps * noise.sign()).clamp(0, 1) for eps in (0.01, 0.1, 0.3)]
    transformed = [1 - images, images.flip(2), images.mT, images.roll(3, 3), 0 * images, images / 3]
    for examples in noisy + transformed:
        check_source_order("mine", examples, pixels, indices)
    for examples in noisy:
        with pytest.raises(InputError, match="mine does not keep the order"):
            check_source_order("mine", examples.roll(1, 0), pixels, indices)


@pytest.mark.parametrize("scale", [0.3, 1, 8])
def test_rounding_raises_no_norm_and_keeps_8_bit_images(scale):
    with use_seed(0):
        sources = torch.randint(256, (20, 1, 8, 8)) / 255
        noise = scale / 255 * torch.randn_like(sources) * (torch.rand_like(sources) < 0.8)
    examples = (sources + noise).clamp(0, 1)
    rounded = quantise_within_norms(sources, examples)
    for norm in (0, 2, torch.inf):
        before, after = ((x - sources).flatten(1).norm(norm, dim=1) for x in (examples, rounded))
        assert (after <= before + 1e-6).all()
    assert (rounded - examples).abs().max() <= 1.1 / 255
    on_grid = (255 * examples).round() / 255
    assert torch.equal(quantise_within_norms(sources, on_grid), on_grid)
