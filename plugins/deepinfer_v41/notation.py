"""DSML, in which DeepSeek-V4.1 writes its tool calls."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from deepinfer_core.api import Call, Notation, Tool
from deepinfer_core.api.grammar import Fields, Grammar, OneOf, Repeated

DSML = "\uff5cDSML\uff5c"

# Stands for the marker in the patterns below. No decoded text holds a lone surrogate.
_MARK = "\udfff"
_INVOKE = re.compile(rf'\s*<{_MARK} invoke name="([^"{_MARK}]+)">')
_OPEN_PARAMETER = re.compile(rf'\s*<{_MARK} parameter name="([^{_MARK}]*?)" string="(true|false)">')
_PARAMETER = re.compile(rf"(?>{_OPEN_PARAMETER.pattern})(.*?)</{_MARK} parameter>", re.DOTALL)
_END_INVOKE = re.compile(rf"\s*</{_MARK} invoke>")


def _dump(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Dsml(Notation):
    call_openers = (f"<{DSML} calls>",)
    call_closer = f"</{DSML} calls>"
    markers = (DSML,)

    def __init__(self) -> None:
        super().__init__(("<think>", "</think>"))

    def read_calls(self, pieces: Sequence[str], tools: Sequence[Tool]) -> list[Call]:
        block = _MARK.join(pieces[::2])
        body = block.removeprefix(f"<{_MARK} calls>").removesuffix(f"</{_MARK} calls>").rstrip()
        calls, position = [], 0
        while position < len(body):
            if not (invoke := _INVOKE.match(body, position)):
                raise ValueError("a block holds nothing but invoke tags")
            arguments: dict[str, Any] = {}
            position = invoke.end()
            while parameter := _PARAMETER.match(body, position):
                name, is_string, value = parameter.groups()
                value = value.replace(_MARK, DSML)
                arguments[name] = value if is_string == "true" else json.loads(value, strict=False)
                position = parameter.end()
            if not (end := _END_INVOKE.match(body, position)):
                raise ValueError("an invoke tag holds nothing but parameters")
            calls.append(Call(invoke[1], arguments))
            position = end.end()
        return calls

    def read_unfinished(self, pieces: Sequence[str]) -> list[tuple[str, str]]:
        body, position, calls = _MARK.join(pieces[::2]).removeprefix(f"<{_MARK} calls>"), 0, []
        while invoke := _INVOKE.match(body, position):
            fields, position = [], invoke.end()
            while parameter := _PARAMETER.match(body, position):
                name, is_string, value = parameter.groups()
                value = value.replace(_MARK, DSML)
                fields.append(f"{_dump(name)}: {_dump(value) if is_string == 'true' else value}")
                position = parameter.end()
            if begun := _OPEN_PARAMETER.match(body, position):
                # What may be the start of the closing tag is held back.
                value = body[begun.end() :].partition(_MARK)[0].removesuffix("/").removesuffix("<")
                written = _dump(value).removesuffix('"') if begun[2] == "true" else value
                fields.append(f"{_dump(begun[1])}: {written}")
            end = _END_INVOKE.match(body, position)
            calls.append((invoke[1], "{" + ", ".join(fields) + ("}" if end else "")))
            if not end:
                break
            position = end.end()
        return calls

    def grammar(self, tools: Sequence[Tool], *, parallel: bool) -> Grammar:
        def rest_of_invoke(tool: Tool) -> Grammar:
            parameters = Fields(
                tool.arguments,
                start=f'<{DSML} parameter name="',
                string_label='" string="true">',
                json_label='" string="false">',
                end=f"</{DSML} parameter>\n",
            )
            # A call with no arguments has an empty line in their place.
            return f'{tool.name}">\n', parameters, Repeated("\n", 0, 1)

        named = OneOf(tuple(map(rest_of_invoke, tools)))
        invoke = f'<{DSML} invoke name="', named, f"</{DSML} invoke>\n"
        return f"<{DSML} calls>\n", Repeated(invoke, 1, None if parallel else 1), self.call_closer
