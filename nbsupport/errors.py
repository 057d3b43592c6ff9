"""The package's exceptions, and helpers that raise `InputError`."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


class InputError(ValueError):
    """An invalid argument, setting or file. The message names it and the accepted values."""


class SoundnessError(RuntimeError):
    """An attack refuted a certificate, so no certified figure of that detector can be trusted."""


def get_choice(choices: Mapping[str, T], name: str, description: str) -> T:
    """Return `choices[name]`, or raise an `InputError` that lists the valid `description` names."""
    if name not in choices:
        raise InputError(f"There is no {description} {name!r}. Choose from: {', '.join(choices)}.")
    return choices[name]


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless `condition` is true."""
    if not condition:
        raise InputError(message)


@contextmanager
def prefix_errors(subject: str) -> Iterator[None]:
    """Start the message of any `InputError` with `subject`, to say which input it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error


def check_keywords(function: Callable[..., Any], keywords: Iterable[str], owner: str) -> None:
    """Raise `InputError` unless all `keywords` are keyword-only parameters of `function`.

    `owner` is the public name of `function`, for the message.
    """
    accepted = [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    ]
    for keyword in keywords:
        require(
            keyword in accepted,
            f"{owner} has no setting {keyword!r}. Its settings: {', '.join(accepted) or 'none'}.",
        )
