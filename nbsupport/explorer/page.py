"""The explorer as one HTML fragment: a still, and the script and data that replace it."""

import base64
import hashlib
from dataclasses import asdict
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from nbsupport.explorer.bundles import (
    build_focused_bundle,
    build_overview_bundle,
    evaluate_selection,
)
from nbsupport.explorer.certificates import describe_worst_case
from nbsupport.explorer.encoding import encode_json
from nbsupport.explorer.grid import BIN_COUNT
from nbsupport.explorer.playground import describe_playground
from nbsupport.explorer.run_data import ADAPTIVE_ATTACK, RunData
from nbsupport.explorer.selection import Selection, build_selection
from nbsupport.figures.theme import COLOURS, GREY

STATIC_DIRECTORY = Path(__file__).with_name("static")
# They share one function scope, and each may use those before it while it loads.
_SCRIPTS = (
    "dom", "data", "kernel", "charts", "cards", "controls", "events", "scores", "radius",
    "playground", "view",
)  # fmt: skip
_RATE_NAMES = {"clean": "FP", "successful": "SAE", "failed": "FAE"}


def describe_run(run: RunData, selection: Selection) -> dict[str, Any]:
    """Return all that a page needs of `run`, to open on `selection` and to work with no kernel."""
    default = build_selection(run)
    bundles = [build_overview_bundle(run, default)]
    if selection != default:
        bundles.append(build_focused_bundle(run, selection, seed=0))
    ensembles = filter(None, map(run.find_ensemble, run.tuning.defaults.values()))
    return {
        "name": run.study.directory.name,
        "fp": run.judge.fp,
        "lowestFp": run.lowest_fp,
        "classNames": run.class_names,
        "detectors": [{"name": name, "measure": run.get_measure(name)} for name in run.detectors],
        "spaces": run.spaces,
        "surrogates": run.surrogates,
        "defaultEnsemble": next(map(asdict, ensembles), None),
        "suites": [{"name": name, "attacks": attacks} for name, attacks in run.suites.items()],
        "adaptiveAttack": ADAPTIVE_ATTACK,
        "selection": asdict(selection),
        "bundles": bundles,
        "worstCase": describe_worst_case(run),
        "playground": describe_playground(run),
    }


def _render_still(run: RunData, selection: Selection) -> str:
    """Render the opening histograms as an image, which JupyterLab shows even if untrusted."""
    result, shapes = evaluate_selection(run, selection), []
    for row, (group, counts) in enumerate(result.counts.items()):
        heights = np.log1p(np.bincount(result.interval_bins, counts[0, 0], BIN_COUNT))
        heights *= 55 / max(heights.max(), 1)
        baseline, rate = 85 * (row + 1), result.rates[group][0, 0, 0]
        outline = "".join(f"V{baseline - height:.1f}h15" for height in heights)
        caption = f"{group}: " + ("none" if np.isnan(rate) else f"{_RATE_NAMES[group]} {rate:.1f}%")
        shapes.append(f'<path d="M0 {baseline}{outline}V{baseline}z" fill="{COLOURS[group]}"/>')
        shapes.append(f'<text y="{baseline - 62}" fill="{GREY}">{caption}</text>')
    position = np.interp(result.thresholds[0], result.score_range, [0, 15 * BIN_COUNT])
    shapes.append(f'<path d="M{position:.1f} 28V260" stroke="{GREY}" stroke-width="2"/>')
    low, high = result.score_range
    shapes.append(f'<text y="274" fill="{GREY}">{low:.2g}</text>')
    shapes.append(f'<text x="100%" y="274" text-anchor="end" fill="{GREY}">{high:.2g}</text>')
    attributes = f'width="{15 * BIN_COUNT}" height="280" font-family="sans-serif" font-size="14"'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" {attributes}>{"".join(shapes)}</svg>'
    rule = run.get_rule(selection.detector, selection.ensemble, selection.protocol)
    return (
        f"<p><b>Score histograms of {escape(str(rule))}</b>, on a log scale. The line is the "
        f"threshold, {result.thresholds[0]:.3g}, for a target of {100 * selection.fp:g}%.</p>"
        '<img alt="Score histograms of the clean images, and of successful and failed attacks" '
        f'src="data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}">'
        "<p>The controls need scripts. In JupyterLab, run the cell or trust the notebook.</p>"
    )


def _read_asset(name: str) -> str:
    return (STATIC_DIRECTORY / name).read_text("utf-8")


def render_page(run: RunData, selection: Selection) -> tuple[str, str]:
    """Return the view, and the id of the channel on which it asks a kernel for more.

    The id is a hash, so a cell that is run again has the same output.
    """
    payload = encode_json(
        {
            "markup": f"<style>{_read_asset('view.css')}</style>{_read_asset('view.html')}",
            "colours": {group: COLOURS[group] for group in _RATE_NAMES},
            "run": describe_run(run, selection),
        }
    )
    channel_id = hashlib.sha256(bytes(run.study.directory) + payload.encode()).hexdigest()
    script = "\n".join(_read_asset(f"{name}.js") for name in _SCRIPTS)
    start = f'startView(document.currentScript.parentElement, "{channel_id}", "{payload}");'
    html = (
        f'<div class="nbsupport-explorer mathjax_ignore">{_render_still(run, selection)}'
        f'<script>(() => {{\n"use strict";\n{script}\n{start}\n}})();</script></div>'
    )
    return html, channel_id
