"""What rank 0 tells another rank to do before a step, and what it hears back. None is a pickle."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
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
    RequestError,
    Result,
    SamplingParams,
    Update,
)
from deepinfer_core.engine.engine import LocalEngine

_OUTPUTS = TypeAdapter(list[Output])
_UPDATES = TypeAdapter(list[Update])


def can_travel(prompt: Prompt) -> bool:
    return all(isinstance(media.data, Tensor | None) for media in prompt.media)


def submit_order(
    request_id: int,
    prompt: Prompt,
    params: SamplingParams,
    *,
    stream: bool,
    resume: Sequence[Output],
    entries: Entries | None,
) -> dict[str, Any]:
    """The prompt's reply parser stays behind."""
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
    }


def export_order(prompt: Prompt, outputs: Sequence[Output]) -> dict[str, Any]:
    # Keys need only the digests of media.
    media = tuple(replace(span, data=None, vectors=None) for span in prompt.media)
    return {"export": _pack(replace(prompt, media=media)), "outputs": list(outputs)}


def read_updates(updates: Any) -> list[Update]:
    return _UPDATES.validate_python(updates)


class Desk:
    """One rank's engine, whose requests go by the ids that rank 0 gave them."""

    def __init__(self, engine: LocalEngine) -> None:
        self.engine = engine
        self._own_ids: dict[int, int] = {}
        self._given_ids: dict[int, int] = {}
        self._refusals: list[Update] = []

    def submit(self, request_id: int, prompt: Prompt, params: SamplingParams, **how: Any) -> None:
        own_id = self._own_ids[request_id] = self.engine.submit(prompt, params, **how)
        self._given_ids[own_id] = request_id

    def abort(self, request_id: int) -> None:
        if request_id in self._own_ids:
            self.engine.abort(self._own_ids[request_id])

    def follow(self, order: Mapping[str, Any]) -> None:
        if "abort" in order:
            self.abort(order["abort"])
            return
        prompt = _unpack(*order["prompt"])
        try:
            self.submit(
                order["submit"],
                prompt,
                SamplingParams.model_validate(json.loads(order["params"])),
                stream=order["stream"],
                resume=_OUTPUTS.validate_python(order["resume"]),
                entries=order["entries"] and {k: bytes(v) for k, v in order["entries"].items()},
            )
        except RequestError as error:
            refusal = Result(list(prompt.token_ids), error=str(error))
            self._refusals.append(Update(order["submit"], result=refusal))

    def export(self, order: Mapping[str, Any]) -> Entries:
        outputs = _OUTPUTS.validate_python(order["outputs"])
        return self.engine.export_state(_unpack(*order["export"]), outputs)()

    def step(self) -> list[Update]:
        updates, self._refusals = self._refusals, []
        for update in self.engine.step():
            updates.append(replace(update, request_id=self._given_ids[update.request_id]))
            if update.result:
                del self._own_ids[self._given_ids.pop(update.request_id)]
        return updates


def _pack(prompt: Prompt) -> list[Any]:
    def span(media: Media) -> list[Any]:
        given = {"data": media.data, "vectors": media.vectors}
        tensors = {name: value.contiguous() for name, value in given.items() if value is not None}
        return [media.start, media.length, media.digest.hex(), safetensors.torch.save(tensors)]

    spans = list(map(span, prompt.media))
    return [list(map(int, prompt.token_ids)), spans, prompt.reasoning_end, prompt.cache_salt]


def _unpack(token_ids: list[int], spans: list[Any], reasoning_end: int | None, salt: str) -> Prompt:
    def span(start: int, length: int, digest: str, packed: memoryview) -> Media:
        found = safetensors.torch.load(bytes(packed))
        return Media(start, length, bytes.fromhex(digest), found.get("data"), found.get("vectors"))

    media = tuple(span(*fields) for fields in spans)
    return Prompt(token_ids, media, reasoning_end, cache_salt=salt)
