"""Naming one figure of a run, as `expect` does, and reading it from the run's tables."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from nbsupport.attacks.controls import CONTROLS
from nbsupport.data.classes import map_class_indices
from nbsupport.errors import InputError, get_choice, require
from nbsupport.evaluation.by_attack import NORM_COLUMNS
from nbsupport.evaluation.by_class import find_weakest_class, list_class_columns
from nbsupport.evaluation.intervals import list_interval_columns
from nbsupport.evaluation.robustness import NO_DETECTOR, ROBUSTNESS_RATES, list_robustness_columns
from nbsupport.evaluation.tables import list_summary_columns
from nbsupport.study.config.suites import SUITES

WEAKEST = "weakest"
_NAME_COLUMNS = {"class": str, "predicted_class": str}


@dataclass(frozen=True)
class TableSchema:
    """A table has a row for each of its `owners`, or for each owner and qualifier."""

    name: str
    owner_column: str
    owners: Sequence[str]
    columns: Sequence[str]
    qualifier_column: str | None = None
    qualifiers: Mapping[str, str | int] = field(default_factory=dict)  # as typed -> in the table


@dataclass(frozen=True)
class Metric:
    table: TableSchema
    owner: str
    column: str
    qualifier: str | None

    def __str__(self) -> str:
        return f"{self.owner}.{self.column}" + (f"/{self.qualifier}" if self.qualifier else "")

    def select_row(self, table: pd.DataFrame) -> pd.Series | None:
        """Return the row of `table` that holds this figure, or None if it was not measured."""
        schema = self.table
        if self.column not in table.columns:
            return None
        rows = table[table[schema.owner_column] == self.owner]
        if self.qualifier is not None and self.qualifier not in schema.qualifiers:
            if self.column in ROBUSTNESS_RATES and "accuracy" in rows:
                # A class that is never classified correctly has no robust image either.
                rows = rows.assign(**{self.column: rows[self.column].mask(rows.accuracy == 0, 0)})
            return find_weakest_class(rows.assign(detector=self.owner), self.owner, self.column)
        if self.qualifier is not None:
            rows = rows[rows[schema.qualifier_column] == schema.qualifiers[self.qualifier]]
        return rows.iloc[0] if len(rows) else None

    def get_value(self, table: pd.DataFrame) -> float:
        row = self.select_row(table)
        return math.nan if row is None else float(row[self.column])


def build_schemas(
    detectors: Sequence[str], attacks: Sequence[str], class_names: Sequence[str]
) -> list[TableSchema]:
    """Describe the tables of a run with these detectors, attacks and classes."""
    defences = [NO_DETECTOR, *detectors]
    classes = map_class_indices(class_names)
    success = list_interval_columns(["success"])
    network_columns = [*list_interval_columns(["accuracy"]), *list_robustness_columns()]
    detection = [*list_interval_columns(["sae", "sae_all"]), "fae", "flagged_all"]
    distortion = [*list_interval_columns(["median", "extra", "small", "large"]), "mean"]
    return [
        TableSchema("summary", "detector", detectors, list_summary_columns(SUITES, CONTROLS)),
        TableSchema(NO_DETECTOR, "detector", [NO_DETECTOR], network_columns),
        TableSchema("attacks", "attack", attacks, [*success, "hit", *NORM_COLUMNS]),
        TableSchema("white_box", "against", defences, distortion),
        TableSchema("costs", "detector", detectors, ["ms_an_image", "forward_passes"]),
        TableSchema("by_class", "detector", defences, list_class_columns(), "label", classes),
        TableSchema("attacks_by_class", "attack", attacks, success, "label", classes),
        TableSchema(
            "by_attack", "detector", detectors, detection, "attack", {x: x for x in attacks}
        ),
    ]


def parse_metric(owner: str, key: str, schemas: Sequence[TableSchema]) -> Metric:
    """Find the table of `key`, a column or column/qualifier, for a detector or attack `owner`."""
    owners = dict.fromkeys(name for schema in schemas for name in schema.owners)
    get_choice(owners, owner, "detector or attack in expect named")
    column, separator, qualifier = key.partition("/")
    schemas = [schema for schema in schemas if owner in schema.owners]
    schemas = [schema for schema in schemas if bool(schema.qualifier_column) == bool(separator)]
    columns = dict.fromkeys(name for schema in schemas for name in schema.columns)
    get_choice(columns, column, f"column in expect.{owner} named")
    schemas = [schema for schema in schemas if column in schema.columns]
    for schema in schemas:
        is_weakest = qualifier == WEAKEST and schema.qualifier_column == "label"
        require(
            not (is_weakest and WEAKEST in schema.qualifiers),
            f"expect.{owner}.{key} is ambiguous, since a class is named {WEAKEST}. Use its index.",
        )
        if not separator or is_weakest or qualifier in schema.qualifiers:
            return Metric(schema, owner, column, qualifier or None)
    choices = [name for name in schemas[0].qualifiers if not name.isdecimal()][:40]
    raise InputError(
        f"expect.{owner}.{key}: there is no {schemas[0].qualifier_column} {qualifier!r}. After the "
        f"slash, a rate by class takes `{WEAKEST}` or a class index. Names: {', '.join(choices)}."
    )


def read_table(directory: Path, name: str) -> pd.DataFrame:
    """Return a run's table, or an empty one if the run has not written it."""
    path = directory / f"{name}.csv"
    try:
        # A detector, attack or class may be named NA, None or 007.
        return pd.read_csv(path, keep_default_na=False, na_values=[""], dtype=_NAME_COLUMNS)
    except (FileNotFoundError, pd.errors.EmptyDataError):
        return pd.DataFrame()
