"""What a router, a server and its engine process say to each other, in frames of MessagePack."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, Literal, Protocol

import msgspec
from msgspec import Struct

from deepinfer_core.api import Output, RequestError, Result

Stage = Literal["encode", "prefill", "decode"]
Role = Literal["all", Stage]

BLOCK_TOKENS = 64
"""A router knows prompts in blocks of this many tokens."""
LENGTH_BYTES = 8
MAX_DEPTH = 200
NO_ENGINE = "no engine can take requests"


class Job(Struct):
    url: str
    body: bytes
    """An OpenAI request, as JSON."""
    task: Literal["measure"] | Stage = "decode"
    """`decode` makes the outputs, and first does whatever `entries` do not spare it."""
    stream: bool = False
    resume: list[Output] = []
    entries: dict[str, bytes] = {}


class Info(Struct):
    model: str
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_tokens: int
    architecture: str
    identity: str | None
    """Set if the engine takes work from a router."""
    role: Role = "all"


class Started(Struct, tag=True):
    prompt_token_ids: list[int]


class Delta(Struct, tag=True):
    output: Output


class Alive(Struct, tag=True):
    """The engine has the job. Repeated, it tells a long wait from a lost connection."""


class Done(Struct, tag=True):
    result: Result


class Refused(Struct, tag=True):
    message: str


class Measured(Struct, tag=True):
    tokens: int
    image_tokens: int
    blocks: list[int]
    """A hash chain over the prompt."""


class State(Struct, tag=True):
    """What encoding or prefill made, or else the state of outputs that must go on elsewhere."""

    entries: dict[str, bytes]
    cached_tokens: int = 0


class Counters(Struct, tag=True):
    values: dict[str, int]


Event = Started | Delta | Alive | Done | Refused | Measured | State | Counters
"""Any but the first three is the last of its job."""
INTERIM = (Started, Delta, Alive)


class Run(Struct, tag=True):
    job: Job


class Cancel(Struct, tag=True):
    pass


class Move(Struct, tag=True):
    """End a job with its `State`."""


class Count(Struct, tag=True):
    pass


class Profile(Struct, tag=True):
    seconds: float
    path: str


Order = Run | Cancel | Move | Count | Profile


class Ready(Struct, tag=True):
    info: Info
    vocabulary: list[bytes]


class Unavailable(Exception):
    """Nothing is wrong with the request, and it may succeed later or elsewhere."""


class Backend(Protocol):
    """Where a server's jobs run: in its own engine process, or in a cluster."""

    ready: Ready

    @property
    def healthy(self) -> bool: ...

    def run(self, job: Job) -> AsyncGenerator[Event, None]:
        """Raises `RequestError` for a refusal, and `Unavailable`. To close it ends the job."""

    async def counters(self) -> dict[str, int]: ...


def parse_object(data: bytes) -> dict[str, Any]:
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


def frame(message: object) -> bytearray:
    buffer = bytearray(LENGTH_BYTES)
    _ENCODER.encode_into(message, buffer, LENGTH_BYTES)
    buffer[:LENGTH_BYTES] = (len(buffer) - LENGTH_BYTES).to_bytes(LENGTH_BYTES)
    return buffer


async def read_frame(read_exactly: Callable[[int], Awaitable[bytes]]) -> bytes:
    return await read_exactly(int.from_bytes(await read_exactly(LENGTH_BYTES)))


_ENCODER = msgspec.msgpack.Encoder()
