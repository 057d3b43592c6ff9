"""The manual's examples run, and its tables agree with the code and the published results."""

import inspect
import re
import subprocess
import sys

import pytest
from pydantic import BaseModel

import nbsupport
from nbsupport.attacks import ATTACKS
from nbsupport.detectors import DETECTORS
from nbsupport.study.config.paths import PROFILE_PATHS, PROJECT_DIRECTORY
from nbsupport.study.config.profiles import load_settings, parse_assignments
from nbsupport.study.config.settings import Settings
from nbsupport.study.output.metrics import build_schemas, parse_metric


def read_page(name):
    """Return the text of docs/`name`.md."""
    return (PROJECT_DIRECTORY / "docs" / f"{name}.md").read_text("utf-8")


def find_code_block(name, language, substring=""):
    """Return the first `language` code block of page `name` that contains `substring`."""
    blocks = re.findall(f"```{language}\n(.*?)```", read_page(name), re.DOTALL)
    return next(block for block in blocks if substring in block)


def iterate_keys(section, prefix=""):
    """Yield the dotted name of every leaf setting in `section`."""
    for name, value in section:
        yield from (
            iterate_keys(value, f"{name}.") if isinstance(value, BaseModel) else [prefix + name]
        )


def test_every_setting_profile_and_detector_is_documented():
    documented_keys = re.findall(
        r"^\| `(\S+)` \|", read_page("settings").partition("## Every key")[2], re.MULTILINE
    )
    assert documented_keys == list(iterate_keys(Settings()))
    assert all(f"`{name}`" in read_page("settings") for name in PROFILE_PATHS)
    assert all(f"`{name}`" in read_page("library") for name in DETECTORS)


@pytest.mark.parametrize("name", ATTACKS)
def test_attack_is_documented_with_its_settings(name):
    (row,) = re.findall(rf"^\|[^|]*`{name}`[^|]*\|(.*)", read_page("library"), re.MULTILINE)
    parameters = inspect.signature(ATTACKS[name].function).parameters.values()
    settings = {item.name for item in parameters if item.kind is item.KEYWORD_ONLY}
    # `until_success` serves only the universal attack's inner loop.
    assert settings - {"until_success"} <= set(re.findall(r"`(\w+)[=`]", row))


def test_documented_defaults_match_settings():
    documented_defaults = dict(
        re.findall(r"^\| `(\S+)` \| `(.+?)` \|", read_page("settings"), re.MULTILINE)
    )
    assignments = parse_assignments(
        [
            f"{key}={value}"
            for key, value in documented_defaults.items()
            if key in iterate_keys(Settings())
        ]
    )
    assert len(assignments) > 40
    assert load_settings({}, assignments) == Settings()


@pytest.mark.parametrize("name", ["settings", "own_model", "ci", "sweeps"])
def test_example_profiles_load(name, tmp_path):
    for block in re.findall("```yaml\n(.*?)```", read_page(name), re.DOTALL):
        (tmp_path / "profile.yaml").write_text(block)
        assert load_settings(tmp_path / "profile.yaml").model_fields_set > {"name"}


def test_example_bounds_name_existing_figures(tmp_path):
    (tmp_path / "profile.yaml").write_text(find_code_block("ci", "yaml", "expect"))
    expect = load_settings(tmp_path / "profile.yaml").expect
    study = nbsupport.Study("quick")
    class_names = study.data.dataset.class_names
    schemas = build_schemas(list(DETECTORS), list(study.attacks.variants), class_names)
    metrics = [parse_metric(owner, key, schemas) for owner in expect for key in expect[owner]]
    assert {metric.table.name for metric in metrics} >= {"cnn_only", "by_class", "attacks"}


def test_relative_links_and_anchors_resolve():
    for path in [*PROJECT_DIRECTORY.glob("*.md"), *PROJECT_DIRECTORY.glob("docs/*.md")]:
        for target, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text("utf-8")
        ):
            target_path = path.parent / target if target else path
            assert target_path.exists(), f"{path.name}: {target}"
            headings = (
                re.findall("^#+ (.*)", target_path.read_text("utf-8"), re.MULTILINE)
                if anchor
                else []
            )
            anchors = [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
            assert not anchor or anchor in anchors, f"{path.name}: {target}#{anchor}"


def test_library_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(find_code_block("library", "python"), {})
    detection_rate, false_positive_rate = map(float, capsys.readouterr().out.split())
    assert 0 <= false_positive_rate < 0.3
    assert 0 <= detection_rate <= 1


def test_readme_example_runs(study, model, correct):
    namespace = {"nbsupport": nbsupport, "model": model, "images": correct[0], "labels": correct[1]}
    namespace["train_images"], namespace["calibration_images"] = map(
        study.cnn.images, ("training", "calibration")
    )
    exec(find_code_block("../README", "python"), namespace)
    adversarial_scores, clean_scores = map(
        namespace["detector"].score, (namespace["adv"].images, correct[0])
    )
    assert adversarial_scores.mean() > clean_scores.mean()


def test_results_page_matches_build_output():
    command = [sys.executable, PROJECT_DIRECTORY / "docs/results/build.py", "--check"]
    assert subprocess.run(command).returncode == 0
