"""What report.html and sweep.html share: one offline file, with figures that fit any screen."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import jinja2
import pandas as pd
from plotly.offline import get_plotlyjs

from nbsupport.figures.theme import STYLESHEET
from nbsupport.storage import write_atomically

TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass(frozen=True)
class Notice:
    """A statement at the top of a page about how the run ended."""

    level: Literal["success", "warning", "error"]
    title: str
    text: str


@dataclass(frozen=True)
class Table:
    """`cells` are percentages as text, or counts in the columns whose names start with n_."""

    cells: pd.DataFrame
    caption: str
    legend: dict[str, str]  # column -> explanation
    highlighted_row: str | None = None


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def write_page(path: Path, **context: Any) -> None:
    """Render the template that is named after `path`, with `context`, to `path`."""
    page = TEMPLATES.get_template(f"{path.name}.j2").render(
        context,
        written_at=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        theme_css=STYLESHEET,
        plotly_js=get_plotlyjs(),
    )
    write_atomically(path, page)
