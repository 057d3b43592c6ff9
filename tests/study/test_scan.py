import io
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import nbsupport
from nbsupport import data, storage
from nbsupport.cli import app
from nbsupport.data.image_directory import load_image_directory
from nbsupport.data.preprocessing import Preprocessing
from nbsupport.models.architectures import build_model
from nbsupport.study.commands.scan import Scanner
from nbsupport.study.output.saved import SavedModel, read_saved_model


@pytest.fixture(scope="module")
def pixels():
    return data.load_dataset("fashion_sample").images[:400]


@pytest.fixture(scope="module")
def run_directory(pixels, tmp_path_factory):
    """The files that `scan` needs, for an untrained network."""
    directory, size = tmp_path_factory.mktemp("run"), {"depth": 4, "width": 4}
    (directory / "run.json").write_text(json.dumps({"settings": {"model": size}}))
    model = build_model("simplenet", 1, 3, **size, seed=0).eval()
    storage.save_file(
        SavedModel(model.state_dict(), 1, ["a", "b", "c"]), directory / "model.safetensors"
    )
    for name in ("fused", "max_softmax"):
        detector = nbsupport.fit_detector(name, model, pixels[100:300], pixels[300:], fp=0.2)
        detector.save(directory / f"detectors/{name}.safetensors")
    return directory


@pytest.fixture
def image(pixels):
    return Image.fromarray(pixels[0, 0].numpy())


def run_scan(*arguments):
    result = CliRunner().invoke(app, ["scan", *map(str, arguments)])
    return result, pd.read_csv(io.StringIO(result.stdout or "file"))


def save_images(arrays, directory):
    directory.mkdir(exist_ok=True)
    for index, array in enumerate(arrays):
        Image.fromarray(array).save(directory / f"{index:02}.png")


def load_detector(run_directory, name="fused"):
    model = nbsupport.load_model(run_directory)
    return nbsupport.load_detector(run_directory / f"detectors/{name}.safetensors", model)


@pytest.mark.parametrize("name", ["fused", "max_softmax"])
def test_files_get_the_decisions_of_their_pixels(name, run_directory, pixels, tmp_path):
    images = torch.cat([pixels[:12], 255 - pixels[:12]])
    save_images(images[:, 0].numpy(), tmp_path)
    result, table = run_scan(run_directory, tmp_path, "--detector", name)
    detector = load_detector(run_directory, name)
    assert result.exit_code == 0
    assert list(table.columns[:4]) == ["file", "predicted", "p_value", "flagged"]
    assert table.predicted.tolist() == detector.network.predict(images / 255).tolist()
    assert table.flagged.tolist() == detector.flag(images).tolist()
    assert table.p_value.tolist() == pytest.approx(detector.p_value(images), rel=1e-5)
    assert not table.resized.any()


@pytest.mark.parametrize("encoding", ["12-bit", "alpha", "timm"])
def test_files_are_read_as_the_run_read_its_data(encoding, run_directory, pixels, tmp_path):
    arrays, keywords = pixels[:8, 0].numpy(), {}
    if encoding == "12-bit":
        arrays = arrays.astype(np.uint16) * 16
    elif encoding == "alpha":
        arrays = np.stack([np.full_like(arrays, 255), arrays], -1)
    else:
        keywords = {"timm_transform": {"crop_pct": 0.9, "interpolation": "bicubic"}}
    save_images(arrays, tmp_path / "data")
    dataset = load_image_directory(tmp_path / "data", labelled=False, **keywords)
    copy = shutil.copytree(run_directory, tmp_path / "run")
    saved_model = replace(read_saved_model(copy), preprocessing=dataset.preprocessing)
    storage.save_file(saved_model, copy / "model.safetensors")
    expected = pytest.approx(load_detector(copy).p_value(dataset.images), rel=1e-5)
    table = run_scan(copy, tmp_path / "data")[1]
    assert table.p_value.tolist() == expected
    assert set(table.resized) == {encoding == "timm"}
    assert run_scan(run_directory, tmp_path / "data")[1].p_value.tolist() != expected


def test_preprocessed_files_skip_timm_transform(run_directory, pixels, image, tmp_path):
    save_images(pixels[:4, 0].numpy(), tmp_path / "data")
    image.resize((60, 40)).save(tmp_path / "data/photograph.png")
    copy = shutil.copytree(run_directory, tmp_path / "run")
    preprocessing = Preprocessing(timm_transform={"crop_pct": 0.8})
    storage.save_file(
        replace(read_saved_model(copy), preprocessing=preprocessing), copy / "model.safetensors"
    )
    default_result, default_table = run_scan(copy, tmp_path / "data")
    assert default_table.resized.all()
    assert "4 images already had the network's size" in default_result.stderr
    result, table = run_scan(copy, tmp_path / "data", "--preprocessed")
    assert table.resized.tolist() == [False] * 4 + [True]
    expected = [*load_detector(copy).p_value(pixels[:4]), default_table.p_value[4]]
    assert table.p_value.tolist() == pytest.approx(expected, rel=1e-5)
    assert "--preprocessed" not in result.stderr


