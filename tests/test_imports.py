"""Every import is declared, and slow ones are deferred until they are needed."""

import ast
import json
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import yaml
from IPython.core.inputtransformer2 import TransformerManager

from nbsupport.study.config.paths import PROJECT_DIRECTORY

PROJECT = tomllib.loads((PROJECT_DIRECTORY / "pyproject.toml").read_text("utf-8"))["project"]
REQUIREMENTS, DEV_REQUIREMENTS = PROJECT["dependencies"], PROJECT["optional-dependencies"]["dev"]
BENCHMARK_PEERS = ("foolbox", "pyautoattack", "torchattacks")  # `make bench` installs them
CONDA_NAMES = {
    "dask-core": "dask",
    "playwright-python": "playwright",
    "pytorch-cpu": "torch",
    "pytorch-gpu": "torch",
}


def test_package_and_cli_import_no_torch_art_or_plotly():
    script = "import sys, nbsupport.cli; print({'torch', 'art', 'plotly'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_library_imports_no_jupyter_plotly_art_or_scikit_learn():
    script = (
        "import sys; from nbsupport import attack, fit_detector, load_detector; "
        "import nbsupport.study.commands.scan; "
        "print({'art', 'plotly', 'IPython', 'nbformat', 'distributed', 'sklearn'} "
        "& set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def list_imported_modules(*patterns):
    """Return the top-level third-party modules that the files or notebooks import."""
    modules = set()
    for path in (path for pattern in patterns for path in PROJECT_DIRECTORY.glob(pattern)):
        sources = [path.read_text("utf-8")]
        if path.suffix == ".ipynb":
            cells = json.loads(sources[0])["cells"]
            code = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
            sources = map(TransformerManager().transform_cell, code)  # it may have magics
        for source in sources:
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Import):
                    modules |= {alias.name for alias in node.names}
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    modules.add(node.module)
    return {name.partition(".")[0] for name in modules} - sys.stdlib_module_names - {"nbsupport"}


def normalise_name(distribution):
    return re.sub("[_.]", "-", distribution.lower())


def parse_floors(requirements):
    pairs = (requirement.split(">=") for requirement in requirements)
    return {normalise_name(name): floor for name, floor in pairs}


def test_every_imported_distribution_is_declared():
    distributions = packages_distributions()

    def list_undeclared(modules, requirements):
        declared = parse_floors(requirements)
        return {
            module
            for module in modules
            if declared.keys().isdisjoint(map(normalise_name, distributions.get(module, [])))
        }

    modules = list_imported_modules("nbsupport/**/*.py", "notebooks/*.ipynb")
    assert {"torch", "sklearn", "IPython"} <= modules
    assert not list_undeclared(modules, REQUIREMENTS)
    modules = list_imported_modules("tests/**/*.py", "docs/**/*.py") - {"tests", *BENCHMARK_PEERS}
    assert not list_undeclared(modules, REQUIREMENTS + DEV_REQUIREMENTS)


def test_conda_environment_has_same_floors():
    environment = yaml.safe_load((PROJECT_DIRECTORY / "environment.yml").read_text("utf-8"))
    floors = parse_floors(item for item in environment["dependencies"] if ">=" in item)
    renamed = {CONDA_NAMES.get(name, name): floor for name, floor in floors.items()}
    assert renamed == parse_floors(REQUIREMENTS + DEV_REQUIREMENTS)
