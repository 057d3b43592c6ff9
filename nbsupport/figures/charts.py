"""Plotly charts that several notebooks use."""

import html
from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd
import plotly.express as px
import plotly.graph_objects as go

from nbsupport.evaluation.judge import Judge
from nbsupport.figures.theme import COLOURS, DASHES, GREY


def plot_heat_map(
    table: pd.DataFrame, title: str, unit: str = "%", digits: int = 0, **options: object
) -> go.Figure:
    """Plot `table` as an annotated heat map, in its order. `options` go to `px.imshow`."""
    figure = px.imshow(
        table, text_auto=f".{digits}f", aspect="auto", labels={"color": unit}, **options
    )
    axis = {"type": "category", "showgrid": False, "dtick": 1}
    figure.update_xaxes(axis).update_yaxes(axis).update_traces(xgap=1, ygap=1, textfont_size=11)
    # Labels that do not fit side by side are rotated, and then need their length in height.
    label_lengths = [len(str(name)) for name in table.columns]
    label_height = min(7 * max(label_lengths, default=0), 150) if sum(label_lengths) > 40 else 20
    return figure.update_layout(
        title={"text": title, "subtitle_text": "" if unit in title else f"Unit: {unit}"},
        height=130 + label_height + (23 if len(table) > 8 else 32) * len(table),
        coloraxis_showscale=False,
    )


def pivot_table(table: pd.DataFrame, index: str, columns: str, values: str) -> pd.DataFrame:
    """Pivot `table` as `DataFrame.pivot` does, keeping labels in order of first appearance."""
    pivoted = table.pivot(index=index, columns=columns, values=values)
    return pivoted.loc[table[index].unique(), table[columns].unique()]


def _compute_bin_edges(value_range: tuple[float, float], threshold: float) -> np.ndarray:
    """Return 41 edges over `value_range`, with the nearest inner one moved onto `threshold`."""
    edges = np.linspace(*value_range, 41)
    if edges[0] < threshold < edges[-1]:
        edges[1 + np.abs(edges[1:-1] - threshold).argmin()] = threshold
    return edges


def plot_histogram(
    judge: Judge,
    values: np.ndarray,
    threshold: float,
    value_range: tuple[float, float],
    axis_title: str,
    title: str,
) -> go.Figure:
    """Plot histograms of `values` for clean images and successful and failed attacks.

    `values` has one entry for each row of the test split, and is clipped to `value_range`.
    """
    bin_edges, figure = _compute_bin_edges(value_range, threshold), go.Figure()
    for name, rate in (
        ("clean", judge.test.fp),
        ("successful", judge.test.sae),
        ("failed", judge.test.fae),
    ):
        # Binned here, since a plotly histogram would embed every raw value in the page.
        counts = np.histogram(values[rate.rows].clip(*value_range), bin_edges)[0]
        percentages = 100 * counts / max(counts.sum(), 1)
        label = f"{name} ({counts.sum():,})"
        figure.add_bar(
            x=(bin_edges[1:] + bin_edges[:-1]) / 2,
            y=percentages,
            width=np.diff(bin_edges) * 0.3,
            offset=np.diff(bin_edges) * (0.3 * len(figure.data) - 0.45),
            name=label,
            marker_color=COLOURS[name],
        )
    figure.add_vline(
        threshold, line_dash="dash", annotation_text="threshold", annotation_position="top"
    )
    figure.update_yaxes(title="fraction of its group (%, log scale)", type="log", dtick=1)
    return figure.update_layout(title=title, xaxis_title=axis_title)


def plot_curves(
    lines: Mapping[str, tuple[object, object]],
    x_title: str,
    y_title: str,
    title: str,
    highlight: Collection[str] = ("fused",),
) -> go.Figure:
    """Plot a step curve for each entry of `lines`: detector name -> (x values, y percentages).

    Dashed curves lie above solid ones, and those in `highlight` are thick and above the rest.
    """
    figure = go.Figure()
    for name, (x_values, y_values) in lines.items():
        dash = DASHES.get(name, "solid" if name in COLOURS else "dashdot")
        style = {"color": COLOURS.get(name, GREY), "dash": dash, "shape": "hv"}
        figure.add_scatter(
            x=x_values,
            y=y_values,
            name=name,
            mode="lines",
            line=style | {"width": 3.5 if name in highlight else 2},
            zorder=2 * (name in highlight) + (dash != "solid"),
        )
    figure.update_yaxes(title=y_title, range=[0, 101])
    height = max(450, 160 + 21 * len(lines))  # a legend that is taller than the plot scrolls
    return figure.update_layout(title=title, xaxis_title=x_title, height=height)


def plot_intervals(
    table: pd.DataFrame,
    value_column: str,
    label_column: str,
    group_column: str,
    axis_title: str,
    title: str,
) -> go.Figure:
    """Plot `value_column` with error bars from its `_low` and `_high` columns.

    The y axis lists `label_column`, and each value of `group_column` is one trace.
    """
    figure, symbols = go.Figure(), ["circle", "diamond", "square"]
    for index, (name, group) in enumerate(table.groupby(group_column, sort=False)):
        upper_error = group[f"{value_column}_high"] - group[value_column]
        lower_error = group[value_column] - group[f"{value_column}_low"]
        figure.add_scatter(
            x=group[value_column],
            y=group[label_column],
            name=html.escape(str(name), quote=False),
            mode="markers",
            orientation="h",
            marker={"size": 9, "symbol": symbols[index % len(symbols)]},
            error_x={"array": upper_error, "arrayminus": lower_error, "thickness": 1.2, "width": 3},
        )
    figure.update_yaxes(title=label_column, autorange="reversed").update_xaxes(title=axis_title)
    height = 160 + 12 * len(table) + 12 * table[label_column].nunique()
    return figure.update_layout(title=title, height=height, scattermode="group", scattergap=0.4)
