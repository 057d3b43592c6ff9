"""Text and table formatting for notebooks, the report and the terminal."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd
from IPython.display import Markdown, display

from nbsupport.evaluation.paper import join_paper_results


def display_markdown(text: str) -> None:
    """Render `text` as Markdown in a notebook, for prose that contains computed values."""
    display(Markdown(text))


def display_list(items: Mapping[str, str]) -> None:
    """Render each term of `items` and its Markdown text as a bullet. Unlike a table, it wraps."""
    display_markdown("\n".join(f"- {term}: {text}" for term, text in items.items()))


def display_source(*functions: Callable[..., Any]) -> None:
    """Render the source code of `functions` in a notebook."""
    display_markdown("```python\n" + "\n\n".join(map(inspect.getsource, functions)) + "```")


def display_paper_comparison(
    measured: pd.DataFrame, table_name: str, dataset_name: str, columns: Sequence[str]
) -> None:
    """Display `columns` of `measured` with the surrogate paper's, if it reports `dataset_name`."""
    if (table := join_paper_results(measured, table_name, dataset_name, columns)) is not None:
        display_markdown(
            "Our results and the paper's, whose networks are far larger unless the profile "
            "replicates them:"
        )
        display(table.style.format(precision=2, na_rep="–", escape="html"))


def format_interval(row: pd.Series, column: str, digits: int = 1, unit: str = "") -> str:
    """Format `row[column]` with its `_low` and `_high` bounds, as in 91.5 (90.2–92.7)."""
    if pd.isna(row[column]):
        return "–"
    estimate, low, high = (
        f"{row[column + suffix]:z.{digits}f}" for suffix in ("", "_low", "_high")
    )
    separator = " to " if "-" in low else "–"  # a dash is ambiguous next to a minus sign
    return f"{estimate}{unit} ({low}{separator}{high})"


def format_rates(table: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    """Format `columns` as strings, with intervals if present, indexed by the first column."""

    def format_cell(row: pd.Series, column: str) -> str:
        value = row[column]
        if pd.isna(value):
            return "–"
        if f"{column}_low" in row:
            return format_interval(row, column, 2 if column == "lead" else 1)
        if not isinstance(value, float):
            return str(value)
        return f"{value:.3f}" if column.endswith(("l2", "linf")) else f"{value:.1f}"

    cells = [[format_cell(row, column) for column in columns] for _, row in table.iterrows()]
    return pd.DataFrame(cells, table.iloc[:, 0].tolist(), list(columns))
