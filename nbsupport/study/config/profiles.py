"""Loading settings from a profile and overrides, with one message for each invalid value."""

import reprlib
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from nbsupport.errors import InputError, require
from nbsupport.study.config.fields import Section
from nbsupport.study.config.paths import PROFILE_PATHS, get_working_directory
from nbsupport.study.config.settings import ArtAttack, Model, PluginDetector, Settings
from nbsupport.study.config.yaml_text import MAX_DEPTH, MAX_SIZE, parse_yaml

Profile = str | Path | Mapping[str, Any] | Settings
MAX_REPORTED_ERRORS = 10
_GRID_PREFIX = "sweep.grid."

_SHORT_REPR = reprlib.Repr()  # bounds the length of a value in a message
_SHORT_REPR.maxlevel, _SHORT_REPR.maxstring, _SHORT_REPR.maxother = 2, 80, 80


def _read_profile(profile: str | Path) -> dict[str, Any]:
    """Return the `settings` mapping of a YAML file, or of the shipped profile of that name."""
    path = get_working_directory() / Path(profile).expanduser()
    path = path if path.is_file() else PROFILE_PATHS.get(str(profile), path)
    require(
        path.is_file(),
        f"There is no profile {str(profile)!r}. Give a YAML file, or one of: "
        f"{', '.join(PROFILE_PATHS)}.",
    )
    with path.open("rb") as file:
        document = parse_yaml(file.read(MAX_SIZE + 1), str(path))
    keys = list(document) if isinstance(document, dict) else []
    require(
        keys == ["settings"] and isinstance(document["settings"] or {}, dict),
        f"{path} must have the single top-level key `settings`, with every setting under it. "
        f"Its top-level keys: {_SHORT_REPR.repr(keys)}.",
    )
    values = document["settings"] or {}
    # An edited copy of a shipped profile must not overwrite the original's run.
    if "name" not in values or str(values["name"]) in PROFILE_PATHS:
        values["name"] = path.stem
    return values


def _merge_values(base: Any, override: Any) -> Any:
    """Merge mappings recursively, into a copy. Any other `override` replaces `base`."""
    if not isinstance(override, Mapping):
        return override
    base = dict(base) if isinstance(base, Mapping) else {}
    return base | {key: _merge_values(base.get(key), value) for key, value in override.items()}


def _nest_override(dotted_key: str, value: Any) -> Any:
    """Convert `a.b` and `value` to `{a: {b: value}}`. A sweep grid's keys keep their dots."""
    keys = dotted_key.split(".")
    if dotted_key.startswith(_GRID_PREFIX):
        keys = dotted_key.split(".", 2)
    require(
        len(keys) <= MAX_DEPTH,
        f"The key {_SHORT_REPR.repr(dotted_key)} is nested more than {MAX_DEPTH} levels deep.",
    )
    for key in reversed(keys):
        value = {key: value}
    return value


def _resolve_location(location: Sequence[int | str]) -> tuple[list[str], list[str]]:
    """Return the setting's keys in a pydantic error location, and its section's valid keys."""
    section: type[Section] = Settings
    keys, valid_keys = list[str](), list[str]()
    remaining_keys = (key for key in location if isinstance(key, str))
    for key in remaining_keys:
        keys.append(key[:80])
        valid_keys = list(section.model_fields)
        field_type = section.model_fields[key].annotation if key in valid_keys else None
        if keys == ["attacks", "art"]:
            field_type = ArtAttack
        elif field_type == Model | None:
            field_type = Model
        elif keys in (["detectors"], ["attacks", "own"]):
            keys += [name[:80] for name in islice(remaining_keys, 1)]
            field_type = None if "[key]" in location else PluginDetector
        if not (isinstance(field_type, type) and issubclass(field_type, Section)):
            break  # the rest of the location names a dict's key or a union's member
        section = field_type
    return keys, valid_keys


def _format_validation_error(error: ValidationError) -> str:
    """Return one line for each invalid value: its key, the value and the accepted values."""
    reasons: dict[str, list[str]] = {}
    for details in error.errors(include_url=False):
        keys, valid_keys = _resolve_location(details["loc"])
        value = details["input"]
        reason = details["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if keys == ["expect"]:
            keys = [str(key)[:80] for key in details["loc"]]
            reason = "should be like expect: {fused: {sae_all: {min: 90}, fp_all: {max: 6}}}"
        elif details["type"] == "extra_forbidden":
            reason = f"there is no such setting. Valid keys here: {', '.join(valid_keys)}"
        elif details["type"] in ("string_type", "path_type") and not isinstance(value, list | dict):
            reason = (
                "should be text. Quote it, since papermill's YAML parser reads values such as "
                "01, 1.10, 2024_05 and no as numbers or booleans"
            )
        subject = f"{'.'.join(keys) or 'settings'} = {_SHORT_REPR.repr(value)}"
        if reason not in reasons.setdefault(subject, []):
            reasons[subject].append(reason)
    lines = [f"{subject}: {', or '.join(texts)}." for subject, texts in reasons.items()]
    if len(lines) > MAX_REPORTED_ERRORS:
        lines[MAX_REPORTED_ERRORS:] = [f"And {len(lines) - MAX_REPORTED_ERRORS:,} more errors."]
    return "\n".join(lines)


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` pairs, whose values are YAML, into overrides for `load_settings`."""
    overrides = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        description = f"--set {_SHORT_REPR.repr(assignment)}"
        require(separator, f"{description} must have the form KEY=VALUE, such as seed=1.")
        overrides[key.strip().removeprefix("settings.")] = parse_yaml(value, description)
    return overrides


def load_settings(profile: Profile, overrides: Mapping[str, Any] | None = None) -> Settings:
    """Load and validate the settings of a study.

    Parameters
    ----------
    profile : str, Path, mapping or Settings
        A shipped profile's name, a YAML file, or the mapping that papermill injects.
    overrides : mapping, optional
        Values by dotted key, such as `{"training.epochs": 3}`. Mappings are merged.

    Returns
    -------
    Settings

    Raises
    ------
    InputError
        If the profile cannot be read, or a key or value is invalid.
    """
    if isinstance(profile, Settings):
        profile = profile.model_dump()
    values = _read_profile(profile) if isinstance(profile, str | Path) else profile
    for key, value in (overrides or {}).items():
        values = _merge_values(values, _nest_override(key, value))
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise InputError(_format_validation_error(error)) from None
