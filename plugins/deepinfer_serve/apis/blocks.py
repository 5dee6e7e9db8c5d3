"""Responses and Messages both give a reply as a row of blocks: reasoning, text and calls."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from deepinfer_core.api import Output
from deepinfer_core.api.openai import CHAT
from deepinfer_serve import wire
from deepinfer_serve.apis.call import (
    Call,
    Json,
    Stream,
    StreamedCalls,
    make_job,
    server_event,
    without_nulls,
)
from deepinfer_serve.served import ServedModel


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class BlockStream(Stream):
    """A subclass says which events begin and end the reply, and open, extend and close a block."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.prompt_tokens = 0
        self.last = Output()
        """The latest delta, which in the end has the finish reason."""
        self._begun = False
        self._calls = StreamedCalls()

    def start(self, prompt_token_ids: list[int]) -> None:
        self.prompt_tokens = len(prompt_token_ids)

    def add(self, delta: Output) -> bytes:
        return self._write(self._events(self._calls.in_pieces(delta)))

    def add_whole(self, output: Output) -> None:
        self._write(self._events(output))

    def end(self, usage: wire.Usage) -> bytes:
        closing = self._write(self.closed(self.blocks[-1])) if self.blocks else b""
        return closing + self._write(self.ended(usage))

    @abstractmethod
    def whole(self, usage: wire.Usage) -> Json:
        """Return the reply as one object, once all of it has been added."""

    @abstractmethod
    def begun(self) -> Iterator[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def extended(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def ended(self, usage: wire.Usage) -> Iterator[Json]: ...

    def _write(self, events: Iterator[Json]) -> bytes:
        return b"".join([server_event(event, event["type"]) for event in events])

    def _events(self, delta: Output) -> Iterator[Json]:
        self.last = delta
        if not self._begun:
            self._begun = True
            yield from self.begun()
        if delta.reasoning:
            yield from self._prose("reasoning", delta.reasoning)
        if delta.text:
            yield from self._prose("text", delta.text)
        for call in delta.tool_calls:
            function = call["function"]
            if "id" in call:
                yield from self._open(Block("call", len(self.blocks), call["id"], function["name"]))
            if function["arguments"]:
                yield self._extend(function["arguments"])

    def _prose(self, kind: Literal["reasoning", "text"], text: str) -> Iterator[Json]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(Block(kind, len(self.blocks)))
        yield self._extend(text)

    def _open(self, block: Block) -> Iterator[Json]:
        if self.blocks:
            yield from self.closed(self.blocks[-1])
        self.blocks.append(block)
        yield from self.opened(block)

    def _extend(self, text: str) -> Json:
        self.blocks[-1].pieces.append(text)
        return self.extended(self.blocks[-1], text)


Writer = Callable[[ServedModel], BlockStream]


def chat_call(chat: Json, writer: Writer, *, stream: bool) -> Call:
    job, _, image_urls = make_job(CHAT, without_nulls(chat))
    return Call([job], partial(_whole, writer), writer if stream else None, image_urls)


def _whole(
    writer: Writer, model: ServedModel, _: Sequence[wire.Job], endings: Sequence[wire.Event]
) -> Json:
    [done], blocks = endings, writer(model)
    assert isinstance(done, wire.Done)
    blocks.add_whole(done.result().outputs[0])
    return blocks.whole(done.usage)


def chat_content(parts: list[Json]) -> str | list[Json]:
    """One text is a plain string, which every chat format takes in every role."""
    if not parts or (len(parts) == 1 and parts[0]["type"] == "text"):
        return "".join(part["text"] for part in parts)
    return parts


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str, detail: str | None = None) -> Json:
    return {"type": "image_url", "image_url": without_nulls({"url": url, "detail": detail})}


def chat_function(**fields: object) -> Json:
    """A chat wraps a tool, the choice of a tool and a call in the same way."""
    return {"type": "function", "function": without_nulls(fields)}


def chat_tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id} | chat_function(name=name, arguments=arguments)


@dataclass
class AssistantTurn:
    """Gathers blocks that a client sends back into the one message that they were."""

    reasoning: list[str] = field(default_factory=list)
    parts: list[Json] = field(default_factory=list)
    tool_calls: list[Json] = field(default_factory=list)

    def message(self) -> Json:
        message = {
            "role": "assistant",
            "content": chat_content(self.parts),
            "reasoning": "\n\n".join(self.reasoning) or None,
            "tool_calls": self.tool_calls or None,
        }
        return without_nulls(message)
