"""/v1/responses and /v1/messages for DeepSeek-V4.1, translated by DeepSeek's own package.

A request becomes a chat request, and the package writes the reply from the tokens that it makes.
"""

from __future__ import annotations

import codecs
import secrets
import time
import uuid
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import deepseek_recipe as recipe
import msgspec
from deepseek_recipe import InferenceChunk, InferenceFinishReason

from deepinfer_core.api import RequestError
from deepinfer_core.api.errors import nearest
from deepinfer_core.api.openai import CHAT
from deepinfer_serve import wire
from deepinfer_serve.completions import Completions
from deepinfer_serve.gate import EVENTS, JSON, Answer, Json, server_event

MODEL = "DeepSeek-V4.1-Flash"
# The package drops or replaces these without a word.
_UNSUPPORTED_KEYS = {"budget_tokens", "disable_parallel_tool_use", "summary", "verbosity"}
_UNSUPPORTED_PARTS = ("document", "input_file", "input_audio", "item_reference", "search_result")
_SAMPLING = ("temperature", "top_p", "top_k", "seed")
_SHARED = {"model", "stream", "tools", "tool_choice", "metadata", "service_tier", *_SAMPLING}


@dataclass(frozen=True)
class Dialect:
    request: Any
    response: Any
    fields: frozenset[str]
    neutral: Mapping[str, Any]
    """Features that we lack, with the value that asks for nothing."""


DIALECTS = {
    "/v1/responses": Dialect(
        recipe.ResponsesRequest,
        recipe.ResponsesResponse,
        frozenset(
            {"input", "instructions", "max_output_tokens", "reasoning", "text", *_SHARED}
            | {"user", "safety_identifier", "prompt_cache_key"}
        ),
        {
            "background": False,
            "conversation": None,
            "include": [],
            "parallel_tool_calls": True,
            "previous_response_id": None,
            "store": False,
            "top_logprobs": 0,
            "truncation": "disabled",
        },
    ),
    "/v1/messages": Dialect(
        recipe.MessagesRequest,
        recipe.MessagesResponse,
        frozenset(
            {"messages", "system", "max_tokens", "stop_sequences", "thinking", "output_config"}
            | _SHARED
        ),
        {},
    ),
}


def answer(completions: Completions, dialect: Dialect, data: bytes) -> Answer:
    body = {key: value for key, value in wire.parse_object(data).items() if value is not None}
    completions.check_model(body)
    _check(dialect, body)
    # It marks where an image stands, so it must be something that no text holds.
    image = f"<{secrets.token_hex()}>"
    options = recipe.ConversionOptions(responses_web_search=recipe.WebSearchBehavior.Reject)
    options = options.with_special_tokens(recipe.SpecialTokens(image=image))
    name, model = uuid.uuid4().hex, completions.model
    try:
        given = dialect.request(msgspec.json.encode(body | {"model": MODEL}))
        echoes = isinstance(given, recipe.ResponsesRequest)
        echo, namespaces = (given.echo(), given.namespace_tool_map(options)) if echoes else (0, 0)
        request = given.convert(options)
    except (recipe.ConversionError, ValueError) as error:
        raise RequestError(f"the request is not valid: {error}") from None
    generator = dialect.request.chunk_generator(request, name, model)
    if echoes:
        generator = generator.with_echo(echo).with_namespace_tool_map(namespaces)
    parsing = request.parsing_options
    parsing.parse_json_output = False  # A format is enforced here, so all the text is JSON.
    # The package would put its own temperature and top_p in place of those asked for.
    chat = _chat_body(request, image) | {key: body[key] for key in _SAMPLING if key in body}
    completions.parse(CHAT, chat)
    reply = _Reply(completions, chat, recipe.StreamProcessor(generator, parsing))
    if request.stream:
        return Answer(EVENTS, reply.streamed())
    return Answer(JSON, reply.whole(dialect.response(name, model, int(time.time()), 0, 0)))


def _check(dialect: Dialect, body: Json) -> None:
    for key, value in body.items():
        if key in dialect.neutral:
            if value != dialect.neutral[key]:
                raise RequestError(f"{key} is not supported")
        elif key not in dialect.fields:
            raise RequestError(f"unknown field {key!r}; {nearest(key, dialect.fields)}")
        elif key != "metadata" and isinstance(value, dict):
            for inner in filter(value.get, _UNSUPPORTED_KEYS):
                raise RequestError(f"{key}.{inner} is not supported")
    for kind in _part_types([body.get("input"), body.get("messages")]):
        if kind in _UNSUPPORTED_PARTS:
            raise RequestError(f"content of the type {kind!r} is not supported")


