"""Rendering a conversation so that all of it reaches the prompt, or else refusing what would not.

A template drops without a word whatever it does not know. So it is tried on conversations whose
every text is a *tracer*, a number that can be looked for in the result.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from deepinfer_core.api import Call, Notation, RequestError
from deepinfer_core.api.errors import nearest
from deepinfer_core.api.messages import names_in_content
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
_SYSTEM_ROLES = ("system", "developer")
# Some templates take only call ids of this length.
_SHORT_ID = "a" * 9


class Renderer:
    def __init__(self, template: Template, notation: Notation) -> None:
        self._template, self._notation = template, notation
        self._reasoning_keys = [key for key in _REASONING_KEYS if key in template.words]
        self._switches = [name for name in _SWITCHES if name in template.variables]
        self._known_shapes: dict[int, bool] = {}
        """For each shape that loses nothing: whether its system message must join the user's."""

        # Each way of adapting a conversation is used only where the plain form fails.
        self._wants_parts = self._wants_json_text = self._wants_short_ids = False
        self._joins_system = self._writes_calls = self._inserts_content = False
        self._no_content: str | None = ""
        user = {"role": "user", "content": "?"}
        system = {"role": "system", "content": "?"}
        if self._fails([user]):
            self._wants_parts = True
            self._wants_parts = not self._fails([user])
        self._joins_system = self._fails([system, system, user])
        if self._fails(_calling(_SHORT_ID)):
            self._wants_json_text = True
            if self._fails(_calling(_SHORT_ID)):
                self._no_content = None
            if self._fails(_calling(_SHORT_ID)):
                self._wants_json_text, self._no_content = False, ""
            self._writes_calls = not self._wants_json_text and "tool_calls" not in template.words
        elif self._fails(_calling(2 * _SHORT_ID)):
            self._wants_short_ids = True
        if notation.call_openers and self._fails(_calling(_SHORT_ID, "?")):
            self._inserts_content = not self._fails(_calling(_SHORT_ID))
        if self._reasoning_keys and self._drops_reasoning():
            self._reasoning_keys = []
        self._writes_names = self._fails([user | {"name": "?"}])

    def render(self, variables: Json) -> str:
        """`variables` are the result of `template_variables`."""
        variables = self._adapt_options(variables)
        if variables["tools"] and "tools" not in self._template.variables:
            variables = variables | {"messages": self._with_tools(variables), "tools": None}
        if self._writes_names:
            variables["messages"] = names_in_content(variables["messages"])
        variables["messages"] = self._with_reasoning(self._notation.prepare(variables["messages"]))
        if (moves_system := self._known_shapes.get(shape := _shape(variables))) is None:
            moves_system = self._try_shape(variables)
            if len(self._known_shapes) >= MAX_KNOWN_SHAPES:
                self._known_shapes.clear()
            self._known_shapes[shape] = moves_system
        if moves_system:
            variables["messages"] = _system_in_user(variables["messages"])
        if variables.get("continue_final_message"):
            return self._render_open(variables)
        return self._render(variables)

    def _try_shape(self, variables: Json) -> bool:
        """Refuse a conversation that would lose a part, unless moving its system message helps."""
        try:
            lost = self._lost(variables)
        except RequestError:  # If the real texts fail too, rendering them will say why.
            return False
        if lost is None:
            return False
        with suppress(RequestError):
            if not self._lost(variables | {"messages": _system_in_user(variables["messages"])}):
                return True
        raise RequestError(f"this model's chat template has no place for {lost}")

    def _with_tools(self, variables: Json) -> list[Json]:
        """Return the messages, with the tools described after any opening system message's text."""
        functions = [tool.get("function", tool) for tool in variables["tools"]]
        if (text := self._notation.write_tools(functions)) is None:
            raise RequestError("this model's chat template has no place for tools")
        first, *others = variables["messages"]
        if first["role"] in _SYSTEM_ROLES:
            return [first | {"content": f"{first['content']}\n\n{text}"}, *others]
        return [{"role": "system", "content": text}, first, *others]

    def _with_own_ids(self, messages: list[Json]) -> list[Json]:
        """Give calls and their results the ids that the notation has for them, if it has any."""
        renamed: dict[str, str] = {}
        numbers, messages = itertools.count(), messages.copy()
        for index, message in enumerate(messages):
            calls = []
            for call in message.get("tool_calls", ()):
                if (own := self._notation.call_id(call["function"]["name"], next(numbers))) is None:
                    return messages
                renamed[str(call.get("id"))] = own
                calls.append(call | {"id": own})
            if calls:
                messages[index] = message | {"tool_calls": calls}
            elif answered := renamed.get(str(message.get("tool_call_id", ""))):
                messages[index] = message | {"tool_call_id": answered}
        return messages

    def _with_reasoning(self, messages: list[Json]) -> list[Json]:
        """Put reasoning where the template looks for it.

        Templates drop the reasoning of turns before the last user's message on purpose.
        """
        tags, messages = self._notation.reasoning_tags, messages.copy()
        current = True
        for index, message in reversed(list(enumerate(messages))):
            current = current and message["role"] != "user"
            if (reasoning := message.get("reasoning")) is None:
                continue
            if self._reasoning_keys:
                messages[index] = message | dict.fromkeys(self._reasoning_keys, reasoning)
            elif current and tags:
                content = f"{tags[0]}\n{reasoning}\n{tags[1]}\n\n{message['content']}"
                messages[index] = message | {"content": content}
            elif current:
                where = f"messages[{index}].reasoning"
                raise RequestError(f"this model's chat template has no place for {where}")
        return messages

    def _render(self, variables: Json) -> str:
        messages = [*map(self._adapt, self._with_own_ids(self._joined(variables["messages"])))]
        if self._inserts_content:
            return self._render_with_content(variables | {"messages": messages})
        return self._template.render(variables | {"messages": messages})

    def _render_with_content(self, variables: Json) -> str:
        """Put what a message says before its calls, whose place a tracer in a name shows."""
        messages = []
        contents: dict[str, str] = {}
        for message in variables["messages"]:
            if "tool_calls" in message and (content := message["content"]):
                first, *others = message["tool_calls"]
                contents[place := f"{_TRACER}x{len(contents):07}"] = content
                first = _with_function(first, name=place + first["function"]["name"])
                message = message | {"content": self._no_content, "tool_calls": [first, *others]}
            messages.append(message)
        rendered = self._template.render(variables | {"messages": messages})
        for place, content in contents.items():
            before, found, after = rendered.partition(place)
            if found and (start := max(map(before.rfind, self._notation.call_openers))) >= 0:
                rendered = before[:start] + content + before[start:] + after.replace(place, "")
        return rendered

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
        if self._wants_short_ids:
            message = _with_short_ids(message)
        calls = message.get("tool_calls")
        if calls and self._wants_json_text:
            message = message | {"tool_calls": [_with_json_text(call) for call in calls]}
            message["content"] = message["content"] or self._no_content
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
        if self._notation.always_reasons:
            return True
        tags = self._notation.reasoning_tags
        rendered = self._render({"messages": [{"role": "user", "content": "?"}], "tools": None})
        return tags is not None and rendered.rstrip().endswith(tags[0])

    def _drops_reasoning(self) -> bool:
        """It may mention a reasoning field's name for another purpose."""
        user, calling = _calling(_SHORT_ID)
        fields = dict.fromkeys(self._reasoning_keys, _TRACER)
        result = {"role": "tool", "content": "?", "tool_call_id": _SHORT_ID}
        tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
        variables = {"messages": [user, calling | fields, result], "tools": tools}
        try:
            return _TRACER not in self._render(variables | dict.fromkeys(self._switches, True))
        except RequestError:
            return False

    def _fails(self, messages: list[Json]) -> bool:
        try:
            return self._lost({"messages": messages, "tools": None}) is not None
        except RequestError:
            return True

    def _lost(self, variables: Json) -> str | None:
        """Name a part of the conversation that does not reach the prompt, if there is one."""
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
                    _traced_call(call, f"{where}.tool_calls[{number}]", trace)
                    for number, call in enumerate(message["tool_calls"])
                ]
            messages.append(message)
        # Names are enough: a tool's parameters may be meant only for the grammar of its calls.
        tools = [_with_function(t, name=trace("tools here")) for t in variables["tools"] or ()]
        rendered = self._render(variables | {"messages": messages, "tools": tools or None})
        found = set(map(int, _TRACERS.findall(rendered)))
        return next((what for number, what in enumerate(traced, 1) if number not in found), None)


