"""The table of the grey-box swarm attack."""

import pandas as pd

from nbsupport.evaluation.intervals import compute_count_interval


def summarise_swarm(attempts: pd.DataFrame) -> pd.DataFrame:
    """Return the paper's Tables 7 and 8, from a row for each attempt.

    The detection rate is over the misclassified attempts, and NaN where there is no detector.
    """
    records = []
    for name, group in attempts.groupby("against", sort=False):
        misclassified = group[group.fooled]
        has_detector = name in attempts.columns
        detections = misclassified.detected if has_detector else pd.Series(dtype=bool)
        records.append(
            {"against": name, "attempts": len(group), "n_fooled": len(misclassified)}
            | {"l2": misclassified.l2.mean()}
            | group[["queries", "iterations"]].mean().to_dict()
            | (100 * group[["fooled", "evaded_copy"]].mean()).to_dict()
            | compute_count_interval(detections, "detection")
            | compute_count_interval(group.undetected, "fooled_undetected")
            | group[["seconds", "in_model"]].iloc[0].to_dict()
        )
    return pd.DataFrame(records)
