"""A key changes with everything that can change its result."""

import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from nbsupport import InputError, storage
from nbsupport.attacks.suites import AttackVariant
from nbsupport.study import sources
from nbsupport.study.config.plugins import defer_plugin
from nbsupport.study.config.settings import Training
from nbsupport.study.keys import Lazy, compute_key, defer


def test_hash_depends_on_contents_shape_and_dtype():
    zeros = torch.zeros(4)
    values = [zeros, zeros.view(2, 2), zeros.int(), torch.eye(2), [1], [1.5], {"a": 1}]
    assert len({storage.compute_hash(value) for value in values}) == len(values)
    assert storage.compute_hash(torch.eye(2).T) == storage.compute_hash(torch.eye(2))


def build_closure(value):
    return lambda: value


def list_distinct_values():
    variant = AttackVariant("name", "family", "fgsm", {"eps": 0.1})
    return [
        *(True, False, 0.1, "text", None, np.zeros(2), np.ones(2), [torch.ones(1)]),
        *(Training(), Training(epochs=1), variant, replace(variant, settings={"eps": 0.2})),
        *(Lazy("a", print), Lazy("b", print), build_closure(1), build_closure(2)),
        *(partial(build_closure, 1), partial(build_closure, 2), torch.no_grad()(build_closure)),
    ]


def test_key_depends_on_each_argument_and_keyword():
    def list_keys():
        values = list_distinct_values()
        calls = [defer(build_closure, value) for value in values]
        calls += [defer(build_closure, function=value) for value in values]
        return [call.key for call in calls]

    assert len(set(list_keys())) == len(list_keys())
    assert list_keys() == list_keys()


@pytest.mark.parametrize("value", [object(), Training().model_dump, torch.nn.ReLU()])
def test_value_with_hidden_state_has_no_key(value):
    with pytest.raises(TypeError):
        compute_key(value)


def test_key_of_function_in_notebook_cell_depends_on_its_body():
    keys = {compute_key(eval(f"lambda: {number}", {"__name__": "__main__"})) for number in (1, 2)}
    assert len(keys) == 2


@pytest.mark.parametrize("library", ["adversarial-robustness-toolbox", "timm", "pillow", "torch"])
def test_package_hash_depends_on_library_version(library, monkeypatch):
    hash_cache_module = partial(sources.hash_package.__wrapped__, "nbsupport.study.stages.cache")
    original = hash_cache_module()
    assert library in sources.get_library_versions()
    monkeypatch.setitem(sources.get_library_versions(), library, "99")
    assert hash_cache_module() != original


@pytest.mark.parametrize(
    ("edited", "is_reached"), [("attacks.criterion", True), ("figures.charts", False)]
)
def test_attack_hash_depends_only_on_imported_modules(edited, is_reached, monkeypatch):
    hash_engines = partial(sources.hash_package.__wrapped__, "nbsupport.attacks.engines")
    original, name = hash_engines(), f"nbsupport.{edited}"
    source = sources._PACKAGE_FILES[name]
    monkeypatch.setitem(
        sources._PACKAGE_FILES, name, replace(source, contents=source.contents + b"#")
    )
    assert (hash_engines() != original) == is_reached


@pytest.fixture
def write_files(tmp_path, monkeypatch):
    """A function that writes files to an empty working directory, all with one timestamp."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)

    def write_modules(files):
        for name, text in files.items():
            storage.write_atomically(tmp_path / name, text)
            os.utime(tmp_path / name, (0, 0))

    yield write_modules
    for name in [name for name in sys.modules if name.startswith("sample")]:
        del sys.modules[name]


GET = "\ndef get(): return VALUE"
DATACLASS = """
from __future__ import annotations
from dataclasses import dataclass
from sample_helper import VALUE
@dataclass
class Result:
    value: int
def get(): return Result(VALUE).value
"""
# Each layout's plugin is sample:get, and returns the VALUE of its last file.
LAYOUTS = {
    "module": {"sample.py": GET + "\n"},
    "transitive": {
        "sample.py": "from sample_middle import *" + GET,
        "sample_middle.py": "from sample_helper import VALUE",
        "sample_helper.py": "",
    },
    "relative": {
        "sample/__init__.py": "from .sub.deep import VALUE" + GET,
        "sample/sub/deep.py": "",
    },
    "lazy": {
        "sample.py": "def get():\n import sample_helper\n return sample_helper.VALUE",
        "sample_helper.py": "",
    },
    "import_module": {
        "sample.py": "import importlib\nVALUE = importlib.import_module('sample_helper').VALUE"
        + GET,
        "sample_helper.py": "",
    },
    "fallback": {
        "sample.py": "try: from . import VALUE\nexcept ImportError: from sample_helper import *"
        + GET,
        "sample_helper.py": "",
    },
    "search_path": {
        "sample.py": "import sys\nsys.path.insert(0, 'lib')\nfrom sample_helper import VALUE" + GET,
        "lib/sample_helper.py": "",
    },
    "data_directory": {"sample/cat/1.png": "", "sample.py": GET + "\n"},
    "dataclass": {"sample.py": DATACLASS, "sample_helper.py": ""},
}


@pytest.mark.parametrize("files", LAYOUTS.values(), ids=LAYOUTS)
def test_plugin_key_and_code_follow_each_edit(files, write_files):
    *_, edited_name = files
    keys = []
    for value in (1, 2, 1, 1):
        write_files(files | {edited_name: f"{files[edited_name]}VALUE = {value}"})
        write_files({"unrelated.py": f"#{len(keys)}"})
        plugin = defer_plugin("sample:get")
        assert plugin.load()() == value
        keys.append(plugin.key)
    assert keys[0] == keys[2] == keys[3] != keys[1]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def get(:", "SyntaxError"),
        ("import sample_missing", "No module named 'sample_missing'"),
        ("\n1 / 0", r"ZeroDivisionError.*sample\.py, line 2"),
        ("", "has no attribute 'get'"),
        ("get = 1", "is int, not callable"),
    ],
)
def test_broken_plugin_raises_input_error_until_repaired(source, message, write_files):
    write_files({"sample.py": source})
    with pytest.raises(InputError, match=message):
        defer_plugin("sample:get")
    Path("sample.py").write_text("VALUE = 1" + GET)
    assert defer_plugin("sample:get").load()() == 1


@pytest.mark.parametrize("import_path", ["sample_missing:get", "__main__:get"])
def test_plugin_without_source_raises_input_error(import_path, write_files):
    with pytest.raises(InputError, match=import_path):
        defer_plugin(import_path)
