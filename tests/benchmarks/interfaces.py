"""Latency of the explorer and of the command line."""

import shutil
import tempfile
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import nbsupport
from nbsupport.explorer.bundles import build_focused_bundle
from nbsupport.explorer.playground import SLIDER_SPECS, attack_image
from nbsupport.explorer.run_data import RunData
from nbsupport.explorer.selection import build_selection
from tests.benchmarks.timing import measure_command


def _measure_latency(action, values):
    """Return the median and maximum time of `action(value)` over `values`, in milliseconds."""
    durations_ms = []
    for value in values:
        start_time = time.perf_counter()
        action(value)
        durations_ms.append(1000 * (time.perf_counter() - start_time))
    return {"median_ms": np.median(durations_ms), "slowest_ms": max(durations_ms)}


def benchmark_explorer(study, image_count):
    """Time what Python does: building the page, and each kind of request to the kernel."""
    study.save_results(study.scores.tune_detectors())  # it lists the saved detectors
    yield {"control": "opening"} | _measure_latency(nbsupport.explore, [study.settings])
    run = RunData(study)
    selections = [
        build_selection(run, surrogates=run.surrogates, space=space) for space in run.spaces
    ]
    yield {"control": "own ensemble"} | _measure_latency(
        partial(build_focused_bundle, run, seed=0), selections
    )
    _ = run.deployed_detectors
    for name, spec in SLIDER_SPECS.items():
        yield {"control": f"playground, {name}"} | _measure_latency(
            partial(attack_image, run, name, spec.default), [1, 2, 3]
        )


def benchmark_start_up(study, image_count):
    """Measure the time of each import, and of `nbsupport --help`."""
    for code in (
        "import torch",
        "import nbsupport",
        "from nbsupport import attack",
        "from nbsupport import fit_detector",
        "from nbsupport import Study",
    ):
        yield {"command": f"`{code}`", "seconds": measure_command("-c", code)["seconds"]}
    seconds = measure_command("-m", "nbsupport", "--help")["seconds"]
    yield {"command": "`nbsupport --help`", "seconds": seconds}


def _time_profile(profile, directory):
    """Return the seconds of each notebook of one `nbsupport run`, and its total time and memory."""
    options = ["--out", f"{directory}/{profile}", "--set", f"cache={directory}/cache"]
    totals = measure_command("-m", "nbsupport", "run", profile, *options)
    times_path = Path(directory, profile, "times.csv")
    seconds = dict(pd.read_csv(times_path).to_numpy())
    times_path.unlink()  # otherwise it retains the longer times
    return seconds | {"all": totals["seconds"], "peak MB": totals["peak_mb"]}


def benchmark_notebooks(study, image_count):
    """Time `nbsupport run quick` with an empty cache and with a full one, and `gate` likewise."""
    columns = {}
    for profile in ("quick", "gate"):
        with tempfile.TemporaryDirectory() as directory:
            for cache_state in ("empty", "full"):
                columns[f"`{profile}`, {cache_state} cache"] = _time_profile(profile, directory)
            # The subsequent benchmarks reuse this cache.
            shutil.copytree(Path(directory, "cache"), study.cache.directory, dirs_exist_ok=True)
    steps = max(columns.values(), key=len)
    return pd.DataFrame(columns, list(steps)).reset_index(names="step")


def benchmark_scan(study, image_count):
    """Time `nbsupport scan` on few and on many PNG files, with and without certificates."""
    study.save_results(study.scores.tune_detectors(["fused"]))
    pixels = study.data.dataset.images[-1000:].permute(0, 2, 3, 1).squeeze(3).numpy()
    for option, file_counts in (("--no-certify", (1, 10_000, 100_000)), ("--certify", (1, 200))):
        for file_count in file_counts:
            with tempfile.TemporaryDirectory() as directory:
                for index, image in enumerate(islice(cycle(pixels), file_count)):
                    Image.fromarray(image).save(Path(directory, f"{index}.png"))
                arguments = "-m", "nbsupport", "scan", study.directory, directory, option
                yield {"option": f"`{option}`", "files": file_count} | measure_command(*arguments)
