"""What all the APIs have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from deepinfer_core.api import Output, RequestError, SamplingParams
from deepinfer_core.api.openai import Request, RequestParser
from deepinfer_serve import wire
from deepinfer_serve.images import image_sources, to_fetch
from deepinfer_serve.served import ServedModel

Json = dict[str, Any]

PARSER = RequestParser(SamplingParams())
MAX_DEPTH = 200
# Each takes some 70 bytes once it is parsed, and may take only three in the body.
MAX_BRACKETS = 4_000_000
MAX_OUTPUTS = 1_024
MAX_TOP_LOGPROBS = 100
# A few kilobytes can hold an image that takes as long to decode as a large body does.
IMAGE_BYTES = 2 << 20


class Stream(ABC):
    """Writes one reply as server-sent events."""

    @abstractmethod
    def start(self, prompt_token_ids: list[int]) -> None: ...

    @abstractmethod
    def add(self, delta: Output) -> bytes: ...

    @abstractmethod
    def end(self, usage: wire.Usage) -> bytes: ...


class StreamedCalls:
    def __init__(self) -> None:
        self._unfinished: Counter[int] = Counter()

    def in_pieces(self, delta: Output) -> Output:
        """Return a delta that has the pieces of calls in place of whole ones.

        The engine gives a call that was cut short as text, but the client has had it already.
        """
        if not (delta.tool_call_deltas or delta.tool_calls or delta.finish_reason):
            return delta
        begun = sum("id" in piece for piece in delta.tool_call_deltas)
        self._unfinished[delta.index] += begun - len(delta.tool_calls)
        cut = delta.finish_reason and self._unfinished[delta.index] > 0
        return replace(delta, text="" if cut else delta.text, tool_calls=[*delta.tool_call_deltas])


@dataclass(frozen=True)
class Call:
    """A checked request. It may come from a helper process, so it is small and has a pickle."""

    jobs: list[wire.Job]
    whole: Callable[[ServedModel, Sequence[wire.Job], Sequence[wire.Event]], Json]
    """Writes the reply from each job's last event."""
    stream: Callable[[ServedModel], Stream] | None = None
    """Set if the reply is to be streamed instead."""
    image_urls: list[str] = field(default_factory=list)
    with_logprobs: bool = False
    echo_bytes: int = 0
    """At most this much of the jobs' bodies is repeated in the reply."""


Reader = Callable[[ServedModel, Json], Call]


def read_call(model: ServedModel, reader: Reader, data: bytes) -> Call:
    body = parse_object(data)
    model.check_name(body.get("model"))
    return reader(model, body)


def write_reply(model: ServedModel, call: Call, endings: Sequence[wire.Event]) -> bytes:
    return msgspec.json.encode(call.whole(model, call.jobs, endings))


def make_job(url: str, body: Json) -> tuple[wire.Job, Request, list[str]]:
    """Check a chat or a completion request. Return its job, itself, and the images to fetch."""
    request = PARSER.parse(url, body)
    params, data = request.params, msgspec.json.encode(body)
    check_outputs(params.n)
    for count in (params.logprobs, params.prompt_logprobs):
        if not 0 <= (count or 0) <= MAX_TOP_LOGPROBS:
            raise RequestError(f"the number of logprobs must be from 0 to {MAX_TOP_LOGPROBS}")
    images = image_sources(request.messages or [])
    job = wire.Job(
        url,
        data,
        n=params.n,
        scores_prompt=params.prompt_logprobs is not None,
        nbytes=len(data) + IMAGE_BYTES * len(images),
    )
    return job, request, to_fetch(images)


def check_outputs(count: int) -> None:
    if count > MAX_OUTPUTS:
        raise RequestError(f"a request may ask for at most {MAX_OUTPUTS:,} outputs")


def parse_object(data: bytes) -> Json:
    if data.count(b"[") + data.count(b"{") > MAX_BRACKETS:
        raise RequestError(f"the body has more than {MAX_BRACKETS:,} opening brackets")
    try:
        body = msgspec.json.decode(data)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("the body must be a JSON object")
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [item for items in inner for item in items if type(item) in (dict, list)]):
            return body
    raise RequestError(f"the body is nested more than {MAX_DEPTH} deep")


def server_event(data: Json, name: str | None = None) -> bytes:
    label = f"event: {name}\n".encode() if name else b""
    return b"%sdata: %s\n\n" % (label, msgspec.json.encode(data))


def without_nulls(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}
