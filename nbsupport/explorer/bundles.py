"""The data that a page looks up: a bundle has a table for each of its rules, and images."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from nbsupport.evaluation.judge import Protocol
from nbsupport.explorer.encoding import encode_integers, encode_percentages
from nbsupport.explorer.grid import BIN_COUNT, OUTCOMES, Evaluation, Grid
from nbsupport.explorer.images import count_affordable_images, describe_images, sample_evenly
from nbsupport.explorer.run_data import Ensemble, RunData
from nbsupport.explorer.selection import PROTOCOLS, Selection

TARGET_PERCENTAGES = (
    0.1, 0.2, 0.3, 0.5, 0.7, 1, 1.5, *range(2, 11), 12, 15, 20, 25, 30, 40, 50, 75
)  # fmt: skip
MAX_CLASS_CELLS = 100_000  # tables × attack sets × classes: it bounds the size of the class filter
MAX_FOCUSED_IMAGES = 120
Variant = tuple[str, Ensemble | None]  # a detector, and its surrogates or None for its tuned rule


def _list_attack_sets(run: RunData) -> list[tuple[str, ...]]:
    return list(dict.fromkeys([*run.suites.values(), *((name,) for name in run.attacks)]))


def _list_targets(run: RunData, fp: float) -> list[float]:
    """List `fp`, the run's target, and the round ones that the calibration split can resolve."""
    targets = {round(percentage / 100, 6) for percentage in TARGET_PERCENTAGES}
    return sorted({fp, run.judge.fp, *(target for target in targets if target >= run.lowest_fp)})


def _list_frequent_labels(run: RunData, count: int) -> list[int]:
    """List the `count` classes with the most attacked images, and then the most clean ones."""
    totals = pd.Series(run.judge.test.is_attack).groupby(run.rows.label).agg(["sum", "size"])
    return sorted(totals.nlargest(count, ["sum", "size"]).index)


def _encode_table(
    grid: Grid, variant: Variant, protocol: Protocol, indices: np.ndarray
) -> dict[str, Any]:
    """Evaluate one `variant`. `indices` are the rows of the bundle's images."""
    run, (detector, ensemble) = grid.run, variant
    rule = run.get_rule(detector, ensemble, protocol)
    result, rule_ensemble = grid.evaluate_rule(detector, rule, protocol), run.find_ensemble(rule)
    is_under_class_threshold = (result.scores > result.thresholds[:, None]) & ~result.flags
    encode_rates = partial(encode_percentages, is_increasing=True)
    arrays = {
        "harmonicRates": encode_percentages(result.harmonic_rates[:, :1]),
        "cardIntervals": encode_integers(result.row_intervals[indices]),
        "cardFirstTargets": encode_integers((~result.flags[:, indices]).sum(0)),
    }
    for group in result.rates:
        arrays[f"{group}Rates"] = encode_rates(result.rates[group])
        arrays[f"{group}Counts"] = encode_integers(result.counts[group])
    return {
        "detector": detector,
        "isTuned": ensemble is None,
        "ensemble": rule_ensemble and asdict(rule_ensemble),
        "protocol": protocol,
        "rule": str(rule),
        "range": result.score_range,
        "thresholds": result.thresholds.tolist(),
        "hasClassThresholds": is_under_class_threshold[:, ~run.is_adaptive].any(1).tolist(),
        "intervalBins": result.interval_bins.tolist(),
        "thresholdIntervals": result.threshold_intervals.tolist(),
        "cardScores": [float(f"{score:.3g}") for score in result.scores[indices]],
        "arrays": arrays,
    }


def _build_bundle(grid: Grid, variants: Sequence[Variant], indices: np.ndarray) -> dict[str, Any]:
    tables = [_encode_table(grid, *key, indices) for key in product(variants, PROTOCOLS)]
    spaces = {table["ensemble"]["space"] for table in tables if table["ensemble"]}
    return describe_images(grid.run, indices, sorted(spaces)) | {
        "attackSets": grid.attack_sets,
        "labels": grid.labels,
        "targets": grid.targets,
        "binCount": BIN_COUNT,
        "tables": tables,
    }


