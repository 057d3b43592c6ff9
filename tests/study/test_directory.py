"""Moving, copying and opening run directories, whatever else they hold."""

import errno
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import safetensors.torch
import torch
from PIL import Image
from typer.testing import CliRunner

from nbsupport import InputError, Study, explore, load_model, storage
from nbsupport.cli import app
from nbsupport.models.identity import hash_weights
from nbsupport.study import sources
from nbsupport.study.output import record
from nbsupport.study.output.directory import RunDirectory
from nbsupport.study.output.tables import merge_csv
from tests.detectors.test_saved import SAVED, load_tiny_model
from tests.study.projects import (
    SETTINGS,
    create_study,
    generate_images,
    list_siblings,
    read_files,
    replace_text,
    run_command,
    save_dataset,
)

FILE_NAMES = ["summary.csv", "costs.csv", "my_table.csv"]


def create_output(primary, run_hash):
    contents = {"settings": {}, "hash": run_hash, "hashes": {"settings": run_hash}}
    return RunDirectory(Path(primary), contents | {"cache": "cache"})


def write_run(primary, run_hash):
    """Claim `primary`, fill each of `FILE_NAMES` with `run_hash`, and return the output."""
    output = create_output(primary, run_hash)
    with output.claim_directory():
        for name in FILE_NAMES:
            with output.open_file(name) as path:
                path.write_text(run_hash)
    return output


def read_run(output):
    return {(output.path / name).read_text() for name in FILE_NAMES}


@pytest.mark.parametrize("next_hash", ["a", "b"])
def test_interrupted_move_is_completed_or_undone(next_hash, tmp_path, monkeypatch):
    first, rename, moved = write_run(tmp_path / "run", "a"), Path.rename, []

    def rename_once(path, destination):
        if moved:
            raise KeyboardInterrupt
        moved.append(rename(path, destination))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename_once)
        with pytest.raises(KeyboardInterrupt):
            write_run(tmp_path / "run", "b")
    with create_output(tmp_path / "run", next_hash).claim_directory():
        assert read_run(first) == {"a"}
    assert len(list(tmp_path.iterdir())) == len({"a", next_hash})


def test_failed_move_raises_input_error_and_keeps_run(tmp_path, monkeypatch):
    def fail_rename(path, destination):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    first = write_run(tmp_path / "mount_point", "a")
    monkeypatch.setattr(Path, "rename", fail_rename)
    with pytest.raises(InputError, match=r"could not be moved.*cross-device"):
        write_run(tmp_path / "mount_point", "b")
    assert read_run(first) == {"a"}


@pytest.mark.parametrize("out", [".", "../link"])
def test_move_leaves_user_files_and_sweeps_in_place(out, tmp_path, monkeypatch):
    names = ["weights.pt", "sweep.csv", "seed0-0123456789/run.json", "cache/entry"]
    for name in names:
        storage.write_atomically(tmp_path / "work" / name, name)
    (tmp_path / "link").symlink_to(tmp_path / "work")
    monkeypatch.chdir(tmp_path / "work")
    first, second = write_run(out, "a"), write_run(out, "b")
    assert (read_run(first), read_run(second)) == ({"a"}, {"b"})
    assert first.path.name.startswith("work-")
    assert [Path(name).read_text() for name in names] == names


def test_run_never_overwrites_user_files(tmp_path):
    storage.write_atomically(tmp_path / "work/summary.csv", "user")
    with pytest.raises(InputError, match=r"would overwrite its summary\.csv"):
        write_run(tmp_path / "work", "a")
    (tmp_path / "work/summary.csv").rename(tmp_path / "work/my_table.csv")
    with pytest.raises(InputError, match=r"my_table\.csv was not written by this run"):
        write_run(tmp_path / "work", "a")
    assert (tmp_path / "work/my_table.csv").read_text() == "user"


def test_move_does_not_overwrite_copy_of_same_run(tmp_path):
    first = write_run(tmp_path / "run", "a")
    write_run(tmp_path / "run", "b")
    write_run(tmp_path / "copy", "a")
    (tmp_path / "copy/summary.csv").write_text("copy")
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "copy").rename(tmp_path / "run")
    assert read_run(first) == {"a", "copy"}
    write_run(tmp_path / "run", "b")
    assert sorted(path.read_text() for path in tmp_path.glob("*/summary.csv")) == ["a", "b", "copy"]


def test_paths_in_record_move_nothing_outside_the_run(tmp_path):
    primary, outside = tmp_path / "runs/run", tmp_path / "outside.csv"
    outside.touch()
    contents = {"settings": {}, "hash": "/../../x", "files": ["../../outside.csv", str(outside)]}
    record.write_record(primary, contents)
    write_run(primary, "a")
    assert sorted(tmp_path.iterdir()) == [outside, primary.parent]
    assert len(list(primary.parent.iterdir())) == 2


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"settings": 1}', '{"settings": {}, "files": [[]]}', "[" * 10**5], ids=len
)
def test_corrupt_record_raises_input_error(text, tmp_path):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(InputError, match=r"run\.json"):
        write_run(tmp_path, "a")


