"""The headline table as LaTeX, for the booktabs package."""

import pandas as pd

_HEADINGS = {
    "fp_all": "False positives",
    "sae_all": "Detection",
    "auroc": "AUROC",
    "robust_oblivious": "Oblivious",
    "robust_adaptive": "Adaptive",
    "robust_certified": "Certified",
}
_PREAMBLE = (
    "% Needs \\usepackage{booktabs}. Percentages, with 95% intervals. The last three columns are\n"
    "% the images that stay robust. summary.csv has the counts.\n"
)


def _format_cell(value: float, low: float, high: float) -> str:
    if pd.isna(value):
        return "--"
    interval = "" if pd.isna(low) else rf" {{\tiny [{low:.1f}, {high:.1f}]}}"
    return f"{value:.1f}{interval}"


def format_latex_summary(summary: pd.DataFrame) -> str:
    """Return a `tabular` with the main rates in the rows of `summary`."""
    table = pd.DataFrame({"Detector": summary.detector.tolist()})
    for rate, heading in _HEADINGS.items():
        estimates = summary.reindex(columns=[rate, f"{rate}_low", f"{rate}_high"])
        table[heading] = [_format_cell(*row) for row in estimates.to_numpy()]
    style = table.style.hide(axis="index").format(escape="latex", subset="Detector")
    return _PREAMBLE + style.to_latex(hrules=True, column_format="l" + "r" * len(_HEADINGS))
