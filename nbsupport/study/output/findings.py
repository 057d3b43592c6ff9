"""The findings of a report: the worst case, certificates, classes and evasions."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from nbsupport.attacks.suites import format_eps
from nbsupport.detectors.calibration import MAX_CLASS_RATE_FACTOR
from nbsupport.detectors.registry import DEFAULT_DETECTOR
from nbsupport.evaluation.by_class import find_weakest_class
from nbsupport.evaluation.robustness import NO_DETECTOR
from nbsupport.figures.text import format_interval, format_rates
from nbsupport.study.config.settings import Settings
from nbsupport.study.output import headline
from nbsupport.study.output.metrics import read_table
from nbsupport.study.output.pages import Table, format_count

MAX_CLASSES = 20  # in a table or a sentence; the CSV files have all of them
_CLASS_COLUMNS = {
    "class": "The true class.",
    "accuracy": "Its clean images that the network classifies correctly.",
    "fp_all": "Its clean images that are flagged.",
    "n_clean": "The number of its clean images.",
    "success": "Its attacked images that some oblivious attack misclassifies within its budget.",
    "detection": "Its successful examples of the headline suite that are flagged.",
    "n_attacked": "The number of its correctly classified test images, which are attacked.",
}
_EVASION_LEGEND = {
    "class": "Each row is a true class, and each other column a predicted class.",
    "cells": "The percentage of the row's attacked images on which some oblivious attack, within "
    "its budget, is predicted as the column's class and not flagged.",
}


@dataclass(frozen=True)
class KeyFigure:
    label: str
    percentage: float | None  # None if it was not measured
    sentence: str


@dataclass(frozen=True)
class Section:
    title: str
    sentences: list[str]
    table: Table
    key_figures: Sequence[KeyFigure] = ()
    notes: Sequence[str] = ()


def _describe_robustness(
    table: pd.DataFrame, name: str, column: str, label: str, attacks: str
) -> KeyFigure:
    row, bare_row = table.loc[name], table.loc[NO_DETECTOR]
    if pd.isna(row[column]):
        return KeyFigure(label, None, f"Robustness to {attacks} was not measured.")
    sentence = (
        f"Against {attacks}, {format_interval(row, column, unit='%')} of "
        f"{row[f'n_{column}']:,.0f} correctly classified images are empirically robust with "
        f"{name}, and {bare_row[column]:.1f}% with no detector."
    )
    if table[column].max() > max(row[column], bare_row[column]):
        sentence += f" With {table[column].idxmax()}, {table[column].max():.1f}% are."
    return KeyFigure(label, row[column], sentence)


def _describe_certificates(table: pd.DataFrame, name: str, eps: float) -> list[KeyFigure]:
    """Describe `name` if it certifies an image, and the detector that certifies the most."""
    rates = table.robust_certified[table.robust_certified > 0]
    if rates.empty:
        return []
    row = table.loc[name if name in rates else rates.idxmax()]
    sentence = (
        f"With {row.name}, {format_interval(row, 'robust_certified', unit='%')} of "
        f"{row.n_robust_certified:,.0f} correctly classified images are certified: provably, no "
        f"perturbation within ε = {format_eps(eps)} changes the prediction without being flagged."
    )
    if rates.max() > row.robust_certified:
        sentence += f" {rates.idxmax()} certifies {rates.max():.1f}%."
    return [KeyFigure("Certified within ε", row.robust_certified, sentence)]


def _describe_detection(row: pd.Series) -> KeyFigure:
    sentence = f"{row.name} flags {row.fp_all:.1f}% of {row.n_clean:,.0f} clean images. "
    if not row.n_successful:
        sentence += "No attack of the headline suite succeeded, so there is no detection rate."
        return KeyFigure("Detection rate", None, sentence)
    sentence += (
        f"On the headline suite, its detection rate is {row.sae_all:.1f}% as a mean over the "
        f"attack families, and {row.sae_all_pooled:.1f}% pooled over the "
        f"{row.n_successful:,.0f} successful examples. Those attacks ignore the detector."
    )
    return KeyFigure("Detection rate", row.sae_all, sentence)


def _summarise_headline(
    table: pd.DataFrame, name: str, eps: float, sentences: list[str], notes: list[str]
) -> Section:
    by_name = table.set_index("detector")
    adaptive = f"adaptive and oblivious attacks within ε = {format_eps(eps)}"
    oblivious = "the oblivious attacks at their own budgets (which may exceed ε)"
    key_figures = [
        _describe_robustness(by_name, name, "robust_adaptive", "Worst case within ε", adaptive),
        *_describe_certificates(by_name, name, eps),
        _describe_robustness(by_name, name, "robust_oblivious", "Oblivious attacks", oblivious),
        _describe_detection(by_name.loc[name]),
    ]
    legend = headline.describe_columns(table)
    cells = format_rates(table, list(legend)[1:]).rename_axis("detector")
    caption = (
        "Percentages on the test split, as deployed, with 95% intervals; a dash was not measured. "
        + headline.describe_order(table)
    )
    return Section("Findings", sentences, Table(cells, caption, legend, name), key_figures, notes)


def _summarise_classes(rows: pd.DataFrame, name: str, fp: float) -> Section:
    robustness = "robust_adaptive" if rows.robust_adaptive.notna().any() else "robust_oblivious"
    counts = {robustness: f"n_{robustness}", "fp_all": "n_clean", "accuracy": "n_clean"}
    sentences = [
        f"The weakest class in {column} is {row['class']}, with "
        f"{format_interval(row, column, unit='%')} of {format_count(row[count], 'image')}."
        for column, count in counts.items()
        if (row := find_weakest_class(rows, name, column)) is not None
    ]
    undersampled = rows["class"][1 / (rows.n_calibration + 1) > MAX_CLASS_RATE_FACTOR * fp]
    if len(undersampled):
        sentences.append(
            f"Too few calibration images are predicted as {', '.join(undersampled[:MAX_CLASSES])}"
            f"{' and others' if len(undersampled) > MAX_CLASSES else ''} to hold their "
            f"false-positive rate to {MAX_CLASS_RATE_FACTOR * fp:.0%}."
        )
    legend = _CLASS_COLUMNS.copy()
    if rows.robust_certified.any():
        legend["robust_certified"] = headline.COLUMN_DESCRIPTIONS["robust_certified"]
    legend[robustness] = headline.COLUMN_DESCRIPTIONS[robustness]
    legend[f"n_{robustness}"] = f"The number of images behind {robustness}."
    weakest_rows = rows.sort_values(robustness, kind="stable").head(MAX_CLASSES)
    cells = format_rates(weakest_rows.drop(columns=["detector", "label"]), list(legend)[1:])
    caption = (
        f"Percentages with 95% intervals; a dash has no images. Sorted by {robustness}, the "
        "weakest first. by_class.csv has every detector and class."
    )
    table = Table(cells.rename_axis("class"), caption, legend)
    return Section(f"By class, with {name}", sentences, table)


def _summarise_evasions(rows: pd.DataFrame, name: str) -> Section:
    ranked = rows.sort_values("evaded", ascending=False, kind="stable")
    worst = ranked.iloc[0]
    sentence = (
        f"The most frequent evasion is {worst['class']} passing as {worst.predicted_class}: "
        f"{worst.n_evaded} of {format_count(worst.n_attacked, 'attacked image')}."
    )
    for column in ("label", "predicted"):
        ranked = ranked[ranked[column].isin(ranked[column].unique()[:MAX_CLASSES])]
    keys = {"index": ["label", "class"], "columns": ["predicted", "predicted_class"]}
    matrix = ranked.pivot(**keys, values="evaded").sort_index().sort_index(axis=1)
    cells = matrix.droplevel(0).droplevel(0, axis=1).fillna(0).map("{:.0f}".format)
    table = Table(cells, "evasions.csv has counts and intervals.", _EVASION_LEGEND)
    return Section(f"Evasions of {name}, from class to class", [sentence], table)


def summarise_findings(
    directory: Path,
    settings: Settings,
    missing_detectors: Sequence[str] = (),
    is_unsound: bool = False,
) -> list[Section]:
    """Describe the default detector, or else the first of the headline table.

    `missing_detectors` have not been measured. If `is_unsound`, no certificate is reported.
    """
    table = headline.read_headline_table(directory, is_unsound)
    names = [name for name in table.get("detector", []) if name != NO_DETECTOR]
    if not names:
        return []
    name = DEFAULT_DETECTOR if DEFAULT_DETECTOR in names else names[0]
    role = "the default detector" if name == DEFAULT_DETECTOR else "the first detector in the table"
    sentences = [f"These figures are for {name}, {role}."]
    if missing_detectors:
        sentences.append(
            f"With {format_count(len(missing_detectors), 'detector')} not measured, this run "
            "does not show which detector is best."
        )
    descriptions = read_table(directory, "descriptions").dropna()
    notes = [f"{item.detector}: {item.description}." for item in descriptions.itertuples()]
    by_class, evasions = (read_table(directory, item) for item in ("by_class", "evasions"))
    if is_unsound:
        by_class["robust_certified"] = 0
    sections = [
        _summarise_headline(table, name, settings.eps, sentences, notes),
        _summarise_classes(by_class[by_class.detector == name], name, settings.fp),
    ]
    if len(rows := evasions[evasions.detector == name]):
        sections.append(_summarise_evasions(rows, name))
    return sections
