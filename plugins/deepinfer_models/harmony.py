"""Harmony, the notation of gpt-oss. A reply is messages, and a header says what each is."""

from __future__ import annotations

import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from deepinfer_core.api import Call, Channels, Notation, Tool
from deepinfer_core.api.grammar import Grammar, OneOf, Repeated

_MESSAGE, _END = "<|message|>", "<|end|>"
# The prompt has written it for a reply's first message.
_SPEAKER = Repeated("<|start|>assistant", 0, 1)
_RECIPIENT = re.compile(r"\sto=(?:functions\.)?([^\s<]+)")


def _channel_of(header: str) -> Literal["reasoning", "answer", "call"]:
    if _RECIPIENT.search(header):
        return "call"
    return "reasoning" if "<|channel|>analysis" in header else "answer"


class Harmony(Notation):
    """`<|channel|>commentary to=functions.NAME<|message|>{...}`, which ends the reply."""

    call_openers = ("<|channel|>commentary to=",)
    markers = ("<|start|>", "<|channel|>", "<|constrain|>", _MESSAGE, _END)
    turn_ends = ("<|return|>", "<|call|>")
    always_reasons = True
    channels = Channels(
        header_starts=(_END, "<|start|>", "<|channel|>"),
        header_end=_MESSAGE,
        channel_of=_channel_of,
        answer_header=(_SPEAKER, f"<|channel|>final{_MESSAGE}"),
    )

    def __init__(self, reasoning_tags: tuple[str, str] | None = None) -> None:
        super().__init__((f"<|channel|>analysis{_MESSAGE}", _END))

    def read_calls(self, pieces: Sequence[str], tools: Sequence[Tool]) -> list[Call]:
        calls = []
        for name, text in _messages(pieces):
            arguments = json.loads(text, strict=False)
            if name is None or not isinstance(arguments, dict):
                raise ValueError("a call has a recipient, and an object for its arguments")
            calls.append(Call(name, arguments))
        return calls

    def read_unfinished(self, pieces: Sequence[str]) -> list[tuple[str, str]]:
        return [(name, text.strip()) for name, text in _messages(pieces) if name]

    def prepare(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The template takes one call a message, followed by its result. Beside the call it takes
        one text, which it shows as reasoning."""
        prepared, rest = [], deque(messages)
        while rest:
            if not (calls := (message := rest.popleft()).get("tool_calls")):
                prepared.append(message)
                continue
            results = []
            while rest and rest[0]["role"] == "tool":
                results.append(rest.popleft())
            places = {str(call.get("id")): place for place, call in enumerate(calls)}
            answered = {str(result.get("tool_call_id")) for result in results}
            if len(places) == len(calls) and answered <= places.keys():
                results.sort(key=lambda result: places[str(result.get("tool_call_id"))])
                calls = sorted(calls, key=lambda call: str(call.get("id")) not in answered)
            message = with_text_as_reasoning(message)
            for place, call in enumerate(calls):
                prepared += [message | {"tool_calls": [call]}, *results[place : place + 1]]
                message = {"role": "assistant", "content": ""}
            prepared += results[len(calls) :]
        return prepared

    def grammar(self, tools: Sequence[Tool], *, parallel: bool) -> Grammar:
        """A call ends the turn, so only one is made."""
        kind = OneOf(("", " json", " <|constrain|>json"))
        named = OneOf(tuple((tool.name, kind, _MESSAGE, tool.arguments) for tool in tools))
        return _SPEAKER, "<|channel|>commentary to=functions.", named


def with_text_as_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    said = "\n\n".join(filter(None, (message.get("reasoning"), message["content"])))
    return message | {"content": ""} | ({"reasoning": said} if said else {})


def _messages(pieces: Sequence[str]) -> Iterator[tuple[str | None, str]]:
    """Yield the recipient and the text of each message."""
    start = 0
    for index in range(1, len(pieces), 2):
        if pieces[index] == _MESSAGE:
            recipient = _RECIPIENT.search(" " + "".join(pieces[start:index]))
            yield recipient and recipient[1], pieces[index + 1]
            start = index + 2
