"""Checking OpenAI-style messages, tools and options, and putting them as templates expect them."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from deepinfer_core.api import RequestError
from deepinfer_core.api.errors import nearest
from deepinfer_core.api.messages import standard_message, without_labels

MAX_DEPTH = 64
MAX_VALUES = 1_000_000
MAX_CHARACTERS = 32_000_000

# Some templates build a control token out of the role, so it cannot be free text.
_ROLES = ("system", "developer", "user", "assistant", "tool")
_NOT_OPTIONS = ("messages", "tools", "chat_template")


def template_variables(
    messages: object,
    tools: Sequence[Mapping[str, Any]] | None,
    options: object,
    hide: Callable[[str], str],
) -> dict[str, Any]:
    """Return a checked copy of a request, with `hide` applied to every string in it."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message")
    options = {} if options is None else options
    if not isinstance(options, Mapping):
        raise RequestError("chat_template_kwargs must be an object")
    for key in _NOT_OPTIONS:
        if key in options:
            raise RequestError(f"chat_template_kwargs cannot set {key!r}")
    copy = _Copier(hide).copy
    copy_of_messages = [
        copy(_message(message, f"messages[{i}]"), f"messages[{i}]")
        for i, message in enumerate(messages)
    ]
    return {
        **copy(options, "chat_template_kwargs"),
        "messages": copy_of_messages,
        "tools": copy([*map(without_labels, tools)], "tools") if tools else None,
    }


def _message(message: object, where: str) -> dict[str, Any]:
    fields = standard_message(message, where)
    role = fields["role"]
    if role not in _ROLES:
        raise RequestError(f"{where} has the role {role[:40]!r}; {nearest(role[:40], _ROLES)}")
    if calls := fields.get("tool_calls"):
        fields["tool_calls"] = [
            _tool_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)
        ]
    if isinstance(content := fields["content"], list):
        texts = (_text(part, f"{where}.content[{i}]") for i, part in enumerate(content))
        fields["content"] = "\n".join(texts)
    return fields


def _text(part: Mapping[str, Any], where: str) -> str:
    if part["type"] != "text":
        raise RequestError(f"{where} has the type {part['type']!r:.40}; this model takes only text")
    text: str = part["text"]
    return text


def _tool_call(call: Mapping[str, Any], where: str) -> Mapping[str, Any]:
    """OpenAI's arguments are a string of JSON, and a template's are the object itself."""
    function = call["function"]
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"{where}.function.arguments is not valid JSON: {error}") from None
    return {**call, "function": {**function, "arguments": arguments}}


class _Copier:
    """Copies JSON data and nothing else, so that a template is handed no object with methods."""

    def __init__(self, hide: Callable[[str], str]) -> None:
        self._hide = hide
        self._values = self._characters = 0

    def copy(self, value: object, where: str, depth: int = 0) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise RequestError(f"the conversation has more than {MAX_VALUES:,} values")
        if depth > MAX_DEPTH:
            raise RequestError(f"{where} is nested more than {MAX_DEPTH} deep")
        if isinstance(value, str):
            self._characters += len(value)
            if self._characters > MAX_CHARACTERS:
                raise RequestError(f"the conversation has more than {MAX_CHARACTERS:,} characters")
            return self._hide(value)
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, list | tuple):
            return [self.copy(item, where, depth + 1) for item in value]
        if not isinstance(value, Mapping):
            raise RequestError(f"{where} holds a {type(value).__name__}, which is not JSON data")
        if not all(isinstance(key, str) for key in value):
            raise RequestError(f"{where} holds a key that is not a string")
        return {
            self.copy(key, where): self.copy(item, where, depth + 1) for key, item in value.items()
        }
