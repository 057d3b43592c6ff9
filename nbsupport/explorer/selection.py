"""The state of the explorer's controls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

from nbsupport.errors import get_choice, require
from nbsupport.evaluation.judge import Protocol
from nbsupport.explorer.run_data import Ensemble, RunData

PROTOCOLS: tuple[Protocol, ...] = get_args(Protocol)
OPENING_DETECTOR = "distance_deviation"


@dataclass(frozen=True)
class Selection:
    """The value of each control. `ensemble` is None for the tuned rule, `label` for all classes."""

    detector: str
    ensemble: Ensemble | None
    protocol: Protocol
    fp: float
    attacks: tuple[str, ...]
    label: int | None


def _list_names(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _select_ensemble(run: RunData, detector: str, **fields: Any) -> Ensemble | None:
    """Return the detector's untuned surrogate with the given `fields` replaced, if any is given."""
    fields = {name: value for name, value in fields.items() if value is not None}
    if not fields:
        return None
    default = run.find_ensemble(run.tuning.defaults[detector])
    require(default, f"{detector} has no surrogates, so it takes no {' or '.join(fields)}.")
    assert default is not None
    ensemble = replace(default, **fields)
    get_choice(dict.fromkeys(run.spaces), ensemble.space, "feature space")
    names = _list_names(ensemble.surrogates)
    for name in names:
        get_choice(dict.fromkeys(run.surrogates), name, "surrogate")
    surrogates = tuple(name for name in run.surrogates if name in names)
    require(
        ensemble.votes in range(1, len(surrogates) + 1),
        f"votes must be from 1 to {len(surrogates)}, the surrogate count, not {ensemble.votes}.",
    )
    return replace(ensemble, surrogates=surrogates)


def _select_attacks(run: RunData, names: str | Sequence[str]) -> tuple[str, ...]:
    """Return the attacks that `names`, of suites and of attacks, stand for, in the run's order."""
    choices = run.suites | {name: (name,) for name in run.attacks}
    attacks = {item for name in _list_names(names) for item in get_choice(choices, name, "attack")}
    require(attacks, "attacks is empty, but must name at least one attack or suite.")
    return tuple(name for name in run.attacks if name in attacks)


def build_selection(
    run: RunData,
    *,
    detector: str | None = None,
    space: str | None = None,
    surrogates: str | Sequence[str] | None = None,
    votes: int | None = None,
    protocol: Protocol = "deployed",
    fp: float | None = None,
    attacks: str | Sequence[str] | None = None,
    label: int | None = None,
) -> Selection:
    """Validate the controls that `explore` documents, and give the omitted ones their defaults."""
    if detector is None:
        detector = OPENING_DETECTOR if OPENING_DETECTOR in run.detectors else run.detectors[0]
        if detector == OPENING_DETECTOR:  # on one surrogate, whose score is the d_score itself
            votes = 1 if votes is None else votes
    get_choice(run.tuning.rules, detector, "detector")
    get_choice(dict.fromkeys(PROTOCOLS), protocol, "protocol")
    class_count = len(run.class_names)
    require(
        label is None or label in range(class_count),
        f"label must be a class index from 0 to {class_count - 1}, not {label!r}.",
    )
    return Selection(
        detector,
        _select_ensemble(run, detector, space=space, surrogates=surrogates, votes=votes),
        protocol,
        run.judge.fp if fp is None else float(fp),
        run.suites[run.judge.suite] if attacks is None else _select_attacks(run, attacks),
        None if label is None else int(label),
    )
