"""`python -m tests.study.replay run ...` is `nbsupport run ...` with a second pass per notebook.

The pass reuses the kernel that has just run the notebook. It runs each solution with its claim, and
then every cell again, last to first. The result is written to replays/ in the working directory.
"""

import hashlib
import re
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import papermill
import torch
from nbclient import NotebookClient

from nbsupport.cli import app
from nbsupport.study.config.paths import NOTEBOOK_PATHS
from tests.study import solution_claims

_execute_notebook = papermill.execute_notebook
_recorded_hashes = {}


def list_solutions(notebook):
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    return re.findall(r"<summary>Solution</summary>\s*```python\n(.*?)```", prose, re.DOTALL)


def list_code_cells(notebook):
    """Return the code cells, except those that hold parameters."""
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    return [cell for cell in cells if "parameters" not in str(cell.metadata.get("tags"))]


def _describe_value(value):
    """Describe the data in `value`. Other objects are described by their type alone."""
    match value:
        case torch.nn.Module():
            return _describe_value(value.state_dict())
        case torch.Tensor():
            return _describe_value(value.detach().cpu().numpy())
        case np.ndarray() if value.dtype != object:
            return hashlib.sha1(value.tobytes()).hexdigest()
        case pd.DataFrame() | pd.Series():
            return value.to_csv()
        case dict():
            return _describe_value(list(value.items()))
        case list() | tuple():
            return [_describe_value(item) for item in value]
        case str() | int() | float() | np.generic():
            return repr(value)
    return type(value).__name__


def _hash_variables(namespace):
    names = [name for name in namespace if name[0] != "_" and name not in ("In", "Out")]
    return {name: hash(str(_describe_value(namespace[name]))) for name in names}


def record_variables(namespace):
    _recorded_hashes.update(_hash_variables(namespace))


def print_changed_variables(namespace):
    hashes = _hash_variables(namespace)
    print(*(name for name in hashes if hashes[name] != _recorded_hashes[name]), end="")


def _build_replay(notebook, number):
    imports = "from tests.study import replay as _replay, solution_claims as _claims"
    sources = {"import-replay": imports}
    if hasattr(solution_claims, f"check_{number}_text"):
        sources["claim-text"] = f"_claims.check_claim({number!r}, 'text', globals())"
    for index, solution in enumerate(list_solutions(notebook), 1):
        sources[f"solution-{index}"] = solution
        sources[f"claim-{index}"] = f"_claims.check_claim({number!r}, {index}, globals())"
    sources["record-variables"] = "_replay.record_variables(globals())"
    sources |= {cell.id: cell.source for cell in reversed(list_code_cells(notebook))}
    sources["changed-variables"] = "_replay.print_changed_variables(globals())"
    cells = [nbformat.v4.new_code_cell(source, id=key) for key, source in sources.items()]
    return nbformat.v4.new_notebook(cells=cells)


def _execute_and_replay(source, *arguments, km, **options):
    notebook = _execute_notebook(source, *arguments, km=km, **options)
    number = Path(source).name[:2]
    client = NotebookClient(_build_replay(notebook, number), km=km, allow_errors=True)
    client.kc = km._notebooks_client  # the kernel would not reply to a second client
    replay = client.execute()
    Path("replays").mkdir(exist_ok=True)
    nbformat.write(replay, Path("replays", NOTEBOOK_PATHS[number].name))
    return notebook


if __name__ == "__main__":
    papermill.execute_notebook = _execute_and_replay
    app()
