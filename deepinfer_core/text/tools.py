"""What a request's tools and `tool_choice` allow the reply to call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from deepinfer_core.api import Notation, ReplyFormat, RequestError, Tool
from deepinfer_core.api.errors import nearest

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def read_tools(tools: object) -> tuple[Tool, ...]:
    if not isinstance(tools, list | tuple | None):
        raise RequestError("tools must be a list of objects")
    return tuple(_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools or ()))


def _tool(tool: object, where: str) -> Tool:
    if not isinstance(tool, Mapping):
        raise RequestError("tools must be a list of objects")
    if (kind := tool.get("type", "function")) != "function":
        raise RequestError(f"{where} has the type {kind!r:.40}; only function tools are supported")
    function = tool.get("function", tool)  # transformers also takes a function by itself.
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f'{where} must be {{"type": "function", "function": {{"name": ...}}}}')
    parameters, strict = function.get("parameters"), function.get("strict", tool.get("strict"))
    if not isinstance(parameters, Mapping | None):
        raise RequestError(f"{where}.function.parameters must be a JSON schema")
    if not isinstance(strict, bool | None):
        raise RequestError(f"{where}.function.strict must be true or false")
    schema = _NO_ARGUMENTS if parameters is None else dict(parameters)
    return Tool(function["name"], schema, bool(strict))


def choose_tools(tools: tuple[Tool, ...], choice: object, parallel: bool) -> ReplyFormat:
    """Return a format whose fields about tools are filled in."""
    match choice:
        case "none":
            return ReplyFormat()
        case "auto" | "required":
            allowed, required = tools, choice == "required"
        case {"type": "function"}:
            allowed, required, parallel = _named([choice], tools), True, False
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as listed},
        }:
            allowed, required = _named(listed, tools), mode == "required"
        case _:
            raise RequestError(
                'tool_choice must be "auto", "none", "required", a function to call, or '
                "allowed_tools with a mode and at least one function"
            )
    if required and not allowed:
        raise RequestError("tool_choice requires a call, but there are no tools")
    strict = any(tool.strict for tool in allowed)
    enforced = bool(allowed) and (strict or required or not parallel or allowed != tools)
    return ReplyFormat(tools=allowed, enforced=enforced, required=required, parallel=parallel)


def with_tools(reply: ReplyFormat, chosen: ReplyFormat, notation: Notation) -> ReplyFormat:
    """Join what the chat format says of a reply's start with what `choose_tools` returned."""
    what = "strict tools, tool_choice and parallel_tool_calls cannot be enforced"
    if not notation.call_openers:
        if chosen.enforced:
            raise RequestError(f"{what}: no plugin knows how this model writes its tool calls")
        return reply
    if chosen.enforced and reply.start == "calls":
        raise RequestError(f"{what} beside chat_template_kwargs.tool_choice; leave that out")
    return replace(chosen, start=reply.start, continues=reply.continues)


def _named(choices: Sequence[Any], tools: tuple[Tool, ...]) -> tuple[Tool, ...]:
    names, chosen = {tool.name for tool in tools}, set()
    for choice in choices:
        match choice:
            case {"type": "function", "function": {"name": str(name)}}:
                if name not in names:
                    advice = nearest(name[:80], names)
                    raise RequestError(f"tool_choice names {name[:80]!r}, no tool; {advice:.300}")
                chosen.add(name)
            case _:
                raise RequestError(
                    'tool_choice names a tool as {"type": "function", "function": {"name": ...}}'
                )
    return tuple(tool for tool in tools if tool.name in chosen)
