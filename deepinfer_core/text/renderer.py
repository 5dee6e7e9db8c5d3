"""Rendering a conversation so that all of it reaches the prompt, or else refusing what would not.

A template drops without a word whatever it does not know. So it is tried on conversations whose
every text is a *tracer*, a number that can be looked for in the result.
"""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any

from deepinfer_core.api import Call, Notation, RequestError
from deepinfer_core.api.errors import nearest
from deepinfer_core.text.jinja import Template

Json = dict[str, Any]

MAX_KNOWN_SHAPES = 1_024

# Digits pass unchanged through JSON, trimming and changes of case.
_TRACER = "58190427360918273645"
_TRACERS = re.compile(_TRACER + r"(\d{7})")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
_SWITCHES = ("enable_thinking", "thinking")
_ALWAYS_KNOWN = {"messages", "tools", "add_generation_prompt", "continue_final_message"}
_OWN_FIELDS = {"role", "content", "reasoning", "tool_calls", "tool_call_id"}


class Renderer:
    def __init__(self, template: Template, notation: Notation) -> None:
        self._template, self._notation = template, notation
        self._reasoning_keys = [key for key in _REASONING_KEYS if key in template.words]
        self._switches = [name for name in _SWITCHES if name in template.variables]
        self._known_shapes: set[int] = set()

        # Each way of adapting a conversation is used only if the plain form fails and it works.
        self._wants_parts = self._wants_json_text = False
        self._joins_system = self._writes_calls = False
        user = {"role": "user", "content": "?"}
        system = {"role": "system", "content": "?"}
        call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {}}}
        calling = [user, {"role": "assistant", "content": "", "tool_calls": [call]}]
        if self._fails([user]):
            self._wants_parts = True
            self._wants_parts = not self._fails([user])
        self._joins_system = self._fails([system, system, user])
        if self._fails(calling):
            self._wants_json_text = True
            self._wants_json_text = not self._fails(calling)
            self._writes_calls = not self._wants_json_text and "tool_calls" not in template.words

    def render(self, variables: Json) -> str:
        """`variables` are the result of `template_variables`."""
        variables = self._adapt_options(variables)
        if variables["tools"] and "tools" not in self._template.variables:
            raise RequestError("this model's chat template has no place for tools")
        if variables.get("continue_final_message"):
            rendered = self._render_open(variables)
        else:
            rendered = self._render(variables)
        if (shape := _shape(variables)) not in self._known_shapes:
            lost = None
            with suppress(RequestError):  # It took the real texts, and may parse what it is given.
                lost = self._lost(variables)
            if lost:
                raise RequestError(f"this model's chat template has no place for {lost}")
            if len(self._known_shapes) >= MAX_KNOWN_SHAPES:
                self._known_shapes.clear()
            self._known_shapes.add(shape)
        return rendered

    def _render(self, variables: Json) -> str:
        messages = [self._adapt(message) for message in self._joined(variables["messages"])]
        return self._template.render(variables | {"messages": messages})

    def _render_open(self, variables: Json) -> str:
        """Render up to the end of the last message's text, for the model to go on from there."""
        *earlier, last = variables["messages"]
        if last["role"] != "assistant" or "tool_calls" in last:
            raise RequestError("continue_final_message needs an assistant's text as the last one")
        end = _tracer(0)
        messages = [*earlier, last | {"content": last["content"] + end}]
        rendered = self._render(variables | {"messages": messages, "add_generation_prompt": False})
        if end not in rendered:
            raise RequestError("continue_final_message: the chat template drops the last message")
        return rendered[: rendered.rindex(end)]

    def _joined(self, messages: list[Json]) -> list[Json]:
        if "developer" not in self._template.words:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        count = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
        if not self._joins_system or count < 2:
            return messages
        content = "\n\n".join(message["content"] for message in messages[:count])
        return [messages[0] | {"content": content}, *messages[count:]]

    def _adapt(self, message: Json) -> Json:
        if "reasoning" in message:
            message = message | dict.fromkeys(self._reasoning_keys, message["reasoning"])
        calls = message.get("tool_calls")
        if calls and self._wants_json_text:
            message = message | {"tool_calls": [_with_json_text(call) for call in calls]}
        elif calls and self._writes_calls:
            functions = [call["function"] for call in calls]
            written = self._notation.write_calls(
                [Call(function["name"], function["arguments"]) for function in functions]
            )
            message = message | {"content": message["content"] + (written or "")}
        if self._wants_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        return message

    def _adapt_options(self, variables: Json) -> Json:
        """Refuse an option that the template would ignore, and give it the switch by its name."""
        known = self._template.variables
        ignored = {
            key: value
            for key, value in variables.items()
            if key not in known and key not in _ALWAYS_KNOWN and value is not None
        }
        for key, value in ignored.items():
            if key == "reasoning_effort":
                variables = self._switched(key, value != "none") | variables
            elif key in _SWITCHES and isinstance(value, bool):
                if value and not (self._switches or self._notation.reasoning_tags):
                    raise RequestError(f"{key}: this model's chat template has no reasoning")
                variables = variables | self._switched(key, value)
            else:
                raise RequestError(
                    f"this model's chat template does not read {key!r:.40} of "
                    f"chat_template_kwargs; {nearest(key[:40], self._template.inputs)}"
                )
        return variables

    def _switched(self, key: str, thinking: bool) -> Json:
        if not self._switches and not thinking and self._always_reasons():
            raise RequestError(f"{key}: this model's chat template cannot turn reasoning off")
        return dict.fromkeys(self._switches, thinking)

    def _always_reasons(self) -> bool:
        tags = self._notation.reasoning_tags
        rendered = self._render({"messages": [{"role": "user", "content": "?"}], "tools": None})
        return tags is not None and rendered.rstrip().endswith(tags[0])

    def _fails(self, messages: list[Json]) -> bool:
        try:
            return self._lost({"messages": messages, "tools": None}) is not None
        except RequestError:
            return True

    def _lost(self, variables: Json) -> str | None:
        """Name a part of the conversation that does not reach the prompt, if there is one.

        Reasoning is not looked for: templates drop that of earlier turns on purpose.
        """
        traced: list[str] = []

        def trace(what: str) -> str:
            traced.append(what)
            return _tracer(len(traced))

        messages = []
        for index, given in enumerate(variables["messages"]):
            message, where = dict(given), f"messages[{index}]"
            if message["content"]:
                message["content"] = trace(f"the content of {where} (role {message['role']})")
            for key in message.keys() - _OWN_FIELDS:
                if key == "name" and message["role"] != "tool":  # A tool's only repeats its call's.
                    message[key] = trace(f"{where}.name; write it into the content")
                elif key != "name" and key not in self._template.words:
                    return f"{where}.{key:.40}"
            if "tool_calls" in message:
                message["tool_calls"] = [
                    _with_name(call, trace(f"{where}.tool_calls[{number}]"))
                    for number, call in enumerate(message["tool_calls"])
                ]
            messages.append(message)
        tools = [_with_name(tool, trace("tools here")) for tool in variables["tools"] or ()]
        rendered = self._render(variables | {"messages": messages, "tools": tools or None})
        found = set(map(int, _TRACERS.findall(rendered)))
        return next((what for number, what in enumerate(traced, 1) if number not in found), None)


def _tracer(number: int) -> str:
    return f"{_TRACER}{number:07}"


def _with_name(item: Json, name: str) -> Json:
    if "function" not in item:
        return item | {"name": name}
    return item | {"function": item["function"] | {"name": name}}


def _with_json_text(call: Json) -> Json:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _shape(variables: Json) -> int:
    """Hash what decides which parts a template renders, as far as that is not their text."""
    messages = tuple(
        (*message, message["role"], bool(message["content"]), len(message.get("tool_calls", ())))
        for message in variables["messages"]
    )
    return hash((messages, *((key, bool(value)) for key, value in variables.items())))
