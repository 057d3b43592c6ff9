"""A tiny user's project, and the three ways to run its notebooks."""

import json
from functools import cache
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import papermill
import torch
from markupsafe import Markup
from nbclient import NotebookClient
from typer.testing import CliRunner

from nbsupport import Study
from nbsupport.cli import app
from nbsupport.seeding import use_seed
from nbsupport.study.commands.kernel import SharedKernel
from nbsupport.study.config.profiles import load_settings

NETWORK = """
from torch import nn

def build():
    convolutions = [nn.Conv2d(1, 4, 3, 2), nn.ReLU(), nn.Conv2d(4, 6, 3), nn.ReLU()]
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(6, 3))
"""
PLUGINS = """
from tiny_helper import SCALE

def fit(model, images):
    return lambda x: SCALE * x.mean((1, 2, 3)) + 0
"""
SETTINGS = {
    "data": "images.npz",
    "model": {"source": "tiny_net:build", "weights": "weights.pt", "mean": 0, "std": 1},
    "parts": {"validation": 30, "calibration": 40, "attacker": 0, "tuning": 6, "test": 12},
    "attacks": {"suites": ["paper"], "only": ["FGSM-0.3"]},
    "detectors": {"bright": "tiny_plugins:fit"},
    "white_box": {"images": 2, "steps": 10},
}
_SAVE_DETECTORS = """
tuning = study.scores.tune_detectors({})
study.save_results(tuning)
study.save_table("costs", study.scores.measure_costs(tuning))
"""
# These call the same methods as the shipped notebooks of the same numbers.
CELLS = {
    "01": "study.save_table('cnn', study.cnn.get_clean_rows('test'))",
    "05": _SAVE_DETECTORS.format(["max_softmax"]),
    "09": _SAVE_DETECTORS.format(["max_softmax", "sieve_median", "bright"]),
}


def build_notebook(source):
    parameters = nbformat.v4.new_code_cell("settings = None", metadata={"tags": ["parameters"]})
    cells = [nbformat.v4.new_markdown_cell("# Tiny"), parameters, nbformat.v4.new_code_cell(source)]
    kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernelspec})


def write_cell(number, source):
    """Make `source` the one cell of the project's notebook `number`."""
    nbformat.write(build_notebook(source), f"{number}_tiny.ipynb")


def get_source(number):
    return f"import nbsupport\nstudy = nbsupport.Study(settings)\n{CELLS[number]}"


def generate_images(seed=0):
    """Return 240 noisy 7×7 uint8 images, whose class is the index of their bright band."""
    generator, labels = np.random.default_rng(seed), np.arange(240) % 3
    bands = np.arange(7)[:, None] // 3 == labels[:, None, None, None]
    return (generator.integers(40, 130, (240, 1, 7, 7)) + 80 * bands).astype(np.uint8), labels


def save_dataset(path, images, labels):
    np.savez(
        path, x_train=images[:100], y_train=labels[:100], x_test=images[100:], y_test=labels[100:]
    )


@cache
def train_weights(seed):
    namespace, (images, labels) = {}, map(torch.from_numpy, generate_images())
    exec(NETWORK, namespace)
    with use_seed(seed):
        model = namespace["build"]()
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(images[:100] / 255), labels[:100]).backward()
        optimiser.step()
    return model.state_dict()


def write_project(directory):
    """Write a profile named `quick` with its inputs, and return its notebooks by number."""
    (directory / "tiny_net.py").write_text(NETWORK)
    (directory / "tiny_plugins.py").write_text(PLUGINS)
    (directory / "tiny_helper.py").write_text("SCALE = 1")
    (directory / "quick.yaml").write_text(json.dumps({"settings": SETTINGS}))
    save_dataset(directory / "images.npz", *generate_images())
    torch.save(train_weights(0), directory / "weights.pt")
    paths = {number: directory / f"{number}_tiny.ipynb" for number in CELLS}
    for number, path in paths.items():
        nbformat.write(build_notebook(get_source(number)), path)
    return paths


def replace_text(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def create_study(overrides=None):
    return Study("quick.yaml", overrides)


def read_files(directory):
    """Return the contents of every file under `directory` but the locks, by relative path."""
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for path in paths
        if path.suffix != ".lock"
    }


def read_page_text(path="runs/quick/report.html"):
    """Return the text of a report or a sweep's page, with single spaces between its elements."""
    main = Path(path).read_text("utf-8").partition("<main>")[2].partition("</main>")[0]
    return Markup(main.replace("<wbr>", "").replace("<", " <")).striptags()


def list_siblings():
    return sorted(Path("runs").absolute().glob("quick-*"))


def list_detectors(path):
    return list(pd.read_csv(path).detector.unique())


class PersistentKernel(SharedKernel):
    """A kernel that outlives each command, so that its imports run once for all tests."""

    def close(self):
        pass

    def collect_outputs(self, source):
        """Run `source` as a user would in a live notebook, and return the cell's outputs."""
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
        client = NotebookClient(notebook, km=self, timeout=300)
        try:
            client.execute()
        finally:
            client.kc.stop_channels()
        return notebook.cells[0].outputs

    def execute_cell(self, source):
        """Run `source` as a user would in a live notebook, and return what it prints."""
        return "".join(output.get("text", "") for output in self.collect_outputs(source))


def run_command(number, overrides=None, status=0):
    """Invoke `nbsupport run`, assert its exit `status`, and return its output."""
    options = [f"--set={key}={json.dumps(value)}" for key, value in (overrides or {}).items()]
    result = CliRunner().invoke(app, ["run", "quick.yaml", "--only", number, *options])
    assert result.exit_code == status, f"{result.output}{result.exception!r}"
    return result.output


def _dump_unnamed_settings(overrides):
    settings = load_settings("quick.yaml", overrides)
    return settings.model_dump(mode="json", exclude={"name"})


def run_papermill(kernel, number, overrides=None):
    """Execute a notebook as `papermill -f` does, with a file that has no `name`."""
    parameters = {"settings": _dump_unnamed_settings(overrides)}
    notebook = papermill.execute_notebook(
        f"{number}_tiny.ipynb", None, parameters, km=kernel, progress_bar=False
    )
    kernel.reset_namespace()
    return "".join(output.get("text", "") for output in notebook.cells[-1].outputs)


def run_live(kernel, number, overrides=None):
    settings = _dump_unnamed_settings(overrides)
    return kernel.execute_cell(f"settings = {settings!r}\n{get_source(number)}")
