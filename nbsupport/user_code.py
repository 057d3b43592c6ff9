"""Calling a user's detector or attack function: its parameters, and its name in every error."""

import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from nbsupport.errors import InputError


class InconclusiveError(InputError):
    """A failure of a plugin that might not occur with more images, such as a singular matrix."""


def _get_signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # compiled code
        return inspect.signature(lambda *arguments, **keywords: None)


def list_parameters(function: Callable[..., Any]) -> list[str]:
    """Return the parameter names of `function` that follow the model and the images."""
    return list(_get_signature(function).parameters)[2:]


def check_call(
    description: str, function: Callable[..., Any], positional: list[str], keywords: Iterable[str]
) -> None:
    """Raise `InputError` unless `function` takes the arguments with these names."""
    signature, keywords = _get_signature(function), list(keywords)
    try:
        signature.bind(*positional, **dict.fromkeys(keywords))
    except TypeError as error:
        call = ", ".join([*positional, *(f"{keyword}=..." for keyword in keywords)])
        raise InputError(
            f"{description} is called with ({call}), but its parameters are {signature}: {error}."
        ) from None


@contextmanager
def attribute_errors(description: str) -> Iterator[None]:
    """Raise any exception as an `InconclusiveError` that starts with `description`."""
    try:
        yield
    except Exception as error:
        # The first two frames are this one and the caller's.
        frames = [] if isinstance(error, InputError) else traceback.extract_tb(error.__traceback__)
        location = "".join(f" at {frame.filename}, line {frame.lineno}" for frame in frames[2:3])
        raise InconclusiveError(
            f"{description} failed{location}. {type(error).__name__}: {error}"
        ) from error