def test_merge_keeps_other_rows_and_columns_as_written(tmp_path):
    path, order = tmp_path / "summary.csv", ["NA", "01", "c"]
    merge_csv(path, pd.DataFrame({"detector": ["01", "c"], "fp": [1, 2], "late": [3, 4]}), order)
    merge_csv(path, pd.DataFrame({"detector": ["NA", "c"], "fp": [0.5, 2.5]}), order)
    assert path.read_text().split() == ["detector,fp,late", "NA,0.5,", "01,1,3", "c,2.5,4"]


@pytest.fixture
def finished_run(project):
    study = create_study({"cache": "shared"})
    study.save_results(study.scores.tune_detectors(["max_softmax", "bright"]))
    return study.directory


def check_explorer(directory, detector_names):
    assert list(explore(directory)._run.detectors) == detector_names


def test_open_reads_archived_run_without_its_weights_or_cache(finished_run):
    shutil.unpack_archive(shutil.make_archive("archive", "zip", finished_run), "elsewhere/copy")
    assert Study.open("elsewhere/copy").cache.directory == Path("shared").absolute()
    files = read_files("elsewhere")
    for directory in ("runs", "shared"):
        shutil.rmtree(directory)
    Path("weights.pt").unlink()
    check_explorer("elsewhere/copy", ["max_softmax", "bright"])
    assert read_files("elsewhere") == files
    assert not Path("shared").exists()


def test_open_writes_to_no_directory_that_the_record_names(finished_run, tmp_path):
    contents, target = record.read_record(finished_run), tmp_path / "target"
    target.mkdir()
    settings = contents["settings"] | {"out": str(target), "cache": str(target)}
    record.write_record(finished_run, contents | {"cache": str(target), "settings": settings})
    study = Study.open(finished_run)
    study.save_results(study.scores.tune_detectors(["max_softmax"]))
    assert not list(target.iterdir())


def test_open_rejects_changed_data_or_code(finished_run):
    replace_text("tiny_helper.py", "1", "2")
    with pytest.raises(InputError, match="The code of the run"):
        Study.open(finished_run)
    save_dataset("images.npz", *generate_images(seed=1))
    with pytest.raises(InputError, match="The data of the run"):
        Study.open(finished_run)


def test_upgrade_starts_new_run_and_old_one_still_opens(finished_run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sources.get_library_versions(), "torch", "99")
        assert create_study().directory != finished_run
        assert Study.open(finished_run).directory == finished_run
    monkeypatch.setattr(record, "hash_package", lambda: "another release")
    assert create_study().directory != finished_run


def serialise_format_1(tree, arrays):
    return safetensors.torch.save(arrays, {"format": "1", "tree": json.dumps(tree)})


def write_first_release_run(directory):
    """Write a run as the first release did: with a cache inside, and a record without a hash."""
    model, images = load_tiny_model(), generate_images()[0]
    save_dataset("images.npz", images, model(torch.tensor(images) / 255).argmax(1).numpy())
    settings = SETTINGS | {"name": "quick", "out": None, "cache": None, "detectors": {}}
    wrapper = torch.nn.ModuleDict({"model": model})  # has the names of the normalising wrapper
    weights = wrapper.state_dict()
    saved_model = {
        "weights": {"dict": {name: {"tensor": name} for name in weights}},
        "channels": 1,
        "class_names": {"list": ["0", "1", "2"]},
    }
    detector_path = SAVED / "max_softmax.safetensors"
    with safetensors.safe_open(detector_path, "pt") as file:
        detector = json.loads(file.metadata()["tree"])
    detector["SavedDetector"]["weights"] = hash_weights(wrapper)
    files = {
        "run.json": json.dumps({"settings": settings, "seed": 0, "versions": {}}),
        "summary.csv": "detector,fp_all\nmax_softmax,5\n",
        "report.html": "<html></html>",
        "notebooks/01_train_cnn.ipynb": "{}",
        "cache/cnn-0123.safetensors": "",
        "model.safetensors": serialise_format_1({"SavedModel": saved_model}, weights),
        "detectors/max_softmax.safetensors": serialise_format_1(
            detector, safetensors.torch.load_file(detector_path)
        ),
    }
    for name, contents in files.items():
        storage.write_atomically(directory / name, contents)


def check_first_release_run(directory):
    images = torch.rand(2, 1, 7, 7)
    assert torch.equal(load_model(directory)(images), load_tiny_model()(images))
    result = CliRunner().invoke(
        app, ["scan", str(directory), "image.png", "--detector=max_softmax"]
    )
    assert result.exit_code == 0, result.output
    assert result.stdout.splitlines()[1].startswith("image.png,")
    check_explorer(directory, ["max_softmax"])


def test_first_release_run_is_moved_whole_and_stays_usable(kernel):
    primary = Path("runs/quick")
    write_first_release_run(primary)
    Image.fromarray(generate_images()[0][0, 0]).save("image.png")
    files = read_files(primary)
    check_first_release_run(primary)
    shutil.copy(SAVED / "model.safetensors", "old.safetensors")
    output = run_command("01", {"model.weights": "old.safetensors"})
    (sibling,) = list_siblings()
    assert str(sibling) in output
    assert read_files(sibling) == files
    check_first_release_run(sibling)