def _part_types(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for item in value:
            yield from _part_types(item)
    elif isinstance(value, dict):
        yield value.get("type")
        yield from _part_types([value.get("content"), value.get("output")])


def _chat_body(request: recipe.ConversationRequest, image: str) -> Json:
    conversation = request.conversation
    functions = [
        {key: getattr(tool, key) for key in ("name", "description", "parameters", "strict")}
        for tool in conversation.tools
    ]
    body = {
        "messages": [_message(message, image) for message in conversation.messages],
        "tools": [{"type": "function", "function": function} for function in functions],
        "max_tokens": request.inference_options.max_tokens,
        "regex": conversation.response_regex,
        "json_schema": conversation.response_schema,
        "chat_template_kwargs": {
            "thinking": conversation.thinking_mode,
            "reasoning_effort": conversation.reasoning_effort,
            "tool_choice": conversation.tool_choice if functions else None,
        },
    }
    if conversation.response_format == "json_object":
        body["json_schema"] = {"type": "object"}
    return body


def _message(message: recipe.Message, image: str) -> Json:
    content: str | list[Json] = message.content
    if message.image_sources:
        content, sources = [], iter(message.image_sources)
        for index, text in enumerate(message.content.split(image)):
            if index:
                source = next(sources)
                url = source.data_url or source.url
                content.append({"type": "image_url", "image_url": {"url": url}})
                text = text.removeprefix("\n\n")  # Parts are joined with these again.
            if index < len(message.image_sources):
                text = text.removesuffix("\n\n")
            content += [{"type": "text", "text": text}] if text else []
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in message.tool_calls or ()
    ]
    return {
        "role": message.role,
        "content": content,
        "reasoning_content": message.reasoning_content,
        "tool_calls": calls or None,
        "tool_call_id": message.tool_call_id,
        "prefix": message.prefix or None,
    }


class _Reply:
    def __init__(
        self, completions: Completions, chat: Json, processor: recipe.StreamProcessor
    ) -> None:
        self._completions, self._chat, self._processor = completions, chat, processor
        self._cached_tokens = 0

    async def streamed(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(self._events()) as events:
            async for event in events:
                data = msgspec.json.decode(event.to_json())
                self._count_cached(data.get("response", data))
                yield server_event(data, data["type"])

    async def whole(self, response: Any) -> AsyncGenerator[bytes, None]:
        async for event in self._events():
            response.accumulate(event)
        data = msgspec.json.decode(response.to_json())
        self._count_cached(data)
        yield msgspec.json.encode(data)

    async def _events(self) -> AsyncGenerator[Any, None]:
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        vocabulary, chunks = self._completions.vocabulary, []
        async with aclosing(self._completions.events(CHAT, self._chat, stream=True)) as events:
            async for event in events:
                match event:
                    case wire.Started(token_ids):
                        usage = recipe.PromptUsage(prompt_tokens=len(token_ids))
                        chunks.append(InferenceChunk.ready(prompt_usage=usage))
                        continue  # The request may yet be refused.
                    case wire.Delta(output):
                        text = decode(b"".join(vocabulary[token] for token in output.token_ids))
                        chunks.append(InferenceChunk.text(text, len(output.token_ids)))
                    case wire.Done(result):
                        self._cached_tokens = result.num_cached_tokens
                        cut = result.outputs[0].finish_reason == "length"
                        reason = InferenceFinishReason.Length if cut else InferenceFinishReason.Stop
                        chunks.append(InferenceChunk.text(decode(b"", True)))
                        chunks.append(InferenceChunk.finish(reason))
                while chunks:
                    for translated in self._processor.push(chunks.pop(0)):
                        yield translated
                    if self._processor.finished:  # At the end, or at a stop sequence.
                        return

    def _count_cached(self, holder: Json) -> None:
        """The package wants this figure at the start, and an engine reports it at the end."""
        usage = holder.get("usage") or {}
        if "input_tokens_details" in usage:
            usage["input_tokens_details"]["cached_tokens"] = self._cached_tokens
        elif "input_tokens" in usage:
            usage["input_tokens"] -= self._cached_tokens
            usage["cache_read_input_tokens"] = self._cached_tokens
