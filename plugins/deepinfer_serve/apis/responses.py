"""The reply of OpenAI's /v1/responses."""

from __future__ import annotations

import itertools
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import msgspec

from deepinfer_serve import wire
from deepinfer_serve.apis.blocks import Block, BlockStream, chat_call
from deepinfer_serve.apis.call import Call, Json, without_nulls
from deepinfer_serve.apis.responses_request import (
    CUSTOM_INPUT,
    NAMESPACE_MARK,
    Custom,
    Namespace,
    ResponsesRequest,
)
from deepinfer_serve.served import ServedModel

# A response repeats these fields of its request. They have these values if it left them out.
_REPEATED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "store": False,
    "temperature": 1.0,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": 1.0,
    "truncation": "disabled",
    "user": None,
}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}


def read_responses(model: ServedModel, body: Json) -> Call:
    request, given = ResponsesRequest.read(body), without_nulls(body)
    # As bytes, they cost the server's own process nothing, however many values they have.
    repeated = {key: msgspec.json.encode(given.get(key, usual)) for key, usual in _REPEATED.items()}
    namespaces = frozenset(tool.name for tool in request.tools if isinstance(tool, Namespace))
    custom = frozenset(tool.name for tool in request.tools if isinstance(tool, Custom))
    writer = partial(_Events, repeated, namespaces, custom)
    return chat_call(request.chat(), writer, stream=request.stream)


class _Events(BlockStream):
    def __init__(
        self,
        repeated: dict[str, bytes],
        namespaces: frozenset[str],
        custom_tools: frozenset[str],
        model: ServedModel,
    ) -> None:
        super().__init__()
        self._id, self._namespaces = uuid.uuid4().hex, namespaces
        self._custom_tools = custom_tools
        self._numbers = itertools.count()
        self._response: Json = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **{key: msgspec.Raw(value) for key, value in repeated.items()},
        }

    def whole(self, usage: wire.Usage) -> Json:
        cut = self.last.finish_reason == "length"
        return self._response | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block, done=True) for block in self.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                # Every prompt is cached, and none at a cost of its own.
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.output_tokens,
            },
        }

    def begun(self) -> Iterator[Json]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block, done=False)
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._event("content_part.added", **self._place(block), part=_part(block))

    def extended(self, block: Block, text: str) -> Json:
        # A custom tool's input can be taken out of the arguments only when they are whole.
        return self._content_event(block, "delta", delta="" if self._is_custom(block) else text)

    def closed(self, block: Block) -> Iterator[Json]:
        item = self._item(block, done=True)
        if self._is_custom(block):
            yield self._content_event(block, "delta", delta=item["input"])
            yield self._content_event(block, "done", input=item["input"])
        elif block.kind == "call":
            yield self._content_event(block, "done", arguments=block.text, name=item["name"])
        else:
            yield self._content_event(block, "done", text=block.text)
            yield self._event("content_part.done", **self._place(block), part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=item)

    def ended(self, usage: wire.Usage) -> Iterator[Json]:
        response = self.whole(usage)
        yield self._event(response["status"], response=response)

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _content_event(self, block: Block, stage: str, /, **fields: object) -> Json:
        if block.kind == "text":
            fields["logprobs"] = []
        name = "custom_tool_call_input" if self._is_custom(block) else _EVENT_NAMES[block.kind]
        return self._event(f"{name}.{stage}", **self._place(block), **fields)

    def _is_custom(self, block: Block) -> bool:
        return block.kind == "call" and block.name in self._custom_tools

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}_{block.index}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _item(self, block: Block, *, done: bool) -> Json:
        cut = self.last.finish_reason == "length" and block is self.blocks[-1]
        status = ("incomplete" if cut else "completed") if done else "in_progress"
        item: Json = {"id": self._item_id(block), "status": status}
        content = [_part(block)] if done else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": content}
        if self._is_custom(block):
            call = {"call_id": block.call_id, "name": block.name, "input": _input(block.text)}
            return item | {"type": "custom_tool_call", **call}
        item |= {"type": "function_call", "call_id": block.call_id, "arguments": block.text}
        namespace, _, name = block.name.rpartition(NAMESPACE_MARK)
        if namespace in self._namespaces:
            return item | {"namespace": namespace, "name": name}
        return item | {"name": block.name}


def _input(arguments: str) -> str:
    """Arguments of any other form are passed on as they are, for the tool to judge."""
    with suppress(msgspec.DecodeError):
        fields = msgspec.json.decode(arguments, type=dict[str, str])
        if fields.keys() == {CUSTOM_INPUT}:
            return fields[CUSTOM_INPUT]
    return arguments


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
