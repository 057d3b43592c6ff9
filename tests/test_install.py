"""Tests of the built wheel, extracted outside the checkout, and of the installed command line."""

import zipfile

import nbformat
import pytest
from typer.testing import CliRunner

from nbsupport.cli import app
from nbsupport.study.config.paths import PROJECT_DIRECTORY
from tests.commands import run_module


@pytest.fixture(scope="module")
def site_packages(tmp_path_factory):
    """A directory that contains the extracted wheel."""
    directory = tmp_path_factory.mktemp("site_packages")
    run_module(
        "hatchling", "build", "--target", "wheel", "--directory", directory, cwd=PROJECT_DIRECTORY
    )
    (wheel,) = directory.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(directory)
    return directory


def test_packaged_profile_runs_by_name_in_empty_directory(site_packages, tmp_path):
    run_module(
        "nbsupport", "run", "ci", "--only", "01", cwd=tmp_path, PYTHONPATH=str(site_packages)
    )
    notebook = nbformat.read(tmp_path / "runs/ci/notebooks/01_train_cnn.ipynb", 4)
    assert notebook.metadata.papermill.input_path.startswith(str(site_packages))
    assert (tmp_path / "runs/ci/report.html").exists()


def test_init_copies_files_without_overwriting_and_run_uses_them(site_packages, tmp_path):
    variables = {"PYTHONPATH": str(site_packages)}
    run_module("nbsupport", "init", "project", cwd=tmp_path, **variables)
    for pattern in ("notebooks/*.ipynb", "params/*.yaml"):
        copied = {path.name: path.read_bytes() for path in (tmp_path / "project").glob(pattern)}
        assert copied == {path.name: path.read_bytes() for path in PROJECT_DIRECTORY.glob(pattern)}
    (tmp_path / "project/params/ci.yaml").write_text("settings: {edited: 1}")
    assert "overwrite" in run_module(
        "nbsupport", "init", "project", cwd=tmp_path, status=2, **variables
    )
    error = run_module("nbsupport", "run", "ci", cwd=tmp_path / "project", status=2, **variables)
    assert "edited = '1'" in error


@pytest.mark.parametrize("command", ["run", "scan", "sweep", "init"])
def test_installed_typer_prints_help(command):
    assert "Usage" in CliRunner().invoke(app, [command, "--help"], catch_exceptions=False).output


def test_installed_typer_reports_missing_argument():
    assert "Missing argument" in CliRunner().invoke(app, ["sweep"]).output
