"""The notation of Gemma 4, whose arguments are JSON with bare keys and a token for a quote."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from deepinfer_core.api import Call, Notation, Tool
from deepinfer_core.api.grammar import Grammar, OneOf, Repeated
from deepinfer_models.harmony import with_text_as_reasoning

_OPENER, _CLOSER, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_HEAD = re.compile(r"\s*call:([^{]+)(?=\{)")
_BARE_KEY = re.compile(r'([{,])\s*([^\s{}\[\],:"][^{}\[\],:"]*):')


class Gemma4(Notation):
    """`<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:1}<tool_call|>`"""

    call_openers = (_OPENER,)
    call_closer = _CLOSER
    turn_ends = ("<turn|>", "<|tool_response>")
    markers = ("<|channel>", _OPENER, _CLOSER, _QUOTE)

    def __init__(self, reasoning_tags: tuple[str, str] | None = None) -> None:
        super().__init__(("<|channel>thought", "<channel|>"))

    def read_calls(self, pieces: Sequence[str], tools: Sequence[Tool]) -> list[Call]:
        runs = [""]  # Those with an odd index lie between quotes.
        for index, piece in enumerate(pieces[2:-2]):
            if index % 2 and piece == _QUOTE:
                runs.append("")
            else:
                runs[-1] += piece
        if not (head := _HEAD.match(runs[0])) or len(runs) % 2 == 0:
            raise ValueError("a call is a name and its arguments")
        runs[0] = runs[0][head.end() :]
        try:
            arguments = json.loads(_QUOTE.join(runs), strict=False)
        except ValueError:
            quoted = (json.dumps(run) if i % 2 else _as_json(run) for i, run in enumerate(runs))
            arguments = json.loads("".join(quoted), strict=False)
        return [Call(head[1].strip(), arguments)]

    def prepare(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The template puts a message's text after the results of its calls, and ends the turn
        there. In the turn that is to go on, that text is shown as reasoning."""
        start = max((i for i, each in enumerate(messages) if each["role"] == "user"), default=0)
        return messages[:start] + [
            with_text_as_reasoning(each) if each.get("tool_calls") else each
            for each in messages[start:]
        ]

    def grammar(self, tools: Sequence[Tool], *, parallel: bool) -> Grammar:
        """The arguments are held to plain JSON, which the template also passes on as it is."""
        named = OneOf(tuple((tool.name, tool.arguments) for tool in tools))
        return Repeated((_OPENER, "call:", named, _CLOSER), 1, None if parallel else 1)


def _as_json(outside_quotes: str) -> str:
    """Earlier templates show the model Python's None for null."""
    text = re.sub(r"(?<=[:,\[])None(?=[,\]}])", "null", outside_quotes)
    return _BARE_KEY.sub(lambda found: f"{found[1]}{json.dumps(found[2].rstrip())}:", text)
