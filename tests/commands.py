"""Helpers that run Python modules in a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

TIMEOUT_SECONDS = 1800


def build_environment(**variables):
    """Return `os.environ` with `variables`, and this interpreter's directory first on PATH."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path} | variables


def run_module(*arguments, cwd, status=0, **variables):
    """Run `python -m *arguments` and assert its exit `status`. Return stdout if 0, else stderr."""
    result = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=cwd,
        env=build_environment(**variables),
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert result.returncode == status, result.stderr
    return result.stderr if status else result.stdout
