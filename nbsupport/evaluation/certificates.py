"""Certified radii beside the attacks' results, which must never contradict them."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from nbsupport.detectors.calibration import Rule
from nbsupport.errors import SoundnessError
from nbsupport.evaluation.judge import Judge
from nbsupport.evaluation.robustness import flag_by_detector, is_within_budget


def check_known_evasions(
    judge: Judge,
    rules: Mapping[str, Rule],
    images: pd.DataFrame,
    minimal_epsilons: pd.DataFrame | None = None,
) -> None:
    """Raise `SoundnessError` if any recorded example evades within a certified radius.

    `images` is from `build_image_table`, and the other parameters are that function's.
    """
    rows = judge.test.rows
    for name, flags in flag_by_detector(judge, rules).items():
        certified = images[(images.detector == name) & (images.certified_levels > 0)]
        is_evasion = (rows.suite != "clean") & (rows.predicted != rows.label) & ~flags
        evasions = rows.loc[is_evasion, ["source", "attack", "linf"]].dropna()
        if minimal_epsilons is not None:
            attempts = minimal_epsilons[minimal_epsilons.against == name]
            columns = {"source": attempts.source, "linf": attempts.levels / 255}
            evasions = pd.concat([evasions, pd.DataFrame(columns).assign(attack="white-box")])
        evasions = evasions.merge(certified, on="source")
        violations = evasions[is_within_budget(evasions.linf, evasions.certified_levels / 255)]
        if len(violations):
            first = violations.iloc[0]
            raise SoundnessError(
                f"The certificate of {name} is unsound on {violations.source.nunique()} images. "
                f"Image {first.source} is certified to {first.certified_levels}/255, and the "
                f"{first.attack} attack evades at {255 * first.linf:.3g}/255."
            )


def compute_robustness_curves(images: pd.DataFrame, minimal_epsilons: pd.DataFrame) -> pd.DataFrame:
    """Compute the `certified` and `empirical` robust percentages at each ε, in steps of 1/255.

    Both are unweighted, and over the same `n_images`: those of `minimal_epsilons`. So the true
    percentage on these images lies between them. The table has a row per detector and `levels`.
    """
    smallest = minimal_epsilons.groupby(["against", "source"]).levels.min()
    sample = images.join(smallest, on=["detector", "source"], how="inner")
    levels, tables = np.arange(1, 256), []
    for name, rows in sample.groupby("detector", sort=False):
        is_accepted = ~rows.flagged.to_numpy()
        is_certified = rows.certified_levels.to_numpy() >= levels[:, None]
        is_unbroken = rows.levels.to_numpy() > levels[:, None]
        columns = {
            "detector": name,
            "levels": levels,
            "certified": 100 * (is_certified & is_accepted).mean(1),
            "empirical": 100 * (is_unbroken & is_accepted).mean(1),
            "n_images": len(rows),
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)
