"""The headline table of a run: one row for each detector, with every column explained."""

import textwrap
from pathlib import Path

import pandas as pd

from nbsupport.evaluation.robustness import NO_DETECTOR
from nbsupport.study.output.metrics import read_table
from nbsupport.study.stages.fitting import LOW_FPR_DETECTOR

COLUMN_DESCRIPTIONS = {
    "robust_adaptive": "The worst case: of a sample of correctly classified images, those that are "
    "not flagged and on which none of our attacks within eps evades, even one that knows the "
    "detector. Empirical, so a stronger attack can lower it.",
    "robust_certified": "Correctly classified images that are not flagged, and on which provably "
    "no attack within eps evades.",
    "robust_oblivious": "Correctly classified images that are not flagged, and on which none of "
    "the attacks that ignore the detector evades within its own budget.",
    "fp_all": "The false-positive rate: clean images that are flagged. Lower is better.",
    "standard_all": "The detection rate on the standard suite's successful attacks, as a mean "
    "over attack families.",
    "sae_all": "The detection rate on the headline suite's successful attacks, as a mean over "
    "attack families.",
    "hard_all": "The detection rate on the hard suite's successful attacks, whose perturbations "
    "are small, as a mean over attack families.",
}
_RANKING = ["robust_adaptive", "robust_certified", "robust_oblivious", "sae_all"]
_ROW_DESCRIPTIONS = {
    NO_DETECTOR: "the network without a detector",
    LOW_FPR_DETECTOR: "fused at 1% false positives",
}


def read_headline_table(directory: Path, is_unsound: bool = False) -> pd.DataFrame:
    """Return the rows of summary.csv and of the bare network, the most robust first.

    If `is_unsound`, the certified rates are withheld as NaN.
    """
    table = pd.concat([read_table(directory, name) for name in ("summary", NO_DETECTOR)])
    if table.empty:
        return table
    if is_unsound:
        table["robust_certified"] = float("nan")
    return table.sort_values(_RANKING, ascending=False, kind="stable", ignore_index=True)


def describe_columns(table: pd.DataFrame) -> dict[str, str]:
    """Explain `detector`, and then each of the headline columns that has a value in `table`."""
    columns = [name for name in COLUMN_DESCRIPTIONS if name in table and table[name].notna().any()]
    names = set(table.detector)
    rows = [f"{name} is {text}." for name, text in _ROW_DESCRIPTIONS.items() if name in names]
    return {"detector": " ".join(rows)} | {name: COLUMN_DESCRIPTIONS[name] for name in columns}


def describe_order(table: pd.DataFrame) -> str:
    ranking = [name for name in _RANKING if table[name].notna().any()]
    return f"Sorted by {', then '.join(ranking)}." if ranking else ""


def format_headline_table(directory: Path, is_unsound: bool) -> str:
    """Return the table and its legend for a terminal, or "" if no detector was measured."""
    if (table := read_headline_table(directory, is_unsound)).empty:
        return ""
    legend = describe_columns(table)
    text = (
        table[list(legend)]
        .set_index("detector")
        .to_string(float_format="%.1f", na_rep="-", index_names=False)
    )
    lines = [
        textwrap.fill(f"{name}: {description}", 100, subsequent_indent="  ")
        for name, description in legend.items()
    ]
    caption = f"Percentages on the test split, as deployed. {describe_order(table)}"
    return "\n".join([text, "", caption, *lines])