def _tracer(number: int) -> str:
    return f"{_TRACER}{number:07}"


def _traced_call(call: Json, where: str, trace: Callable[[str], str]) -> Json:
    name = trace(where)
    arguments = {key: trace(f"the arguments of {where}") for key in _argument_names(call)}
    return _with_function(call, name=name, arguments=arguments)


def _argument_names(call: Json) -> tuple[str, ...]:
    arguments = call["function"]["arguments"]
    return tuple(arguments) if isinstance(arguments, dict) else ()


def _with_function(item: Json, **fields: Any) -> Json:
    """Change a call or a tool, which may also be a function by itself."""
    return item | ({"function": item["function"] | fields} if "function" in item else fields)


def _with_json_text(call: Json) -> Json:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return _with_function(call, arguments=arguments)


def _with_short_ids(message: Json) -> Json:
    def short(call_id: object) -> str:
        text = str(call_id)
        digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()
        return text if len(text) == len(_SHORT_ID) else digest[: len(_SHORT_ID)]

    if "tool_call_id" in message:
        return message | {"tool_call_id": short(message["tool_call_id"])}
    calls = [call | {"id": short(call.get("id"))} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _system_in_user(messages: list[Json]) -> list[Json]:
    """Put any opening system messages before the text of the user's message that follows them."""
    count = next((i for i, m in enumerate(messages) if m["role"] not in _SYSTEM_ROLES), 0)
    if messages[count]["role"] != "user":
        return messages
    content = "\n\n".join(message["content"] for message in messages[: count + 1])
    return [messages[count] | {"content": content}, *messages[count + 1 :]]


def _calling(call_id: str, content: str = "") -> list[Json]:
    call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": {"x": "?"}}}
    return [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": content, "tool_calls": [call]},
    ]


def _shape(variables: Json) -> int:
    """Hash what decides which parts a template renders, as far as that is not their text."""
    messages = tuple(
        (
            *each,
            each["role"],
            bool(each["content"]),
            *map(_argument_names, each.get("tool_calls", ())),
        )
        for each in variables["messages"]
    )
    return hash((messages, *((key, bool(value)) for key, value in variables.items())))
