import sys
from functools import partial

import pytest

from nbsupport.study.commands import run as run_module
from nbsupport.study.commands.kernel import SharedKernel
from nbsupport.study.config.paths import NOTEBOOK_PATHS
from tests.study import projects


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working directory, which holds a tiny user's project."""
    directory = tmp_path / "project"
    directory.mkdir()
    for number, path in projects.write_project(directory).items():
        monkeypatch.setitem(NOTEBOOK_PATHS, number, path)
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return directory


@pytest.fixture(scope="session")
def persistent_kernel():
    kernel = projects.PersistentKernel()
    yield kernel
    SharedKernel.close(kernel)


@pytest.fixture
def kernel(persistent_kernel, project, monkeypatch):
    """A live kernel in `project`. The command uses it too."""
    monkeypatch.setattr(run_module, "SharedKernel", lambda: persistent_kernel)
    persistent_kernel.execute_cell(f"import os; os.chdir({str(project)!r})")
    return persistent_kernel


@pytest.fixture(params=["command", "papermill", "live"])
def run_notebook(request, kernel):
    """A function `(number, overrides)` that runs a notebook in each of the three ways."""
    return {
        "command": projects.run_command,
        "papermill": partial(projects.run_papermill, kernel),
        "live": partial(projects.run_live, kernel),
    }[request.param]
