"""Several rates of a summary table in one chart."""

from collections.abc import Mapping

import pandas as pd
import plotly.graph_objects as go

from nbsupport.evaluation.intervals import list_interval_columns
from nbsupport.figures.charts import plot_intervals


def plot_rates(
    summary: pd.DataFrame, columns: Mapping[str, str], axis_title: str, title: str
) -> go.Figure:
    """Plot each detector's percentages with their intervals. `columns` maps each to its label."""
    names = list_interval_columns(["rate"])
    tables = [
        summary[list_interval_columns([column])]
        .set_axis(names, axis=1)
        .assign(detector=summary.detector, label=label)
        for column, label in columns.items()
    ]
    figure = plot_intervals(pd.concat(tables), "rate", "detector", "label", axis_title, title)
    return figure.update_xaxes(range=[-2, 102]).update_yaxes(title=None)
