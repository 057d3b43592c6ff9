"""The results that the surrogate paper reports, for comparison with the measured ones.

Source: Feldsar, Mayer and Rauber, "Detecting Adversarial Examples Using Surrogate Models", Machine
Learning and Knowledge Extraction 5(4), 2023, doi 10.3390/make5040087. Each row names its table.
Table 6 prints the joint SAE rate as 98.26; its rows and its harmonic rate give 93.26, used here.
"""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd


def load_paper_results(name: str, data: str) -> pd.DataFrame:
    """Load table `name` (attacks, detectors or swarm) for data set `data`, by its first column."""
    table = pd.read_csv(Path(__file__).with_name(f"{name}.csv"), index_col=0)
    return table[table.data == data]


def join_paper_results(
    measured: pd.DataFrame, name: str, data: str, columns: Sequence[str]
) -> pd.DataFrame | None:
    """Join `columns` of `measured` with those of the paper's table `name`, for each network.

    Returns None if the paper does not cover the data set `data`.
    """
    published = load_paper_results(name, data)
    if published.empty:
        return None
    measured = measured.set_index(published.index.name)
    tables = {"ours": measured} | {
        f"paper, {network}": rows for network, rows in published.groupby("network", sort=False)
    }
    joined = pd.concat({key: table[list(columns)] for key, table in tables.items()}, axis=1)
    return joined.loc[measured.index.intersection(published.index)].swaplevel(axis=1)[list(columns)]
