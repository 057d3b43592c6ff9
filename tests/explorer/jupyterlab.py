"""A JupyterLab server for a test, on loopback and with a token."""

import json
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager

import nbformat

from tests.commands import build_environment

OPTIONS = [
    "--no-browser",
    "--allow-root",
    "--ip=127.0.0.1",
    "--expose-app-in-browser",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]


@contextmanager
def serve_notebook(directory, source):
    """Write explorer.ipynb with the one cell `source` into `directory`, and yield its URL."""
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)], metadata=kernel)
    nbformat.write(notebook, directory / "explorer.ipynb")
    token = secrets.token_hex()
    directory_variables = {
        f"JUPYTER_{kind}_DIR": str(directory / kind) for kind in ("CONFIG", "DATA", "RUNTIME")
    }
    with subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *OPTIONS],
        cwd=directory,
        env=build_environment(JUPYTER_TOKEN=token, **directory_variables),
        stderr=subprocess.DEVNULL,
    ) as server:
        try:
            while not (
                server_files := [
                    path
                    for path in directory.glob("RUNTIME/jpserver-*.json")
                    if path.stat().st_size
                ]
            ):
                assert server.poll() is None
                time.sleep(0.2)
            server_url = json.loads(server_files[0].read_bytes())["url"]
            yield f"{server_url}lab/tree/explorer.ipynb?token={token}"
        finally:
            server.terminate()


def execute_command(page, command):
    page.evaluate("async command => { await jupyterapp.commands.execute(command) }", command)
