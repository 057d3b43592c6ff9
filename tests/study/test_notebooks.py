"""Each shipped notebook: as committed, as executed in a full ci run, and as replayed after it."""

import ast
import dis
import re
from collections import Counter
from types import CodeType

import nbformat
import pytest
import torch

from nbsupport.study.config.paths import NOTEBOOK_PATHS
from tests.study.replay import list_code_cells, list_solutions

pytestmark = pytest.mark.parametrize("number", NOTEBOOK_PATHS)
WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"


@pytest.fixture
def notebook(number):
    return nbformat.read(NOTEBOOK_PATHS[number], 4)


@pytest.fixture
def executed(number, run):
    return nbformat.read(run[0] / "notebooks" / NOTEBOOK_PATHS[number].name, 4)


@pytest.fixture
def replayed(number, run):
    """The cells of the notebook's replay, by id."""
    path = run[0].parent.parent / "replays" / NOTEBOOK_PATHS[number].name
    return {cell.id: cell for cell in nbformat.read(path, 4).cells}


def list_errors(cells):
    return [
        f"{cell.id}: {output.ename}: {output.evalue}"
        for cell in cells
        for output in cell.get("outputs", [])
        if output.output_type == "error"
    ]


def get_visible_output(cell):
    """Return the cell's stdout and displayed data, without progress bars and widgets."""
    stdout = "".join(output.text for output in cell.outputs if output.get("name") == "stdout")
    bundles = [output.data for output in cell.outputs if "data" in output]
    return stdout, [bundle for bundle in bundles if WIDGET_TYPE not in bundle]


def find_global_names(code):
    """Return the global names that `code` binds, and those that it reads before binding them."""
    bound_names, input_names = set(), set()
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("STORE_NAME", "STORE_GLOBAL", "DELETE_NAME"):
            bound_names.add(instruction.argval)
        elif instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
            input_names |= {instruction.argval} - bound_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            input_names |= find_global_names(constant)[1] - bound_names
    return bound_names, input_names


def list_sources(notebook):
    return [cell.source for cell in list_code_cells(notebook)] + list_solutions(notebook)


def find_rebound_names(notebook):
    """Return the names that more than one cell or solution binds."""
    codes = [compile(source, "cell", "exec") for source in list_sources(notebook)]
    counts = Counter(name for code in codes for name in find_global_names(code)[0])
    return {name for name, count in counts.items() if count > 1}


def find_mutated_names(source):
    """Return the names whose items or attributes `source` assigns or deletes."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            while isinstance(node, ast.Attribute | ast.Subscript):
                node = node.value
            names.add(getattr(node, "id", None))
    return names


def test_notebook_has_teaching_sections_and_no_stored_outputs(notebook):
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert "**You will learn**" in prose
    assert "## What we found" in prose
    assert len(list_solutions(notebook)) in (2, 3)
    assert not any(cell.get("outputs") for cell in notebook.cells)


def test_no_cell_rebinds_or_mutates_a_variable_that_cells_share(notebook):
    rebound_names = find_rebound_names(notebook)
    for source in list_sources(notebook):
        _, input_names = find_global_names(compile(source, "cell", "exec"))
        assert not input_names & rebound_names
        assert not input_names & find_mutated_names(source)


def test_notebook_shows_a_figure_and_no_errors_or_warnings(executed):
    outputs = [output for cell in executed.cells for output in cell.get("outputs", [])]
    assert not list_errors(executed.cells)
    assert not [output for output in outputs if "Warning" in output.get("text", "")]
    assert re.search("plotly|<img|nbsupport-explorer", str(outputs))
    widgets = executed.metadata.get("widgets", {}).values()
    states = [model["state"] for widget in widgets for model in widget["state"].values()]
    assert not [state for state in states if state.get("outputs")]  # a widget captures errors


def test_solutions_show_what_their_answers_claim(replayed):
    cells = [cell for key, cell in replayed.items() if key.startswith(("solution-", "claim-"))]
    assert not list_errors(cells)
    assert all(cell.outputs for cell in cells if cell.id.startswith("solution-"))


def test_cells_give_the_same_output_again_after_later_cells(notebook, executed, replayed):
    cells = list_code_cells(executed)
    assert not list_errors(replayed[cell.id] for cell in cells)
    assert not list_errors([replayed["record-variables"], replayed["changed-variables"]])
    if torch.cuda.is_available():
        pytest.skip("gradients on a GPU differ between calls")
    assert not [
        cell.id
        for cell in cells
        if get_visible_output(cell) != get_visible_output(replayed[cell.id])
    ]
    changed_names, _ = get_visible_output(replayed["changed-variables"])
    assert set(changed_names.split()) <= find_rebound_names(notebook)  # these are local to a cell
