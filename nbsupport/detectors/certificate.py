"""The thresholds that carry a certificate on one signal over to a rule with several members."""

from collections.abc import Callable, Sequence

import numpy as np

from nbsupport.detectors.calibration import Signals

_LOWEST_SIGNAL = -1e100  # finite, so that a rule's arithmetic gives no NaN
_SEARCH_RANGE, _BISECTION_STEPS = 1e6, 60


def find_sufficient_values(
    combine_signals: Callable[[Signals], np.ndarray],
    signal_names: Sequence[str],
    name: str,
    thresholds: np.ndarray,
) -> np.ndarray:
    """Return for each class a value of the signal `name` from which an image is always flagged.

    `combine_signals` must never fall when a signal rises, so that the worst case has every other
    signal at its minimum. A class gets infinity if `name` alone cannot exceed its element of
    `thresholds` (classes,), as in a rule that needs two votes.
    """

    def flag_values(values: np.ndarray) -> np.ndarray:
        signals = dict.fromkeys(signal_names, np.full(len(thresholds), _LOWEST_SIGNAL))
        return combine_signals(signals | {name: values}) > thresholds

    upper = np.full(len(thresholds), _SEARCH_RANGE)
    lower = -upper
    for _ in range(_BISECTION_STEPS):
        middle = (lower + upper) / 2
        is_flagged = flag_values(middle)
        lower, upper = np.where(is_flagged, lower, middle), np.where(is_flagged, middle, upper)
    return np.where(flag_values(upper), upper, np.inf)
