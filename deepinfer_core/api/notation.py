"""How a model writes its reasoning and its tool calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from deepinfer_core.api.errors import RequestError
from deepinfer_core.api.grammar import Grammar, JsonObject


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    parameters: Mapping[str, Any]
    """The JSON schema of its arguments."""
    strict: bool = False

    @property
    def arguments(self) -> JsonObject:
        return JsonObject(self.parameters, self.strict, f"the parameters of {self.name!r}")


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Channels:
    """For a reply that is a series of messages, each a header and then a text."""

    header_starts: tuple[str, ...]
    """Each of these markers ends a message's text, and belongs to the next header."""
    header_end: str
    channel_of: Callable[[str], Literal["reasoning", "answer", "call"]]
    """Reads a header. A block of calls runs from its first header to the end of the reply."""
    answer_header: Grammar
    """What comes before a constrained answer."""


class Notation:
    """The tags of a reply's parts, and the syntax of its calls. This base class has no calls.

    The engine's one parser finds the parts in a stream of token ids, and hands each finished block
    of calls to `read_calls`. A notation must be picklable, and must hold no state of a request.
    """

    call_openers: tuple[str, ...] = ()
    """Each of these begins a block of calls."""
    call_closer: str | None = None
    """What ends a block. None: it runs to the end of the reply."""
    markers: tuple[str, ...] = ()
    """The parts of those tags that a vocabulary may have as tokens. Where it has one, special or
    not, only that token is markup, and the same characters from other tokens are text."""
    calls_come_first: bool = False
    """A block is recognised only at the start of the answer."""
    calls_are_json: bool = False
    """A closer inside a JSON string belongs to the string."""
    turn_ends: tuple[str, ...] = ()
    """Tokens that end a reply, although not every checkpoint's config lists them."""
    always_reasons: bool = False
    """The model opens its reasoning by itself, and no prompt can stop it."""
    channels: Channels | None = None

    def __init__(self, reasoning_tags: tuple[str, str] | None = None) -> None:
        self.reasoning_tags = reasoning_tags
        """What opens and closes the reasoning. Each is a marker too."""

    def read_calls(self, pieces: Sequence[str], tools: Sequence[Tool]) -> list[Call]:
        """Return the calls of a block, or raise `ValueError`, which leaves it as text.

        `pieces` is the block with its tags, cut at the markers: those have the odd indices.
        """
        raise ValueError("this notation has no calls")

    def read_unfinished(self, pieces: Sequence[str]) -> list[tuple[str, str]]:
        """For a stream, return the name of each call so far, and a beginning of its JSON arguments.

        The block is any beginning of one that follows `grammar`. More of it may only add to the
        result, and all of it gives all the arguments. By default, calls are streamed whole.
        """
        return []

    def prepare(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Rearrange a conversation that the model's template would not take as it is."""
        return messages

    def write_calls(self, calls: Sequence[Call]) -> str | None:
        """Spell an earlier turn's calls, for a chat template that has no place for them."""
        return None

    def write_tools(self, functions: Sequence[Mapping[str, Any]]) -> str | None:
        """Describe the tools in the system message, for a template that has no place for them."""
        return None

    def call_id(self, name: str, number: int) -> str | None:
        """Return the id by which the model knows a conversation's call. None: any id will do."""
        return None

    def grammar(self, tools: Sequence[Tool], *, parallel: bool) -> Grammar:
        """Return the text of one call or, if `parallel`, of one or more, with all their tags."""
        raise RequestError("this model's notation has no grammar for tool calls")
