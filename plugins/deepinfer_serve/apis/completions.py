"""/v1/chat/completions and /v1/completions: what HTTP adds to the bodies of a batch file."""
# ruff: noqa: RUF012 (it cannot see that `Fields` is a pydantic model)

from __future__ import annotations

import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import msgspec
from pydantic import Field

from deepinfer_core.api import Output, RequestError, Result, SamplingParams
from deepinfer_core.api.openai import CHAT, COMPLETIONS, MAX_LOGPROBS, Request, TextOffsets
from deepinfer_serve import wire
from deepinfer_serve.apis.call import (
    PARSER,
    Call,
    Json,
    Stream,
    StreamedCalls,
    check_outputs,
    make_job,
    server_event,
)
from deepinfer_serve.apis.fields import Fields
from deepinfer_serve.errors import Refusal
from deepinfer_serve.served import ServedModel


class StreamOptions(Fields):
    include_usage: bool = False

    accepted = frozenset({"include_obfuscation"})
    unsupported = {"continuous_usage_stats": False}


class Streaming(Fields):
    stream: bool = Field(False, strict=True)
    stream_options: StreamOptions | None = None


def read_chat(model: ServedModel, body: Json) -> Call:
    streaming = _take_streaming(body)
    job, request, image_urls = make_job(CHAT, body)
    return _call([job], request, streaming, image_urls)


def read_completion(max_body_bytes: int, model: ServedModel, body: Json) -> Call:
    streaming, prompts = _take_streaming(body), body.pop("prompt", None)
    if not (isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)):
        prompts = [prompts]
    first, request, _ = make_job(COMPLETIONS, body | {"prompt": prompts[0]})
    check_outputs(len(prompts) * first.n)
    if isinstance(request.prompt, list):
        model.check_length(len(request.prompt))
    if len(prompts) == 1:
        return _call([first], request, streaming, [])
    if streaming.stream:
        raise RequestError("stream does not go with several prompts")

    shared = msgspec.json.encode(body | {"prompt": None}).removesuffix(b"null}")
    if len(prompts) * len(shared) > max_body_bytes:  # Each job gets a copy.
        cause = f"the other fields count once for each prompt, and pass {max_body_bytes:,} bytes"
        raise Refusal(413, cause)
    lengths = [len(PARSER.parse(COMPLETIONS, {"prompt": prompt}).prompt) for prompt in prompts]
    _check_together(model, request, lengths)
    bodies = [b"%s%s}" % (shared, msgspec.json.encode(prompt)) for prompt in prompts]
    nbytes = sum(map(len, bodies))
    jobs = [msgspec.structs.replace(first, body=each, nbytes=nbytes) for each in bodies]
    return _call(jobs, request, streaming, [])


def _take_streaming(body: Json) -> Streaming:
    streaming = Streaming.read({key: body.pop(key, None) for key in Streaming.honoured()})
    if streaming.stream_options and not streaming.stream:
        raise RequestError('stream_options needs "stream": true')
    return streaming


def _check_together(model: ServedModel, request: Request, lengths: list[int]) -> None:
    """The limit on a reply holds for all its prompts. A character counts as a token."""
    most = min(request.params.max_tokens or model.max_model_len, model.max_model_len)
    values = sum(request.reply_values(length, most, len(model.vocabulary)) for length in lengths)
    if values > MAX_LOGPROBS:
        raise RequestError(
            f"the prompts together may get more than {MAX_LOGPROBS:,} log-probabilities; "
            "send fewer in each request, or lower max_tokens, n or logprobs"
        )


def _call(
    jobs: list[wire.Job], request: Request, streaming: Streaming, image_urls: list[str]
) -> Call:
    params = request.params
    # This is all that a responder reads, and the rest can be large.
    outline = Request(
        SamplingParams(logprobs=params.logprobs, prompt_logprobs=params.prompt_logprobs),
        messages=None if request.messages is None else [],
        echo=request.echo,
        score_only=request.score_only,
        token_ids=request.token_ids,
    )
    stream = None
    if streaming.stream:
        if params.prompt_logprobs is not None or request.score_only:
            raise RequestError("stream does not go with scoring a prompt")
        with_usage = bool(streaming.stream_options and streaming.stream_options.include_usage)
        first = replace(outline, prompt=request.prompt) if request.echo else outline
        stream = partial(_Chunks, first, with_usage)
    scored = params.logprobs is not None or params.prompt_logprobs is not None
    echo_bytes = sum(job.n * len(job.body) for job in jobs) if request.echo else 0
    return Call(jobs, partial(_whole, outline), stream, image_urls, scored, echo_bytes)