def _evaluate_selection(grid: Grid, selection: Selection) -> Evaluation:
    rule = grid.run.get_rule(selection.detector, selection.ensemble, selection.protocol)
    return grid.evaluate_rule(selection.detector, rule, selection.protocol)


def evaluate_selection(run: RunData, selection: Selection) -> Evaluation:
    """Evaluate `selection` alone. Its attack sets are its attacks together, and then each."""
    attack_sets = [selection.attacks, *((name,) for name in selection.attacks)]
    return _evaluate_selection(Grid(run, attack_sets, [selection.label], [selection.fp]), selection)


def _sample_bars(grid: Grid, selection: Selection, count: int, seed: int) -> np.ndarray:
    """Return the rows of up to `count` images, from each bar of the selection's histograms."""
    run, intervals = grid.run, _evaluate_selection(grid, selection).row_intervals
    groups = [run.select_clean_rows(selection.protocol)] + [
        run.select_attacked_rows(selection.attacks, outcome, selection.detector)
        for outcome in OUTCOMES
    ]
    bars = [pd.Series(3 * intervals[rows] + index, rows) for index, rows in enumerate(groups)]
    strata = pd.concat(bars).to_frame("bar").join(run.rows.label)
    if selection.label is not None:
        strata = strata[strata.label == selection.label]
    return sample_evenly(strata, count, seed)


def _sample_false_positives(run: RunData, count: int) -> np.ndarray:
    """Return the rows of up to `count` clean images, from those that each detector flags."""
    is_clean = run.rows.suite == "clean"
    strata = [
        run.rows.loc[is_clean & run.judge.flag_test_rows(rule), ["label"]].assign(detector=name)
        for name, rule in run.tuning.rules.items()
    ]
    return sample_evenly(pd.concat(strata)[["detector", "label"]], count, seed=0)


def build_overview_bundle(run: RunData, opening: Selection) -> dict[str, Any]:
    """Build what works with no kernel: each tuned rule and single surrogate, attack and suite."""
    singles = [Ensemble(space, (name,)) for space, name in product(run.spaces, run.surrogates)]
    variants: list[Variant] = [(name, None) for name in run.detectors]
    variants += product(filter(run.get_measure, run.detectors), singles)
    attack_sets = _list_attack_sets(run)
    class_limit = MAX_CLASS_CELLS // (len(variants) * len(PROTOCOLS) * len(attack_sets))
    labels = [None, *_list_frequent_labels(run, max(class_limit, 10))]
    grid = Grid(run, attack_sets, labels, _list_targets(run, run.judge.fp))

    count, rows = count_affordable_images(run.study.data.image_shape), run.rows
    successes = rows[run.judge.test.is_successful]
    successes = successes.assign(origin=successes.attack + successes.family)
    samples = [
        sample_evenly(successes[["origin", "label"]], count // 2, seed=0),
        _sample_bars(grid, opening, count // 4, seed=0),
        _sample_false_positives(run, count // 5),
        sample_evenly(rows.loc[rows.suite == "clean", ["label", "outcome"]], count // 20, seed=0),
    ]
    return _build_bundle(grid, variants, np.unique(np.concatenate(samples)))


def build_focused_bundle(run: RunData, selection: Selection, seed: int) -> dict[str, Any]:
    """Build the bundle of any one `selection`, with images of only its attacks and its class."""
    attack_sets = list(dict.fromkeys([*_list_attack_sets(run), selection.attacks]))
    grid = Grid(run, attack_sets, [selection.label], _list_targets(run, selection.fp))
    count = min(MAX_FOCUSED_IMAGES, count_affordable_images(run.study.data.image_shape))
    # A class may have no image at all, and the models take no empty batch.
    indices = np.union1d(_sample_bars(grid, selection, count, seed), [0]).astype(int)
    bundle = _build_bundle(grid, [(selection.detector, selection.ensemble)], indices)
    return bundle | {"focus": [selection.attacks, selection.label, seed]}
