"""The shared charts show what the text beside them relies on."""

from types import SimpleNamespace

import numpy as np
import pytest

from nbsupport.figures.charts import plot_curves, plot_histogram


@pytest.mark.parametrize("threshold", [0.004, 0.51, 0.996])
def test_histogram_bars_right_of_the_threshold_hold_the_values_above_it(threshold):
    values = np.random.default_rng(0).beta(0.3, 0.3, 1000)
    group = SimpleNamespace(rows=np.arange(len(values)))
    judge = SimpleNamespace(test=SimpleNamespace(fp=group, sae=group, fae=group))
    for bars in plot_histogram(judge, values, threshold, (0, 1), "score", "title").data:
        percentage = bars.y[bars.x + bars.offset > threshold].sum()
        assert percentage == pytest.approx(100 * (values > threshold).mean())


def test_highlighted_curve_lies_above_dashed_ones_and_those_above_solid_ones():
    lines = dict.fromkeys(["magnet", "cnn_only", "joint"], ([0, 1], [0, 1]))
    highlighted, dashed, solid = plot_curves(lines, "x", "y", "title", ["magnet"]).data
    assert highlighted.zorder > dashed.zorder > solid.zorder