def _with_echo(outline: Request, job: wire.Job) -> Request:
    if not outline.echo:
        return outline
    return replace(outline, prompt=PARSER.parse(job.url, msgspec.json.decode(job.body)).prompt)


def _whole(
    outline: Request, model: ServedModel, jobs: Sequence[wire.Job], endings: Sequence[wire.Event]
) -> Json:
    name, bodies = uuid.uuid4().hex, []
    for job, done in zip(jobs, endings, strict=True):
        assert isinstance(done, wire.Done)
        bodies.append(model.responder.body(_with_echo(outline, job), done.result(), name))
    first = bodies[0]
    for other in bodies[1:]:
        for choice in other["choices"]:
            first["choices"].append(choice | {"index": len(first["choices"])})
        _add(first["usage"], other["usage"])
        if other["seed"] != first["seed"]:
            first["seed"] = None
    return first


def _add(total: Json, usage: Json) -> None:
    for key, count in usage.items():
        if isinstance(count, dict):
            _add(total[key], count)
        else:
            total[key] += count


class _Chunks(Stream):
    def __init__(self, outline: Request, with_usage: bool, model: ServedModel) -> None:
        self._first, self._later = outline, replace(outline, echo=False)
        self._with_usage, self._prompt = with_usage, Result()
        self._responder, self._chat = model.responder, outline.messages is not None
        self._head: Json = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion.chunk" if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model.name,
        }
        self._scored, self._with_ids = outline.params.logprobs is not None, outline.token_ids
        self._offsets: dict[int, TextOffsets] = {}
        self._calls = StreamedCalls()
        self._frames: dict[tuple[int, bool], bytes] = {}

    def start(self, prompt_token_ids: list[int]) -> None:
        self._prompt = Result(prompt_token_ids)

    def add(self, delta: Output) -> bytes:
        if delta.index not in self._offsets:
            self._offsets[delta.index] = TextOffsets()
            return self._opening(delta.index) + self.add(delta)
        if self._scored or delta.finish_reason or delta.tool_call_deltas or delta.tool_calls:
            return self._chunk(delta)
        if delta.text and delta.reasoning:
            return self._chunk(delta)
        text = delta.text or delta.reasoning or ""
        frame = self._frame(delta.index, bool(delta.reasoning))
        if self._with_ids:
            return frame % (msgspec.json.encode(text), msgspec.json.encode(delta.token_ids))
        return frame % msgspec.json.encode(text) if text else b""

    def end(self, usage: wire.Usage) -> bytes:
        done = b"data: [DONE]\n\n"
        if not self._with_usage:
            return done
        counts = self._responder.usage(
            self._first,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            output_tokens=usage.output_tokens,
            reasoning_tokens=usage.reasoning_tokens,
        )
        return (
            server_event(self._head | {"choices": [], "usage": counts, "seed": usage.seed}) + done
        )

    def _frame(self, index: int, reasoning: bool) -> bytes:
        """Nearly every chunk differs from the last only in its text and ids. Return its format."""
        if (index, reasoning) not in self._frames:
            mark = uuid.uuid4().hex
            sample = Output(index, reasoning=mark) if reasoning else Output(index, mark)
            frame = self._chunk(sample).replace(b"%", b"%%").replace(f'"{mark}"'.encode(), b"%b")
            self._frames[index, reasoning] = frame.replace(b'"token_ids":[]', b'"token_ids":%b')
        return self._frames[index, reasoning]

    def _chunk(self, delta: Output) -> bytes:
        delta = self._calls.in_pieces(delta)
        choice = self._responder.choice(
            self._later, self._prompt, delta, self._offsets[delta.index]
        )
        if self._chat:
            choice["delta"] = choice.pop("message")
            del choice["delta"]["role"]
        return server_event(self._head | {"choices": [choice]})

    def _opening(self, index: int) -> bytes:
        """It has the role or the echo, and no token: OpenAI's client would count that twice."""
        choice = self._responder.choice(
            self._first, self._prompt, Output(index), self._offsets[index]
        )
        chunk = self._head | {"choices": [choice]}
        if self._chat:
            choice["delta"] = choice.pop("message")
        if self._first.token_ids:
            (chunk if self._chat else choice)["prompt_token_ids"] = self._prompt.prompt_token_ids
        return server_event(chunk)
