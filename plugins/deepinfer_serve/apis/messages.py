"""The reply of Anthropic's /v1/messages."""

from __future__ import annotations

import uuid
from collections.abc import Iterator

import msgspec

from deepinfer_serve import wire
from deepinfer_serve.apis.blocks import Block, BlockStream, chat_call
from deepinfer_serve.apis.call import Call, Json
from deepinfer_serve.apis.messages_request import MessagesRequest
from deepinfer_serve.served import ServedModel

# Clients keep thinking only if it is signed. We read it back whatever its signature.
SIGNATURE = "unsigned"
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def read_messages(model: ServedModel, body: Json) -> Call:
    request = MessagesRequest.read(body)
    return chat_call(request.chat(), _Events, stream=request.stream)


class _Events(BlockStream):
    def __init__(self, model: ServedModel) -> None:
        super().__init__()
        self._message = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model.name,
        }

    def whole(self, usage: wire.Usage) -> Json:
        content = [*map(_content, self.blocks)]
        return self._message | {"content": content, **self._ending(), "usage": _usage(usage)}

    def begun(self) -> Iterator[Json]:
        # How much of the prompt was cached is told at the end.
        usage = {"input_tokens": self.prompt_tokens, "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": self._message | empty}

    def opened(self, block: Block) -> Iterator[Json]:
        content = _content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def extended(self, block: Block, text: str) -> Json:
        kind, key = _DELTAS[block.kind]
        return _block_delta(block, {"type": kind, key: text})

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _block_delta(block, {"type": "signature_delta", "signature": SIGNATURE})
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self, usage: wire.Usage) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": _usage(usage)}
        yield {"type": "message_stop"}

    def _ending(self) -> Json:
        match self.last.finish_reason, self.last.stop_reason:
            case "length", _:
                return {"stop_reason": "max_tokens", "stop_sequence": None}
            case "tool_calls", _:
                return {"stop_reason": "tool_use", "stop_sequence": None}
            case _, str(stop):
                return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return {"stop_reason": "end_turn", "stop_sequence": None}


def _block_delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    arguments = msgspec.Raw(block.text or "{}")
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _usage(usage: wire.Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output_tokens,
    }