def test_unreadable_files_are_reported_and_do_not_affect_others(run_directory, image, tmp_path):
    image.save(tmp_path / "a.png")
    image.convert("RGB").save(tmp_path / "no suffix", "BMP")
    image.resize((90, 60)).save(tmp_path / "z.png")
    (tmp_path / "truncated.png").write_bytes((tmp_path / "a.png").read_bytes()[:90])
    (tmp_path / "huge.pgm").write_bytes(b"P5 13000 13000 255 ")
    (tmp_path / "broken.png").symlink_to("nowhere")
    (tmp_path / "cycle.png").symlink_to("cycle.png")
    os.mkfifo(tmp_path / "pipe.png")
    for name in ("notes.txt", "._a.png", "weights.h5"):
        (tmp_path / name).write_text("not an image")
    result, table = run_scan(run_directory, tmp_path, tmp_path / "missing.png")
    assert result.exit_code == 1
    assert table.resized.tolist() == [False, False, True]
    assert table.p_value[0] == table.p_value[1]
    for name in ("truncated.png", "huge.pgm", "broken.png", "cycle.png", "missing.png"):
        assert f"{name} cannot be read" in result.stderr
    assert "Checked 3 images; 5 could not be read. Skipped 3 files" in result.stderr


def test_directory_without_images_is_an_error(run_directory, tmp_path):
    (tmp_path / "scan.dcm").write_text("not an image")
    result, _ = run_scan(run_directory, tmp_path)
    assert result.exit_code == 2
    assert "Skipped 1 files that are not images" in result.stderr
    assert "scan.dcm" in result.stderr


def test_each_file_is_scanned_once_under_its_real_name(run_directory, image, tmp_path):
    directories = [tmp_path / str(index) for index in range(9)]
    for directory in directories:
        directory.mkdir()
        image.save(directory / "real.png")
        (directory / "alias.png").symlink_to("real.png")
        for other in (tmp_path, *directories):
            (directory / f"link_{other.name}").symlink_to(other)
    table = run_scan(run_directory, tmp_path, *directories, directories[0] / "real.png")[1]
    assert table.file.tolist() == [str(directory / "real.png") for directory in directories]
    assert len(run_scan(run_directory, directories[0])[1]) == 9


def test_file_names_are_escaped_and_remain_paths(run_directory, image, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["=1+1.png", "-2.png", "@a.png", " =b.png", 'c,"d"\n.png', "é.png", "e;=1.png"]
    for name in names:
        image.save(name)
    result, table = run_scan(run_directory, ".")
    assert '\n"e;=1.png",' in result.stdout
    assert not table.file.str.match(r"\s*[=+\-@]").any()
    assert sorted(map(os.path.basename, table.file)) == sorted(names)


def test_rows_are_written_before_all_files_are_read(run_directory, image, tmp_path):
    scanner, output, line_counts = Scanner(run_directory), io.StringIO(), []
    scanner.detector.network.batch_size = 2
    save_images([np.asarray(image)] * 20, tmp_path)
    (tmp_path / "last.png").touch()
    counts = scanner.write_csv(
        [tmp_path], output, lambda _: line_counts.append(output.getvalue().count("\n"))
    )
    assert (counts.image_count, line_counts) == (20, [17])


def test_code_inside_the_run_directory_is_not_imported(run_directory, image, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run_directory, "foreign")
    image.save("a.png")
    assert np.isfinite(run_scan("foreign", "a.png")[1].p_value).all()
    model = {"source": "foreign.net:Net", "weights": "w", "mean": 0, "std": 1}
    Path("foreign/run.json").write_text(json.dumps({"settings": {"model": model}}))
    Path("foreign/net.py").write_text("open('imported', 'w')")
    result, _ = run_scan("foreign", "a.png")
    assert (result.exit_code, Path("imported").exists()) == (2, False)
    assert "code inside the run's own" in result.stderr


def test_unknown_run_or_detector_is_named(run_directory, tmp_path):
    assert "has no run.json" in run_scan(tmp_path, ".")[0].stderr
    result, _ = run_scan(run_directory, ".", "--detector", "best")
    assert "Choose from: fused, max_softmax" in result.stderr
