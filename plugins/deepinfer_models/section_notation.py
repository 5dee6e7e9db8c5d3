"""DeepSeek's and Kimi's tool calls: one section, in which each call has tags of its own."""

from __future__ import annotations

import json
import re
import string
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from deepinfer_core.api import Call, Notation, Tool
from deepinfer_core.api.grammar import Grammar, OneOf, Repeated


class _Section(Notation, ABC):
    """A call is `begin`, a head that names the tool, JSON arguments, and `end`."""

    begin: str
    end: str
    head: str
    """A pattern whose group is the name."""
    between = ""
    calls_are_json = True

    @abstractmethod
    def spell_head(self, name: str) -> Grammar: ...

    def read_calls(self, pieces: Sequence[str], tools: Sequence[Tool]) -> list[Call]:
        body, calls, position = "".join(pieces[2:-2]).rstrip(), [], 0
        for name, start, end in self._scan(body):
            # Models often leave a string's line breaks unescaped.
            arguments = json.loads(body[start:end], strict=False)
            if not isinstance(arguments, dict) or not (closed := self._closing.match(body, end)):
                raise ValueError("a call's arguments are one object")
            calls.append(Call(name, arguments))
            position = closed.end()
        if position < len(body):
            raise ValueError("a section holds nothing but calls")
        return calls

    def read_unfinished(self, pieces: Sequence[str]) -> list[tuple[str, str]]:
        body = "".join(pieces[2:])
        return [(name, body[start:end]) for name, start, end in self._scan(body)]

    def grammar(self, tools: Sequence[Tool], *, parallel: bool) -> Grammar:
        named = OneOf(tuple((self.spell_head(tool.name), tool.arguments) for tool in tools))
        call = self.begin, named, self.end
        more = Repeated((self.between, call), 0, None if parallel else 0)
        return self.call_openers[0], call, more, self.call_closer or ""

    @property
    def _closing(self) -> re.Pattern[str]:
        return re.compile(r"\s*" + re.escape(self.end.lstrip()))

    def _scan(self, body: str) -> Iterator[tuple[str, int, int]]:
        """Yield each name with the span of its arguments, which in the last may be unfinished."""
        opening, position = rf"\s*{re.escape(self.begin)}\s*+{self.head}\s*", 0
        pattern = re.compile(opening)
        while found := pattern.match(body, position):
            try:
                _, position = json.JSONDecoder(strict=False).raw_decode(body, found.end())
            except (ValueError, RecursionError):
                position = len(body)
            yield found[1].strip(), found.end(), position
            pattern = re.compile(self._closing.pattern + opening)


class Kimi(_Section):
    """The head is an id, `functions.NAME:NUMBER`, and counts the calls of the conversation."""

    call_openers, call_closer = ("<|tool_calls_section_begin|>",), "<|tool_calls_section_end|>"
    begin, middle, end = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
    markers = (*call_openers, call_closer, begin, middle, end)
    head = rf"(?:functions\.)?([^<]+):\d+\s*{re.escape(middle)}"

    def spell_head(self, name: str) -> Grammar:
        return f"functions.{name}:", Repeated(OneOf(tuple(string.digits)), 1, 5), self.middle

    def call_id(self, name: str, number: int) -> str:
        return f"functions.{name}:{number}"


def deepseek_tag(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


class DeepSeekV31(_Section):
    """The head is the name and a separator. Its templates have no place for the tools."""

    call_openers, call_closer = (deepseek_tag("tool calls begin"),), deepseek_tag("tool calls end")
    begin, middle, end = map(deepseek_tag, ("tool call begin", "tool sep", "tool call end"))
    markers = (*call_openers, call_closer, begin, middle, end)
    head = rf"([^<]+){middle}"

    def spell_head(self, name: str) -> str:
        return name + self.middle

    def write_tools(self, functions: Sequence[Mapping[str, Any]]) -> str:
        listed = (
            f"### {function['name']}\nDescription: {function.get('description') or ''}\n\n"
            f"Parameters: {json.dumps(function.get('parameters') or {}, ensure_ascii=False)}\n\n"
            for function in functions
        )
        call = f"{self.begin}{self.spell_head('NAME')}ARGUMENTS{self.end}"
        return (
            f"## Tools\nYou can call these tools:\n\n{''.join(listed)}"
            "To call tools, write exactly this, with one inner part for each call:\n"
            f"{self.call_openers[0]}{call}{self.call_closer}\n\n"
            "NAME is a tool's name, and ARGUMENTS is a JSON object that fits its parameters."
        )


class DeepSeekV3(DeepSeekV31):
    """V3 and R1 put the name after the separator, and the arguments in a Markdown fence."""

    head = rf"function{DeepSeekV31.middle}([^<\n]+)\n\s*```json"
    end, between = f"\n```{DeepSeekV31.end}", "\n"

    def spell_head(self, name: str) -> str:
        return f"function{self.middle}{name}\n```json\n"
