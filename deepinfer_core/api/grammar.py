"""The parts from which a chat notation describes the text of its tool calls."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

__all__ = ["Answer", "Fields", "Grammar", "JsonObject", "OneOf", "Prose", "Repeated"]


@dataclass(frozen=True)
class OneOf:
    options: tuple[Grammar, ...]


@dataclass(frozen=True)
class Repeated:
    part: Grammar
    least: int = 0
    most: int | None = None


@dataclass(frozen=True)
class JsonObject:
    """A JSON object that a schema accepts."""

    schema: Mapping[str, Any]
    strict: bool
    """If the schema cannot be enforced, refuse it. Otherwise any object is then allowed."""
    label: str
    """What a refusal calls the schema."""


@dataclass(frozen=True)
class Fields:
    """The properties of an object, one after another, each as `start`, name, label, value, `end`.

    A string is written as it is, after `string_label`, and any other value as JSON, after
    `json_label`. If the two are the same, no string looks like another value that it could be.
    """

    of: JsonObject
    start: str
    string_label: str
    json_label: str
    end: str


@dataclass(frozen=True)
class Prose:
    """Any text that holds none of some strings."""

    without: tuple[str, ...]
    at_start: bool = False
    """They are ruled out only as the first thing after any spaces and line breaks."""


@dataclass(frozen=True)
class Answer:
    """Any text that the request's own constraint allows."""


Grammar = str | tuple["Grammar", ...] | OneOf | Repeated | JsonObject | Fields | Prose | Answer
"""A string stands for itself, and a tuple for its items in order."""
