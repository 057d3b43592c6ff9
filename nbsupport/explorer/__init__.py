"""The explorer: one HTML view of a run's detectors, attacks and thresholds.

Python evaluates everything in advance, and the page looks it up, so it needs no kernel.
"""

from pathlib import Path
from typing import Any

import pandas as pd

from nbsupport.errors import check_keywords
from nbsupport.explorer.bundles import evaluate_selection
from nbsupport.explorer.channel import Channel, Service
from nbsupport.explorer.page import render_page
from nbsupport.explorer.run_data import RunData
from nbsupport.explorer.selection import Selection, build_selection
from nbsupport.study.config.paths import get_working_directory
from nbsupport.study.config.profiles import Profile
from nbsupport.study.study import Study


class Explorer:
    """The view of one run, which a notebook displays."""

    def __init__(self, study: Study, **controls: Any) -> None:
        self._run = run = RunData(study)
        selection = self._build_selection(controls)
        # Rendered here, since IPython only prints an error in `_repr_html_`, and the cell passes.
        self._html, channel_id = render_page(run, selection)
        self._channel = Channel(Service(run), channel_id)

    def _build_selection(self, controls: dict[str, Any]) -> Selection:
        check_keywords(build_selection, controls, "The explorer")
        return build_selection(self._run, **controls)

    def _repr_html_(self) -> str:
        return self._html

    def __repr__(self) -> str:
        return f"Explorer({self._run.study!r})"

    def compute_rates(self, **controls: Any) -> pd.DataFrame:
        """Return the rates that the view shows for `controls`, which are those of `explore`.

        The columns are `sae`, `fae`, `fp` and `harmonic`, in percent. The first row, "all", is for
        the selected attacks together, and the others are for each.
        """
        selection = self._build_selection(controls)
        result = evaluate_selection(self._run, selection)
        columns = {
            "sae": result.rates["successful"].ravel(),
            "fae": result.rates["failed"].ravel(),
            "fp": result.rates["clean"].item(),
            "harmonic": result.harmonic_rates.ravel(),
        }
        return pd.DataFrame(columns, pd.Index(["all", *selection.attacks], name="attack"))


def explore(run: Study | Profile = "quick", **controls: Any) -> Explorer:
    """Build the explorer. Make the call the last line of a notebook cell.

    It lists the detectors that the run has fitted, and fits all if there are none.

    Parameters
    ----------
    run
        A run directory (absolute, or relative to the working directory or its `runs/`), a
        `Study`, or a profile.
    **controls
        What it opens on, if not the d_score histogram of one surrogate: `detector`; `space`,
        `surrogates` and `votes`, in place of its tuned ensemble; `protocol`, "deployed" or
        "paper"; `fp`, as a fraction; `attacks`, names of attacks or suites; and `label`, a class
        index.

    Raises
    ------
    InputError
        If `run` is neither a readable run directory nor a valid profile, or a control is invalid.
    """
    if isinstance(run, str | Path):
        for base_directory in (get_working_directory(), get_working_directory() / "runs"):
            run_directory = base_directory / Path(run).expanduser()
            if (run_directory / "run.json").is_file():
                return Explorer(Study.open(run_directory), **controls)
    return Explorer(run if isinstance(run, Study) else Study(run), **controls)
