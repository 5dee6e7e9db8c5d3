"""What a router, a server and its engine process say to each other, in frames of MessagePack."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, Literal, Protocol

import msgspec
from msgspec import Struct

from deepinfer_core.api import Output, Result
from deepinfer_serve.errors import Refusal

Stage = Literal["encode", "prefill", "decode"]
Role = Literal["all", Stage]
TrainerAction = Literal[
    "pause", "resume", "update_weights", "sleep", "wake_up", "reset_prefix_cache", "report"
]

BLOCK_TOKENS = 64
"""A router knows prompts in blocks of this many tokens."""
LENGTH_BYTES = 8
NO_ENGINE = "no engine can take requests"
PULSES_IN_LIMIT = 60
"""An engine process that is well says so this many times in the time that it may be silent."""


class Parcel(Struct):
    """State that an engine's server holds for another to fetch, once."""

    name: str
    nbytes: int
    holder: str = ""
    """That server's URL, which the router fills in."""


class Job(Struct):
    """One prompt's work for one engine. Only `prepare` reads its body."""

    url: str
    body: bytes
    """A chat or a completion request, as JSON."""
    task: Literal["measure", "tokenize", "detokenize"] | Stage = "decode"
    """`decode` makes the outputs, and first does whatever `parcel` does not spare it."""
    stream: bool = False
    n: int = 1
    scores_prompt: bool = False
    seed: int | None = None
    """For a body that has none."""
    client: str = ""
    """Salts the prompt."""
    owner: str = ""
    """Engines are shared fairly among owners. A job without one is its own."""
    nbytes: int = 0
    """How much there is to prepare in the whole request. An image counts as much."""
    images: dict[str, bytes] = {}
    """What the body's image URLs hold."""
    resume: list[Output] = []
    parcel: Parcel | None = None
    model_identity: dict[str, str] | None = None
    """An engine that has another model refuses the job."""

    def engine_bytes(self, prompt_tokens: int) -> int:
        """About what it holds in an engine: for each output a list of tokens, and some records."""
        return self.n * (8 * prompt_tokens + 2048)


class Info(Struct):
    model: str
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_tokens: int
    model_identity: dict[str, str] | None = None
    """Set, like the next, if the engine takes work from a router."""
    state_identity: str | None = None
    role: Role = "all"


class Ready(Struct, tag=True):
    info: Info
    vocabulary: list[bytes]


class Started(Struct, tag=True):
    prompt_token_ids: list[int]


class Delta(Struct, tag=True):
    output: Output


Brief = tuple[int, str, str | None, list[int], list[float], int]
"""A delta of mere prose between an engine and its server, in a seventh of the bytes.

A server reads a fixed amount between two rounds of writes. Only if that holds several steps can
one that has fallen behind give each client all their tokens in one write.
"""


def shortened(delta: Output) -> Brief | Delta:
    calls = delta.tool_calls or delta.tool_call_deltas
    if calls or delta.finish_reason or delta.top_logprobs is not None:
        return Delta(delta)
    ids, logprobs = delta.token_ids, delta.token_logprobs
    return delta.index, delta.text, delta.reasoning, ids, logprobs, delta.num_reasoning_tokens


def restored(brief: Brief) -> Delta:
    index, text, reasoning, ids, logprobs, thought = brief
    return Delta(Output(index, text, reasoning, [], ids, logprobs, num_reasoning_tokens=thought))


class Alive(Struct, tag=True):
    """The engine has the job. Repeated, it tells a long wait from a lost connection."""


class Usage(Struct):
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int
    seed: int | None


class Done(Struct, tag=True):
    packed: bytes
    """The result. It can be large, so it is unpacked only where a whole reply is written."""
    usage: Usage

    @classmethod
    def of(cls, result: Result) -> Done:
        usage = Usage(
            prompt_tokens=len(result.prompt_token_ids),
            cached_tokens=result.num_cached_tokens,
            output_tokens=sum(len(output.token_ids) for output in result.outputs),
            reasoning_tokens=sum(output.num_reasoning_tokens for output in result.outputs),
            seed=result.seed,
        )
        return cls(_ENCODER.encode(result), usage)

    def result(self) -> Result:
        result = _RESULTS.decode(self.packed)
        result.num_cached_tokens = self.usage.cached_tokens
        return result


