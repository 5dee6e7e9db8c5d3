"""The many ways in which clients write a chat message, put in one form for every chat format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from deepinfer_core.api.errors import RequestError

__all__ = ["names_in_content", "standard_message", "without_labels"]

# Caching hints, what clients keep from an earlier response, and a fine-tuning file's loss weight.
# None has a bearing on the answer.
_CACHE_HINTS = frozenset({"cache_control", "prompt_cache_breakpoint"})
_LABELS = _CACHE_HINTS.union(
    ["annotations", "id", "parsed", "provider_specific_fields", "status", "weight"]
)


def standard_message(message: object, where: str) -> dict[str, Any]:
    """Return a message without its labels and empty fields, or raise `RequestError`.

    It has a `role`, and a `content` that is a string or a list of parts that each have a `type`.
    Any reasoning is under `reasoning`, a refusal is content, and each call has a named function.
    """
    if not isinstance(message, Mapping):
        raise RequestError(f"{where} must be an object with a role and content")
    # Clients write null for what is absent, and templates ask only whether a key is there.
    fields = {
        key: value
        for key, value in message.items()
        if key not in _LABELS and value is not None and (key == "content" or not _is_empty(value))
    }
    if not isinstance(role := fields.get("role"), str):
        raise RequestError(f"{where} needs a role: system, developer, user, assistant or tool")
    content = fields.get("content", "" if role == "assistant" else None)
    if isinstance(content, list | tuple):
        content = [_part(part, f"{where}.content[{i}]") for i, part in enumerate(content)]
    elif not isinstance(content, str):
        raise RequestError(f"{where}.content must be a string or a list of parts")
    if "refusal" in fields:
        refusal = _part({"type": "text", "text": fields.pop("refusal")}, f"{where}.refusal")
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        content = [*parts, refusal] if content else [refusal]
    fields["content"] = content
    if "reasoning_content" in fields:
        reasoning = fields.pop("reasoning_content")
        if fields.setdefault("reasoning", reasoning) != reasoning:
            raise RequestError(f"{where} has both reasoning and reasoning_content, and they differ")
    for key in ("name", "reasoning"):
        if not isinstance(fields.get(key, ""), str):
            raise RequestError(f"{where}.{key} must be a string")
    for key in ("reasoning", "tool_calls"):
        if key in fields and role != "assistant":
            raise RequestError(f"{where} has {key}, which only an assistant's message can have")
    if "tool_calls" in fields:
        _check_calls(fields["tool_calls"], f"{where}.tool_calls")
    return fields


def names_in_content(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Write each speaker's `name` before the content, for a prompt that has no place for it.

    A name that tells nothing is left out: the role's own, and that of the only assistant, which
    agent frameworks add and which the model would learn to write itself. A tool's message stays.
    """
    assistants = {m["name"] for m in messages if m["role"] == "assistant" and "name" in m}

    def moved(message: dict[str, Any]) -> dict[str, Any]:
        if "name" not in message or message["role"] == "tool":
            return message
        message = message.copy()
        name, role, content = message.pop("name"), message["role"], message["content"]
        if name == role or (role == "assistant" and len(assistants) == 1):
            return message
        if isinstance(content, str):
            return message | {"content": f"{name}: {content}"}
        return message | {"content": [{"type": "text", "text": f"{name}:"}, *content]}

    return [*map(moved, messages)]


def without_labels(item: Mapping[str, Any]) -> dict[str, Any]:
    """Return a tool, or a part of a message, without its caching hints."""
    return {key: value for key, value in item.items() if key not in _CACHE_HINTS}


def _is_empty(value: object) -> bool:
    return isinstance(value, str | list | tuple | dict) and not value


def _part(part: object, where: str) -> dict[str, Any]:
    match part:
        case {"type": "text", "text": str(text), **others} | {
            "type": "refusal",
            "refusal": str(text),
            **others,
        }:
            for key, value in others.items():
                if key not in _LABELS and value is not None and not _is_empty(value):
                    raise RequestError(f"{where} has the field {key!r:.40}, which is not supported")
            return {"type": "text", "text": text}
        case {"type": str(kind)} if isinstance(part, Mapping) and kind not in ("text", "refusal"):
            return without_labels(part)
    raise RequestError(f'{where} must be {{"type": "text", "text": "..."}}')


def _check_calls(calls: object, where: str) -> None:
    if not isinstance(calls, list | tuple):
        raise RequestError(f"{where} must be a list of objects")
    for index, call in enumerate(calls):
        match call:
            case {"function": {"name": str()}}:
                pass
            case _:
                raise RequestError(f"{where}[{index}] needs a function with a name")
