"""/v1/chat/completions and /v1/completions: what HTTP adds to the bodies of a batch file."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import replace

import msgspec
from fastapi import HTTPException

from deepinfer_core.api import Output, RequestError, Result, SamplingParams
from deepinfer_core.api.openai import CHAT, Request, RequestParser, Responder
from deepinfer_serve import wire
from deepinfer_serve.gate import EVENTS, JSON, Answer, Json, server_event
from deepinfer_serve.images import ImagePolicy
from deepinfer_serve.metrics import Metrics

MAX_OUTPUTS = 1_024
MAX_LOGPROBS = 100


class Completions:
    def __init__(
        self, backend: wire.Backend, images: ImagePolicy, metrics: Metrics, *, max_body_bytes: int
    ) -> None:
        self.model, self.vocabulary = backend.ready.info.model, backend.ready.vocabulary
        self._backend, self._images, self._metrics = backend, images, metrics
        self._max_body_bytes = max_body_bytes
        self._parser = RequestParser(SamplingParams())
        self._responder = Responder(self.model, self.vocabulary.__getitem__)

    def answer(self, url: str, data: bytes) -> Answer:
        body = wire.parse_object(data)
        self.check_model(body)
        stream, with_usage = _take_stream_fields(body)
        bodies = _one_for_each_prompt(body, self._max_body_bytes)
        requests = [self.parse(url, each) for each in bodies]
        params = requests[0].params
        if len(bodies) * params.n > MAX_OUTPUTS:
            raise RequestError(f"a request may ask for at most {MAX_OUTPUTS:,} outputs")
        if not stream:
            return Answer(JSON, self._whole(url, bodies, requests))
        if len(bodies) > 1 or params.prompt_logprobs is not None or requests[0].score_only:
            raise RequestError("stream does not go with several prompts, or with scoring a prompt")
        return Answer(EVENTS, self._stream(url, bodies[0], requests[0], with_usage))

    def check_model(self, body: Json) -> None:
        if body.get("model") not in (None, self.model):
            raise HTTPException(404, f"this server has only the model {self.model!r}")

    def parse(self, url: str, body: Json) -> Request:
        request = self._parser.parse(url, body)
        for count in (request.params.logprobs, request.params.prompt_logprobs):
            if not 0 <= (count or 0) <= MAX_LOGPROBS:
                raise RequestError(f"the number of logprobs must be from 0 to {MAX_LOGPROBS}")
        return request

    async def events(
        self, url: str, body: Json, *, stream: bool
    ) -> AsyncGenerator[wire.Event, None]:
        """Run a body that has passed `parse`."""
        arrived, waiting = time.monotonic(), stream
        await self._images.inline(body.get("messages") or [])
        job = wire.Job(url, msgspec.json.encode(body), stream=stream)
        async with aclosing(self._backend.run(job)) as events:
            async for event in events:
                if waiting and isinstance(event, wire.Delta):
                    self._metrics.first_token.observe(time.monotonic() - arrived)
                    waiting = False
                if isinstance(event, wire.Done):  # A caller need not read beyond it.
                    self._metrics.duration.observe(time.monotonic() - arrived)
                yield event

    async def _whole(
        self, url: str, bodies: list[Json], requests: list[Request]
    ) -> AsyncGenerator[bytes, None]:
        name = uuid.uuid4().hex

        async def respond(body: Json, request: Request) -> Json:
            [done] = [event async for event in self.events(url, body, stream=False)]
            assert isinstance(done, wire.Done)
            return self._responder.body(request, done.result, name)

        tasks = [asyncio.create_task(respond(*pair)) for pair in zip(bodies, requests, strict=True)]
        try:
            responses = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        yield msgspec.json.encode(_joined(responses))

    async def _stream(
        self, url: str, body: Json, request: Request, with_usage: bool
    ) -> AsyncGenerator[bytes, None]:
        chunks = _Chunks(self._responder, request, self.model, chat=url == CHAT)
        async with aclosing(self.events(url, body, stream=True)) as events:
            async for event in events:
                match event:
                    case wire.Started(prompt_token_ids):
                        chunks.prompt = Result(prompt_token_ids)
                    case wire.Delta(output):
                        for chunk in chunks.of(output):
                            yield server_event(chunk)
                    case wire.Done(result) if with_usage:
                        yield server_event(chunks.usage(result))
        yield b"data: [DONE]\n\n"


class _Chunks:
    def __init__(self, responder: Responder, request: Request, model: str, *, chat: bool) -> None:
        self.prompt = Result()
        self._responder, self._chat = responder, chat
        self._request, self._later = request, replace(request, echo=False)
        self._head: Json = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion.chunk" if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._lengths: dict[int, int] = {}
        self._calls: Counter[int] = Counter()

    def of(self, delta: Output) -> Iterator[Json]:
        """Yield the chunks for a delta: none if it holds nothing that was asked for."""
        request, index = self._request, delta.index
        if index not in self._lengths:
            yield self._opening(index)
        news = delta.text or delta.reasoning or delta.tool_calls or delta.finish_reason
        if not (news or request.token_ids or request.params.logprobs is not None):
            return
        choice = self._responder.choice(self._later, self.prompt, delta)
        if self._chat:
            choice["delta"] = message = choice.pop("message")
            del message["role"]
            if delta.tool_calls:
                numbered = enumerate(delta.tool_calls, self._calls[index])
                message["tool_calls"] = [call | {"index": number} for number, call in numbered]
                self._calls[index] += len(delta.tool_calls)
        elif logprobs := choice["logprobs"]:
            logprobs["text_offset"] = [self._lengths[index] + at for at in logprobs["text_offset"]]
        self._lengths[index] += len(delta.text)
        yield self._head | {"choices": [choice]}

    def _opening(self, index: int) -> Json:
        """It has the role or the echo, and no token: OpenAI's client would count that twice."""
        choice = self._responder.choice(self._request, self.prompt, Output(index))
        chunk = self._head | {"choices": [choice]}
        self._lengths[index] = len(choice.get("text", ""))
        if self._chat:
            choice["delta"] = choice.pop("message")
        if self._request.token_ids:
            (chunk if self._chat else choice)["prompt_token_ids"] = self.prompt.prompt_token_ids
        return chunk

    def usage(self, result: Result) -> Json:
        body = self._responder.body(Request(SamplingParams()), result, "")
        return self._head | {"choices": [], "usage": body["usage"], "seed": result.seed}


