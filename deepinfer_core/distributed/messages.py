"""Rank 0's commands and the workers' answers. They are JSON data and bytes, and never a pickle.

The commands are `step`, with the latest submits and aborts, `export`, `control` (a weight update,
sleep or waking), `identify`, `stats`, `ping` and `shutdown`.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import safetensors.torch
from pydantic import TypeAdapter
from torch import Tensor

from deepinfer_core.api import (
    Entries,
    Media,
    Output,
    Prompt,
    ReplyFormat,
    RequestError,
    SamplingParams,
    Update,
)

PING = {"ping": True}
SHUTDOWN = {"shutdown": True}
BUCKET_BYTES = 256 << 20

_REPLY: TypeAdapter[ReplyFormat | None] = TypeAdapter(ReplyFormat | None)
_OUTPUTS = TypeAdapter(list[Output])
_UPDATES = TypeAdapter(list[Update])


def can_travel(prompt: Prompt) -> bool:
    return all(isinstance(media.data, Tensor | None) for media in prompt.media)


def submit(
    request_id: int,
    prompt: Prompt,
    params: SamplingParams,
    *,
    stream: bool,
    resume: Sequence[Output],
    entries: Entries | None,
    owner: str | None,
) -> dict[str, Any]:
    try:
        written = json.dumps(params.model_dump(exclude_unset=True))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"json_schema is not JSON data: {error}") from None
    return {
        "submit": request_id,
        "prompt": _pack(prompt),
        "params": written,
        "stream": stream,
        "resume": list(resume),
        "entries": entries and dict(entries),
        "owner": owner,
    }


def read_submit(message: Mapping[str, Any]) -> tuple[int, Prompt, SamplingParams, dict[str, Any]]:
    """Return the request's id, its prompt and parameters, and the rest of `submit`'s arguments."""
    entries = message["entries"]
    how = {
        "stream": message["stream"],
        "resume": _OUTPUTS.validate_python(message["resume"]),
        "entries": entries and read_entries(entries),
        "owner": message["owner"],
    }
    params = SamplingParams.model_validate(json.loads(message["params"]))
    return message["submit"], _unpack(*message["prompt"]), params, how


def export(prompt: Prompt, outputs: Sequence[Output]) -> dict[str, Any]:
    # Keys need only the digests of media.
    media = tuple(replace(span, data=None, vectors=None) for span in prompt.media)
    return {"export": _pack(replace(prompt, media=media)), "outputs": list(outputs)}


def read_export(message: Mapping[str, Any]) -> tuple[Prompt, list[Output]]:
    return _unpack(*message["export"]), _OUTPUTS.validate_python(message["outputs"])


def buckets(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[bytes]:
    """Pack a trainer's tensors as safetensors, so few at a time that no rank holds them all."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if size >= BUCKET_BYTES or name in bucket:
            yield safetensors.torch.save(bucket)
            bucket, size = {}, 0
        bucket[name] = tensor.to("cpu", copy=True).contiguous()
        size += tensor.nbytes
    yield safetensors.torch.save(bucket)


def read_bucket(bucket: bytes | memoryview) -> dict[str, Tensor]:
    return safetensors.torch.load(bytes(bucket))


def read_entries(entries: Mapping[str, memoryview]) -> Entries:
    return {name: bytes(entry) for name, entry in entries.items()}


def read_updates(updates: Any) -> list[Update]:
    return _UPDATES.validate_python(updates)


def _pack(prompt: Prompt) -> list[Any]:
    def span(media: Media) -> list[Any]:
        given = {"data": media.data, "vectors": media.vectors}
        tensors = {name: value.contiguous() for name, value in given.items() if value is not None}
        return [media.start, media.length, media.digest.hex(), safetensors.torch.save(tensors)]

    spans = list(map(span, prompt.media))
    reply, offsets = _REPLY.dump_json(prompt.reply).decode(), prompt.offsets
    return [list(map(int, prompt.token_ids)), spans, reply, offsets, prompt.cache_salt]


def _unpack(
    token_ids: list[int], spans: list[Any], reply: str, offsets: list[int] | None, salt: str
) -> Prompt:
    def span(start: int, length: int, digest: str, packed: memoryview) -> Media:
        found = safetensors.torch.load(bytes(packed))
        return Media(start, length, bytes.fromhex(digest), found.get("data"), found.get("vectors"))

    media = tuple(span(*fields) for fields in spans)
    return Prompt(token_ids, media, _REPLY.validate_json(reply), offsets=offsets, cache_salt=salt)
