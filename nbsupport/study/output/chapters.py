"""An executed notebook as a chapter of the report."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from latex2mathml.converter import convert
from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from mdit_py_plugins.dollarmath import dollarmath_plugin
from nbformat.v4 import to_notebook

from nbsupport.study.config.paths import NOTEBOOK_PATHS
from nbsupport.study.output.pages import TEMPLATES

_HIDDEN_TAGS = {"parameters", "papermill-error-cell-tag"}


@dataclass(frozen=True)
class Chapter:
    anchor: str
    title: str
    html: str


def get_notebook_path(directory: Path, number: str, is_finished: bool = True) -> Path:
    """Return the path of a notebook's executed copy in the run's `directory`."""
    prefix = "" if is_finished else "unfinished_"
    return directory / "notebooks" / f"{prefix}{NOTEBOOK_PATHS[number].name}"


def _render_formula(latex: str, options: dict[str, Any]) -> str:
    return convert(latex, display="block" if options["display_mode"] else "inline")


def _resolve_links(state: StateCore) -> None:
    """Point a link to a notebook at its chapter, and disable those to files beside notebooks."""
    links = [
        token for block in state.tokens for token in block.children or () if "href" in token.attrs
    ]
    for link in links:
        target = str(link.attrs["href"])
        if match := re.match(r"(\d\d_\w+)\.ipynb", target):
            link.attrs["href"] = f"#{match[1]}"
        elif not target.startswith(("http://", "https://")):
            del link.attrs["href"]


# The notebooks' own prose has folded solutions. What their code says may quote users' names.
_PROSE = MarkdownIt("js-default", {"html": True}).use(dollarmath_plugin, renderer=_render_formula)
_PROSE.core.ruler.push("resolve_links", _resolve_links)
_COMPUTED_TEXT = MarkdownIt("js-default").disable(["image", "link", "autolink"])


def _format_traceback(lines: list[str]) -> str:
    return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(lines))


def render_chapter(path: Path, anchor: str) -> Chapter:
    """Render the notebook at `path`, up to the cell that failed if there is one."""
    cells = []
    # nbformat.read would also validate, which takes longer than all the rendering.
    for cell in to_notebook(json.loads(path.read_bytes())).cells:
        if _HIDDEN_TAGS.isdisjoint(cell.metadata.get("tags", [])):
            cells.append(cell)
        if any(output.output_type == "error" for output in cell.get("outputs", [])):
            break
    heading = re.match(r"# (.+)", cells[0].source)
    html = TEMPLATES.get_template("chapter.html.j2").render(
        cells=cells,
        render_prose=_PROSE.render,
        render_computed_text=_COMPUTED_TEXT.render,
        format_traceback=_format_traceback,
    )
    return Chapter(anchor, heading[1] if heading else anchor, html)