class Refused(Struct, tag=True):
    message: str
    status: int = 400

    @classmethod
    def of(cls, error: Exception) -> Refused:
        refusal = Refusal.of(error)
        return cls(refusal.message, refusal.status)


class Measured(Struct, tag=True):
    tokens: int
    image_tokens: int
    blocks: list[int]
    """A hash chain over the prompt."""


class Answered(Struct, tag=True):
    body: bytes
    """The token ids or the text, as JSON, for a job that needs only the tokenizer."""


class Entry(Struct, tag=True):
    """One piece of state, before its job's `Run` or `State`. Tokens can pass between the pieces."""

    name: str
    data: bytes


class State(Struct, tag=True):
    """Encoding or prefill has ended, or else the outputs must go on elsewhere."""

    cached_tokens: int = 0
    parcel: Parcel | None = None
    """A server puts this in place of its engine's entries."""


class Counters(Struct, tag=True):
    values: dict[str, int]


Event = Started | Delta | Alive | Entry | Done | Refused | Measured | Answered | State | Counters
"""Any but the first four is the last of its job."""
News = list[tuple[int, Event | Brief]]
"""What an engine process says, by the numbers of its orders."""
INTERIM = (Started, Delta, Alive, Entry)


class Run(Struct, tag=True):
    job: Job
    prepared: bytes | None = None
    """What a helper process has made of the job, pickled."""


class Cancel(Struct, tag=True):
    pass


class Move(Struct, tag=True):
    """End a job with its `State`."""


class Count(Struct, tag=True):
    pass


class Profile(Struct, tag=True):
    seconds: float
    path: str


class Train(Struct, tag=True):
    """A trainer's order. The answer is `Counters`: whether the engine is paused, and asleep."""

    action: TrainerAction
    mode: Literal["wait", "abort"] = "wait"
    level: int = 1
    tags: list[str] = []
    folder: str | None = None
    tensors: bytes | None = None
    """A safetensors file."""
    final: bool = True


Order = Entry | Run | Cancel | Move | Count | Profile | Train


class Start(Struct):
    """The first thing that an engine process is told."""

    settings: dict[str, Any]
    clustered: bool
    hang_seconds: float


class Hello(Struct, tag=True):
    """Its answer, unless that is `Refused`."""

    ready: Ready
    pickled_encoder: bytes | None


Hold = Callable[[int], None]
"""Counts bytes of memory against a request, or raises `Refusal`."""


class Backend(Protocol):
    """Where a server's jobs run: in its own engine process, or in a cluster."""

    ready: Ready

    def check_health(self) -> None:
        """Raise a `Refusal` with the cause, if no job can run now."""

    def run(self, job: Job, hold: Hold) -> AsyncGenerator[list[Event], None]:
        """Yield all the events that have come since the last time, or raise `Refusal`.

        To close it ends the job.
        """

    async def counters(self) -> dict[str, int]: ...


def raise_if_refused(event: Event) -> None:
    if isinstance(event, Refused):
        raise Refusal(event.status, event.message)


def frame(message: object) -> bytearray:
    buffer = bytearray(LENGTH_BYTES)
    _ENCODER.encode_into(message, buffer, LENGTH_BYTES)
    buffer[:LENGTH_BYTES] = (len(buffer) - LENGTH_BYTES).to_bytes(LENGTH_BYTES)
    return buffer


async def read_frame(read_exactly: Callable[[int], Awaitable[bytes]]) -> bytes:
    return await read_exactly(int.from_bytes(await read_exactly(LENGTH_BYTES)))


_ENCODER = msgspec.msgpack.Encoder()
_RESULTS = msgspec.msgpack.Decoder(Result)
