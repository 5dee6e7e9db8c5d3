"""The two things that a user can get wrong: how an engine is started, and a request."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class StartupError(RuntimeError):
    """The engine cannot start. The message names the cause and needs no traceback."""


class SettingsError(StartupError, ValueError):
    """A setting is unknown or has a value that cannot work."""


class RequestError(ValueError):
    """One request is refused. The others go on."""


def nearest(name: str, valid: Iterable[str]) -> str:
    """Return the end of a sentence that rejects `name`, pointing to what would work."""
    choices = sorted(valid)
    if close := difflib.get_close_matches(name, choices, n=1):
        return f"did you mean {close[0]!r}?"
    return f"choose from: {', '.join(choices) or '(none)'}"


def lacks(backend: object, operation: str) -> StartupError:
    """Return the error of a backend that was asked for an optional operation."""
    return StartupError(f"{type(backend).__name__} has no {operation}, which this model needs")
