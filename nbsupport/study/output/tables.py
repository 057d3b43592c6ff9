"""Writing a run's tables so that they only grow: a rerun replaces only its own rows."""

from collections.abc import Sequence
from io import StringIO
from pathlib import Path

import pandas as pd

from nbsupport.storage import write_atomically

# The columns that say whose rows these are, in a table that several notebooks contribute to.
_OWNER_COLUMNS = ("detector", "against", "notebook")


def escape_cell(value: str, prefix: str = "'") -> str:
    """Add `prefix` to a value that a spreadsheet would evaluate: one starting with =, +, - or @.

    Leading whitespace is escaped too, since spreadsheets strip it.
    """
    return prefix + value if value[:1] in "=+-@" or value[:1].isspace() else value


def _read_as_text(source: Path | StringIO) -> pd.DataFrame:
    return pd.read_csv(source, dtype=str, keep_default_na=False, na_values=[""])


def _merge_rows(old: pd.DataFrame, new: pd.DataFrame, owner: str) -> pd.DataFrame:
    """Return `new`, with the owners that only `old` has, and the values that only it has."""
    if old[owner].is_unique and new[owner].is_unique:
        new = new.set_index(owner).combine_first(old.set_index(owner)).loc[new[owner]].reset_index()
    return pd.concat([new, old[~old[owner].isin(new[owner])]])


def merge_csv(path: Path, table: pd.DataFrame, owner_order: Sequence[str]) -> None:
    """Write `table`, with whatever else `path` holds, whose rows join it in `owner_order`."""
    text = table.to_csv(index=False, float_format="%.6g")
    owner = next((column for column in _OWNER_COLUMNS if column in table.columns), None)
    if owner is not None and path.exists() and owner in (old := _read_as_text(path)):
        new = _read_as_text(StringIO(text))
        merged = _merge_rows(old, new, owner)[new.columns.union(old.columns, sort=False)]
        if len(merged) > len(new):
            ranks = {name: rank for rank, name in enumerate(owner_order)}
            merged = merged.sort_values(owner, key=lambda names: names.map(ranks), kind="stable")
        text = merged.to_csv(index=False)
    write_atomically(path, text)


def merge_parquet(path: Path, scores: pd.DataFrame) -> None:
    """Write the table of scores, with the signals in `path` that it lacks."""
    if path.exists():
        saved = pd.read_parquet(path)
        scores = pd.concat([scores, saved.drop(columns=scores.columns, errors="ignore")], axis=1)
    write_atomically(path, scores.to_parquet())
