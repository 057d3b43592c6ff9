"""What happened in a run: its inputs, what ran and what did not, what failed, and its bounds."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nbsupport.attacks.suites import format_eps
from nbsupport.errors import SoundnessError
from nbsupport.evaluation.robustness import NO_DETECTOR
from nbsupport.figures.text import format_interval
from nbsupport.study.config.paths import NOTEBOOK_PATHS
from nbsupport.study.config.settings import Settings
from nbsupport.study.output.expectations import Outcome
from nbsupport.study.output.metrics import read_table
from nbsupport.study.output.pages import Notice, format_count
from nbsupport.study.stages.certification import check_soundness

_NOTEBOOK_GROUPS = (
    *("Ran", "Ran in an earlier command", "Failed", "Interrupted", "Unfinished"),
    *("Not reached", "Not selected by --only", "Not in the profile"),
)


@dataclass(frozen=True)
class Plan:
    """What a command knows before its first notebook. Notebooks are given by number."""

    data_description: str
    selected_notebooks: Sequence[str]
    profile_notebooks: Sequence[str]
    impossible_notebooks: Mapping[str, str]  # -> reason
    skipped: Mapping[str, str]  # attack, detector or feature space -> reason
    detectors: Sequence[str]
    parameter_count: int
    device: str


@dataclass(frozen=True)
class NotebookStatus:
    state: Literal["running", "done", "failed", "interrupted"]
    cause: str = ""


@dataclass(frozen=True)
class Overview:
    notices: list[Notice]  # the gravest first
    facts: dict[str, list[str]]  # heading -> lines
    notebooks: dict[str, list[str]]  # one of _NOTEBOOK_GROUPS -> names
    outcomes: Sequence[Outcome]
    missing_detectors: list[str]
    is_unsound: bool


def _describe_network(directory: Path, settings: Settings, plan: Plan) -> str:
    model = settings.model
    if model.external:
        origin = f"{model.source or model.pretrained} with {model.weights or 'pretrained weights'}"
    else:
        origin = f"{model.architecture} of depth {model.depth} and width {model.width}, "
        origin += "as shipped" if model.shipped else "trained in this study"
    text = f"{origin}, {plan.parameter_count:,} parameters."
    for _, row in read_table(directory, NO_DETECTOR).iterrows():
        accuracy = format_interval(row, "accuracy", unit="%")
        text += f" Its accuracy is {accuracy} on {row.n_clean:,} clean images."
    return text


def _group_notebooks(
    plan: Plan, statuses: Mapping[str, NotebookStatus], started_numbers: Collection[str]
) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for number, path in NOTEBOOK_PATHS.items():
        if number in statuses:
            done = "Ran" if number in started_numbers else "Ran in an earlier command"
            state = statuses[number].state
            group = {"done": done, "running": "Unfinished"}.get(state, state.capitalize())
        elif number in plan.impossible_notebooks:
            continue
        elif number in plan.selected_notebooks:
            group = "Not reached"
        else:
            is_in_profile = number in plan.profile_notebooks
            group = "Not selected by --only" if is_in_profile else "Not in the profile"
        groups[group].append(path.stem)
    return {group: groups[group] for group in _NOTEBOOK_GROUPS if group in groups}


def _list_notebook_notices(statuses: Mapping[str, NotebookStatus]) -> Iterator[Notice]:
    for number, status in sorted(statuses.items()):
        name = NOTEBOOK_PATHS[number].stem
        if status.state == "failed":
            yield Notice("error", f"Failed in {name}", status.cause)
        elif status.state == "interrupted":
            yield Notice("error", f"Interrupted in {name}", f"{status.cause} A rerun resumes it.")
        elif status.state == "running":
            text = (
                "This page was written when that notebook started. The command is still running, "
                "or it was killed: then a rerun resumes it."
            )
            yield Notice("error", f"Unfinished at {name}", text)


def _is_unsound(directory: Path, statuses: Mapping[str, NotebookStatus]) -> bool:
    try:
        check_soundness(read_table(directory, "soundness"))
    except SoundnessError:
        return True
    # An evasion that another attack found raises before any table records it.
    return any(f"{SoundnessError.__name__}: " in status.cause for status in statuses.values())


def _list_result_notices(
    directory: Path, outcomes: Sequence[Outcome], is_unsound: bool
) -> Iterator[Notice]:
    if is_unsound:
        text = "An attack refuted a certificate, so no certified figure of this run holds."
        yield Notice("error", "Soundness check failed", text)
    if missed_count := sum(not outcome.is_met for outcome in outcomes):
        title = f"Missed {missed_count} of {format_count(len(outcomes), 'bound')}"
        yield Notice("error", title, "The run does not meet what the profile's expect requires.")
    checks = read_table(directory, "white_box_checks")
    if len(failed := checks[checks.filter(like="passes_").eq(False).any(axis=1)]):
        text = (
            f"It fails a check of its strength against {', '.join(failed.against)}, so "
            "robust_adaptive may be too high there. See white_box_checks.csv."
        )
        yield Notice("warning", "The adaptive attack may be weak", text)


def summarise_run(
    directory: Path,
    settings: Settings,
    plan: Plan,
    statuses: Mapping[str, NotebookStatus],
    started_numbers: Collection[str],
    outcomes: Sequence[Outcome],
) -> Overview:
    """Describe the run in `directory`, of whose notebooks this command started some."""
    measured = set(read_table(directory, "summary").get("detector", []))
    missing = [name for name in plan.detectors if name not in measured]
    numbers = {*plan.profile_notebooks, *statuses} - plan.impossible_notebooks.keys()
    done_count = sum(status.state == "done" for status in statuses.values())
    is_unsound = _is_unsound(directory, statuses)
    notices = [
        *_list_notebook_notices(statuses),
        *_list_result_notices(directory, outcomes, is_unsound),
    ]
    skipped = {
        NOTEBOOK_PATHS[number].stem: reason for number, reason in plan.impossible_notebooks.items()
    } | dict(plan.skipped)
    scope = (
        f"{done_count} of {format_count(len(numbers), 'notebook')} finished, and "
        f"{len(plan.detectors) - len(missing)} of {format_count(len(plan.detectors), 'detector')} "
        "measured."
    )
    if done_count < len(numbers):
        notices.append(Notice("warning", "Partial run", scope))
    elif all(notice.level != "error" for notice in notices):
        scope += " Every bound of expect is met." if outcomes else ""
        notices.insert(0, Notice("success", "Complete", scope))
    # The indented lines count each class, which the table by class does too.
    data_lines = plan.data_description.removeprefix("Data: ").splitlines()
    facts = {
        "Data": [line for line in data_lines if not line.startswith(" ")],
        "Network": [_describe_network(directory, settings, plan)],
        "Settings": [
            f"ε = {format_eps(settings.eps)}, a target false-positive rate of "
            f"{100 * settings.fp:g}%, seed {settings.seed}, on the {plan.device} device."
        ],
        "Skipped": [f"{name}: {reason}." for name, reason in skipped.items()],
        "Not measured": [", ".join(missing)] if missing else [],
    }
    notebooks = _group_notebooks(plan, statuses, started_numbers)
    return Overview(notices, facts, notebooks, outcomes, missing, is_unsound)
