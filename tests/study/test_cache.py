"""The cache's files and memory, and which entries a changed setting invalidates."""

import signal
import stat
import subprocess
import sys
import weakref

import pytest
import torch

from nbsupport import Study
from nbsupport.study.keys import Lazy, compute_key
from nbsupport.study.stages import cache
from nbsupport.study.stages.cache import Cache
from tests.study.projects import create_study

SMALL = {
    "attacks.only": ["FGSM-0.1", "CW", "UnivFGSM-0.1"],
    "attacks.suites": "paper",
    "surrogates.spaces": "pca16",
}
SCORES = ("scores-pca16", "columns-pca16")
SURROGATES = {"scorer-pca16", "rules-pca16", *SCORES, "swarm-distance_deviation"}


def list_added_labels(study, changes, tmp_path):
    """Return the labels of the entries that a small run under `changes` adds to the cache."""
    directory = study.cache.directory
    existing_paths = set(directory.glob("*.safetensors"))
    changed = Study("ci", SMALL | {"out": tmp_path, "cache": directory} | changes)
    tuning = changed.scores.tune_detectors(["distance_deviation"])
    # Otherwise any change could select another ensemble for the swarm.
    tuning.rules = tuning.paper_rules = tuning.defaults
    changed.swarm.get_examples("distance_deviation", tuning)
    return {
        path.name.rpartition("-")[0].removesuffix("-tuning").removesuffix("-test")
        for path in set(directory.glob("*.safetensors")) - existing_paths
    }


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"name": "other", "baselines.magnet_steps": 7}, set()),
        ({"attacks.cw_steps": 41}, {"attack-CW", *SCORES}),
        ({"attacks.universal_images": 26}, {"attack-UnivFGSM-0.1", *SCORES}),
        ({"surrogates.fit_size": 301}, SURROGATES),
        ({"surrogates.grids.svm.c": 3}, SURROGATES),
        ({"parts.rest": 99}, {"clean-rest", *SCORES}),
        ({"swarm.eps": 0.25}, {"swarm-distance_deviation"}),
        ({"fp": 0.1}, {"swarm-distance_deviation"}),
    ],
)
def test_changed_setting_recomputes_only_dependent_entries(changes, expected, study, tmp_path):
    list_added_labels(study, {}, tmp_path)
    assert list_added_labels(study, changes, tmp_path) == expected


def test_new_network_recomputes_every_stage(study, tmp_path):
    labels = list_added_labels(study, {"training.learning_rate": 0.09}, tmp_path)
    assert {"cnn", "clean-calibration", "attack-CW", "scorer-pca16", "scores-pca16"} <= labels


def test_run_with_other_fp_reuses_the_default_cache(project):
    entries = []
    for study in (create_study(), create_study({"fp": 0.1, "name": "other"})):
        study.save_results(study.scores.tune_detectors(["max_softmax", "bright"]))
        entries.append(set(project.glob("runs/.cache/*.safetensors")))
    assert entries[0]
    # Only the certified radii depend on the threshold.
    assert {path.name.partition("-")[0] for path in entries[1] - entries[0]} <= {"radii"}


def get_value(value):
    return value


def load_entry(entries, key, value):
    """Return the entry of `key`, which is `value` unless it is already stored."""
    return entries.defer("entry", get_value, Lazy(key, lambda: value)).load()


def test_process_killed_during_write_leaves_only_complete_entries(tmp_path):
    script = """
import os, signal, sys, pathlib
from nbsupport.study.stages.cache import Cache
from nbsupport.study.keys import Lazy, compute_key
cache = Cache(pathlib.Path(sys.argv[1]))
cache.defer("entry", compute_key, Lazy("first", lambda: 1)).load()
os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
cache.defer("entry", compute_key, Lazy("second", lambda: 1)).load()
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    for key, stored_input in (("first", 1), ("second", 2)):
        entry = Cache(tmp_path).defer("entry", compute_key, Lazy(key, lambda: 2))
        assert entry.load() == compute_key(stored_input)


def test_truncated_entry_is_recomputed(tmp_path):
    load_entry(Cache(tmp_path), "key", torch.ones(100))
    (path,) = tmp_path.glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-10])
    assert load_entry(Cache(tmp_path), "key", "recomputed") == "recomputed"


def test_memory_holds_only_most_recent_entries(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_MEMORY_BYTES", 35_000)
    entries, pixels = Cache(tmp_path), torch.zeros(10_000, dtype=torch.uint8)
    references = [weakref.ref(load_entry(entries, str(index), pixels)) for index in range(10)]
    assert [reference() is not None for reference in references] == [False] * 7 + [True] * 3
    assert torch.equal(load_entry(entries, "0", "recomputed"), pixels)


def test_lock_directory_is_as_writable_as_shared_cache(tmp_path):
    tmp_path.chmod(0o1777)
    load_entry(Cache(tmp_path), "key", 1)
    assert stat.S_IMODE((tmp_path / "locks").stat().st_mode) == 0o1777
