"""What can go wrong: an engine's start, one request, or the engine itself once it runs."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class StartupError(RuntimeError):
    """The engine cannot start. The message names the cause and needs no traceback."""


class SettingsError(StartupError, ValueError):
    """A setting is unknown or has a value that cannot work."""


class RequestError(ValueError):
    """One request is refused. The others go on."""


class EngineDeadError(RuntimeError):
    """The engine can serve no more requests, through no fault of any. The message has the cause."""


def nearest(name: str, valid: Iterable[str]) -> str:
    """Return the end of a sentence that rejects `name`, pointing to what would work."""
    choices = sorted(valid)
    if close := difflib.get_close_matches(name, choices, n=1):
        return f"did you mean {close[0]!r}?"
    return f"choose from: {', '.join(choices) or '(none)'}"


def lacks(backend: object, operation: str) -> StartupError:
    """Return the error of a backend that was asked for an optional operation."""
    return StartupError(f"{type(backend).__name__} has no {operation}, which this model needs")
