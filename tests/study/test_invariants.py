"""A run never loses or mixes results, through the command, papermill or a live kernel."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import torch
from nbclient.exceptions import CellExecutionError

from tests.study.projects import (
    create_study,
    generate_images,
    list_detectors,
    list_siblings,
    read_files,
    replace_text,
    run_command,
    run_live,
    save_dataset,
    train_weights,
)

PRIMARY = Path("runs/quick")


def save_detectors(names, overrides=None):
    study = create_study(overrides)
    study.save_results(study.scores.tune_detectors(names))
    return study


def read_plugin_scores():
    return pd.read_parquet(create_study().directory / "scores.parquet")["own/bright"]


def test_other_settings_leave_finished_run_intact(run_notebook):
    run_command("09")
    finished = read_files(PRIMARY)
    assert {"report.html", "summary.csv", "model.safetensors"} <= set(finished)
    outputs = [run_notebook("05", {"fp": 0.1}), run_notebook("01", {"white_box.images": 21})]
    directories = [PRIMARY, *list_siblings()]
    assert len(directories) == 3
    assert read_files(create_study().directory) == finished
    assert list_detectors(create_study({"fp": 0.1}).directory / "summary.csv") == ["max_softmax"]
    assert all(str(sibling) in "".join(outputs) for sibling in list_siblings())


def test_command_takes_primary_directory_and_resumes_sibling(kernel):
    run_command("09")
    finished = read_files(PRIMARY)
    run_live(kernel, "05", {"fp": 0.1})
    assert read_files(PRIMARY) == finished
    run_command("01", {"fp": 0.1})
    assert json.loads((PRIMARY / "run.json").read_text())["settings"]["fp"] == 0.1
    assert list_detectors(PRIMARY / "summary.csv") == ["max_softmax"]
    assert list(map(read_files, list_siblings())) == [finished]


def test_equivalent_settings_share_directory(run_notebook):
    study = save_detectors(["max_softmax"])
    summary = (PRIMARY / "summary.csv").read_bytes()
    run_notebook("01", {"device": study.cnn.device.type, "cache": "other", "fp": "5/100"})
    assert (PRIMARY / "summary.csv").read_bytes() == summary
    assert (PRIMARY / "cnn.csv").exists()
    assert not list_siblings()


def test_changed_inputs_get_separate_directories(run_notebook):
    edits = [
        lambda: torch.save(train_weights(1), "weights.pt"),
        lambda: save_dataset("images.npz", *generate_images(seed=1)),
        lambda: replace_text("tiny_net.py", "nn.ReLU()]", "nn.ReLU6()]"),
        lambda: replace_text("tiny_helper.py", "1", "2"),
    ]
    save_detectors(["max_softmax"])
    finished = read_files(PRIMARY)
    for edit in edits:
        edit()
        run_notebook("01")
        assert not (create_study().directory / "summary.csv").exists()
    runs = list(map(read_files, [PRIMARY, *list_siblings()]))
    assert len(runs) == 1 + len(edits)
    assert finished in runs


def test_expect_does_not_pass_on_table_of_earlier_weights(kernel):
    expect = {"expect": {"max_softmax": {"fp_all": {"max": 100}}}}
    assert "max_softmax" in run_command("05", expect)
    torch.save(train_weights(1), "weights.pt")
    assert "not measured" in run_command("01", expect, status=3)


def test_edited_plugin_and_helper_are_recomputed(run_notebook):
    run_notebook("09")
    original = read_plugin_scores()
    replace_text("tiny_helper.py", "1", "2")  # of equal size, as stale bytecode needs
    run_notebook("09")
    assert read_plugin_scores().tolist() == pytest.approx(2 * original)
    replace_text("tiny_plugins.py", "+ 0", "+ 1")
    run_notebook("09")
    assert read_plugin_scores().tolist() == pytest.approx(2 * original + 1)


def test_edit_under_live_study_raises_input_error(kernel):
    run_live(kernel, "01")
    replace_text("tiny_helper.py", "1", "2")
    with pytest.raises(CellExecutionError, match="has changed since this Study was created"):
        kernel.execute_cell("study.scores.tune_detectors(['bright'])")


def test_tables_only_grow(run_notebook):
    run_notebook("09")
    tables = {path: pd.read_csv(path) for path in PRIMARY.glob("*.csv") if path.stem != "times"}
    signals = list(pd.read_parquet(PRIMARY / "scores.parquet"))
    assert list_detectors(PRIMARY / "costs.csv") == ["max_softmax", "sieve_median", "bright"]
    run_notebook("05")
    for path, table in tables.items():
        pd.testing.assert_frame_equal(pd.read_csv(path), table)
    shutil.rmtree("runs/.cache")
    run_notebook("05", {"cache": "empty"})
    assert {path: pd.read_csv(path).shape for path in tables} == {
        path: table.shape for path, table in tables.items()
    }
    assert list(pd.read_parquet(PRIMARY / "scores.parquet")) == signals


def test_shared_cache_adds_no_rows(run_notebook):
    save_detectors(["sieve_median"], {"name": "other"})
    run_notebook("05")
    assert "sieve_median" not in list_detectors(PRIMARY / "summary.csv")


def test_second_command_in_one_directory_exits_with_message(kernel):
    run_live(kernel, "05")
    kernel.execute_cell("claim = study.claim_directory(); claim.__enter__()")
    files = read_files(PRIMARY)
    for overrides in ({}, {"fp": 0.1}):
        assert "Another run is in progress" in run_command("01", overrides, status=2)
    kernel.execute_cell("claim.__exit__(None, None, None)")
    assert read_files(PRIMARY) == files


@pytest.mark.parametrize("run_notebook", ["papermill", "live"], indirect=True)
def test_notebook_beside_running_command_gets_its_results(run_notebook):
    with create_study().claim_directory():
        run_notebook("05", {"fp": 0.1})
        run_notebook("01")
    (sibling,) = list_siblings()
    assert (sibling / "summary.csv").exists()
    assert set(read_files(PRIMARY)) == {"run.json", "cnn.csv"}


def test_inputs_edited_during_command_stop_its_notebook(kernel):
    with create_study().claim_directory():
        torch.save(train_weights(1), "weights.pt")
        with pytest.raises(CellExecutionError, match="differ from those of the run"):
            run_live(kernel, "01")


def test_open_notebook_follows_its_moved_run(kernel):
    run_live(kernel, "05")
    with create_study({"fp": 0.1}).claim_directory():
        kernel.execute_cell("study.save_results(study.scores.tune_detectors(['sieve_median']))")
    (sibling,) = list_siblings()
    assert list_detectors(sibling / "summary.csv") == ["max_softmax", "sieve_median"]
    assert set(read_files(PRIMARY)) == {"run.json"}


def test_two_processes_lose_no_row_of_one_table(kernel):
    source = """
import pandas
for index in range(20):
    study.save_table("shared", pandas.DataFrame({"detector": [f"{prefix}{index}"]}))
"""
    run_live(kernel, "01")
    with ThreadPoolExecutor() as executor:
        future = executor.submit(exec, source, {"study": create_study(), "prefix": "a"})
        kernel.execute_cell(f"prefix = 'b'\n{source}")
        future.result()
    assert len(list_detectors(PRIMARY / "shared.csv")) == 40


def test_read_only_cache_serves_hits_and_names_misses(run_notebook):
    save_detectors(["max_softmax"], {"name": "owner"})
    # Permissions do not bind root, so a file takes the place of the lock directory.
    shutil.rmtree("runs/.cache/locks")
    Path("runs/.cache/locks").touch()
    entries = read_files("runs/.cache")
    run_notebook("01")
    assert (PRIMARY / "cnn.csv").exists()
    assert "is not writable" in run_command("01", {"seed": 1}, status=2)
    assert read_files("runs/.cache") == entries
