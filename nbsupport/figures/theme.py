"""The Plotly theme. Each series has a fixed colour from the Okabe-Ito palette in all figures."""

from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go
import plotly.io as pio
from IPython import get_ipython
from IPython.display import HTML, display
from plotly.io.base_renderers import PlotlyRenderer

BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY, PINK, GREY, BLACK = "#56B4E9", "#CC79A7", "#8A8F98", "#000000"

COLOURS = {
    "clean": BLUE,
    "successful": RED,
    "failed": ORANGE,
    "filtered": GREEN,
    "training": GREY,
    "validation": BLUE,
    "cnn_only": BLACK,
    "max_softmax": BLACK,
    "prediction_deviation": BLUE,
    "distance_deviation": SKY,
    "confidence_drop": GREEN,
    "joint": PINK,
    "feature_squeezing": ORANGE,
    "magnet": RED,
    "pixeldefend": GREY,
    "subset_scanning": PINK,
    "mahalanobis": BLUE,
    "lid": ORANGE,
    "sieve_gaussian": GREEN,
    "sieve_median": SKY,
    "robust_surrogate": RED,
    "fused": BLACK,
}
# There are more detectors than colours, so those with the same colour differ in dash style.
DASHES = dict.fromkeys(("subset_scanning", "mahalanobis", "sieve_gaussian", "sieve_median"), "dot")
DASHES |= {"max_softmax": "dot", "lid": "dot", "robust_surrogate": "dash", "cnn_only": "dash"}
CONFIG = {"showSendToCloud": False, "displaylogo": False}
STYLESHEET = Path(__file__).with_name("theme.css").read_text("utf-8")

# theme.css selects on BLACK and on the white backgrounds, to follow a dark page.
_AXIS = {
    "automargin": True,
    "gridcolor": "rgba(138, 143, 152, 0.2)",
    "zerolinecolor": "rgba(138, 143, 152, 0.5)",
    "ticklabelstandoff": 3,
    "ticks": "",
    "title": {"standoff": 10},
}
_LAYOUT = {
    "annotationdefaults": {"arrowcolor": BLACK, "arrowwidth": 1},
    "autotypenumbers": "strict",
    "coloraxis": {"colorbar": {"outlinewidth": 0, "thickness": 12}},
    "colorscale": {"sequential": "Cividis"},
    "colorway": [BLUE, ORANGE, GREEN, RED, SKY, PINK, GREY, BLACK],
    "font": {"family": "system-ui, sans-serif", "size": 13, "color": BLACK},
    "height": 400,
    "hoverlabel": {"align": "left"},
    "legend": {"bgcolor": "rgba(0, 0, 0, 0)"},
    "margin": {"t": 70, "r": 20, "b": 50, "l": 60},
    "modebar": {"bgcolor": "rgba(0, 0, 0, 0)", "color": GREY, "activecolor": SKY},
    "shapedefaults": {"line": {"color": BLACK}},
    "title": {"x": 0, "xref": "container", "pad": {"l": 10}, "font": {"size": 15}},
    "xaxis": _AXIS | {"autotickangles": [0, -45, -90]},
    "yaxis": _AXIS,
}


class _SVGTraceRenderer(PlotlyRenderer):
    """Plotly Express switches to WebGL above 1,000 points, which no stylesheet can reach."""

    def to_mimebundle(self, fig_dict: dict[str, Any]) -> dict[str, Any]:
        for trace in fig_dict["data"]:
            if trace.get("type") == "scattergl":
                trace["type"] = "scatter"
        return super().to_mimebundle(fig_dict)


def use_theme() -> None:
    """Set the default Plotly template and renderer, and pandas' display options.

    The renderer emits Plotly JSON, which JupyterLab and the report both draw offline. In a
    notebook, this also displays the stylesheet that adapts the figures to the page.
    """
    if get_ipython() is not None:
        display(HTML(f"<style>{STYLESHEET}</style>"))
    pio.templates["nbsupport"] = go.layout.Template(layout=_LAYOUT)
    pio.templates.default = "nbsupport"
    pio.renderers["nbsupport"] = _SVGTraceRenderer(CONFIG)
    pio.renderers.default = "nbsupport"
    pd.set_option(
        "display.max_colwidth",
        None,
        "display.max_rows",
        200,
        "display.float_format",
        "{:.2f}".format,
    )