def _take_stream_fields(body: Json) -> tuple[bool, bool]:
    stream, options = body.pop("stream", None), body.pop("stream_options", None)
    if not isinstance(stream, bool | None):
        raise RequestError("stream must be true or false")
    if options is None:
        return bool(stream), False
    if not stream or not isinstance(options, dict):
        raise RequestError('stream_options must be an object, and needs "stream": true')
    for key, value in options.items():
        if value not in (None, False) and (key, value) != ("include_usage", True):
            raise RequestError(f"stream_options.{key} is not supported with this value")
    return True, bool(options.get("include_usage"))


def _one_for_each_prompt(body: Json, max_bytes: int) -> list[Json]:
    prompts = body.get("prompt")
    if not (isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)):
        return [body]
    if len(prompts) > MAX_OUTPUTS:
        raise RequestError(f"a request may hold at most {MAX_OUTPUTS:,} prompts")
    shared = {key: value for key, value in body.items() if key != "prompt"}
    if len(prompts) * len(msgspec.json.encode(shared)) > max_bytes:  # Each job gets a copy.
        cause = f"the other fields count once for each prompt, and pass {max_bytes:,} bytes"
        raise HTTPException(413, cause)
    return [shared | {"prompt": prompt} for prompt in prompts]


def _joined(responses: list[Json]) -> Json:
    first, usage = responses[0], responses[0]["usage"]
    for other in responses[1:]:
        for choice in other["choices"]:
            first["choices"].append(choice | {"index": len(first["choices"])})
        for key in ("prompt_tokens", "completion_tokens", "total_tokens"):
            usage[key] += other["usage"][key]
        details = "prompt_tokens_details"
        usage[details]["cached_tokens"] += other["usage"][details]["cached_tokens"]
        if other["seed"] != first["seed"]:
            first["seed"] = None
    return first
