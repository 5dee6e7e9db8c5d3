"""The body of Anthropic's /v1/messages, and the chat request that it means."""
# ruff: noqa: RUF012 (it cannot see that `Fields` is a pydantic model)

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field

from deepinfer_core.api import RequestError
from deepinfer_serve.apis.blocks import (
    AssistantTurn,
    chat_content,
    chat_function,
    chat_tool_call,
    image_part,
    text_part,
)
from deepinfer_serve.apis.call import Json
from deepinfer_serve.apis.fields import BY_TYPE, FIRST_ERROR, Fields, default_type, text_as

ERROR_MARK = "Error: "
"""A chat has no field for a tool's failure, so the result begins with this."""
_CACHE_CONTROL = frozenset({"cache_control"})


class Text(Fields):
    type: Literal["text"]
    text: str

    # `parsed_output` is what Anthropic's client adds to a reply that is sent back.
    accepted = _CACHE_CONTROL | {"parsed_output"}
    unsupported = {"citations": []}

    def chat(self) -> Json:
        return text_part(self.text)


class Base64Source(Fields):
    type: Literal["base64"]
    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class UrlSource(Fields):
    type: Literal["url"]
    url: str


class Transformations(Fields):
    unsupported = {"oversized_image": "downsize"}


class Image(Fields):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, BY_TYPE]
    transformations: Transformations | None = None

    accepted = _CACHE_CONTROL

    def chat(self) -> Json:
        return image_part(self.source.url)


class Thinking(Fields):
    type: Literal["thinking"]
    thinking: str

    accepted = frozenset({"signature"})


class ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]

    accepted = _CACHE_CONTROL
    unsupported = {"caller": {"type": "direct"}, "toolset_name": None}


_AS_TEXT = text_as(lambda text: [text_part(text)])


class ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Annotated[Text | Image, BY_TYPE]], FIRST_ERROR, _AS_TEXT] = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    accepted = _CACHE_CONTROL
    unsupported = {"toolset_name": None}

    def chat(self) -> Json:
        parts = [part.chat() for part in self.content]
        if self.is_error or self.status == "failed":
            first = parts.pop(0)["text"] if parts and parts[0]["type"] == "text" else ""
            parts.insert(0, text_part(ERROR_MARK + first))
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": chat_content(parts)}


ContentBlock = Text | Image | Thinking | ToolUse | ToolResult


class Message(Fields):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[Annotated[ContentBlock, BY_TYPE]], FIRST_ERROR, _AS_TEXT]


class Tool(Fields):
    type: Literal["custom"]
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None

    accepted = _CACHE_CONTROL | {"eager_input_streaming"}
    unsupported = {"allowed_callers": ["direct"], "defer_loading": False, "input_examples": []}

    def chat(self) -> Json:
        return chat_function(
            name=self.name,
            description=self.description,
            parameters=self.input_schema,
            strict=self.strict,
        )


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def chat(self) -> str | Json:
        if (self.type == "tool") != (self.name is not None):
            raise RequestError('tool_choice has a name if, and only if, its type is "tool"')
        if self.type == "tool":
            return chat_function(name=self.name)
        return "required" if self.type == "any" else self.type


class ThinkingOptions(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None

    unsupported = {"display": "summarized"}  # The thinking is given in full.


class Format(Fields):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputOptions(Fields):
    effort: str | None = None
    format: Format | None = None


class CountRequest(Fields):
    """The fields that make the prompt, which is all that /v1/messages/count_tokens takes."""

    messages: Annotated[list[Message], FIRST_ERROR]
    system: Annotated[list[Annotated[Text, BY_TYPE]], FIRST_ERROR, _AS_TEXT] = []
    tools: Annotated[list[Annotated[Tool, BY_TYPE, default_type("custom")]], FIRST_ERROR] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions = OutputOptions()
    # Ours, as in a chat request.
    chat_template_kwargs: dict[str, Any] = {}

    accepted = _CACHE_CONTROL | {"model", "speed", "user_profile_id", "workspace_id"}

    def chat(self) -> Json:
        messages = [*_messages(self.messages)]
        if system := chat_content([part.chat() for part in self.system]):
            messages.insert(0, {"role": "system", "content": system})
        effort, options = self.output_config.effort, self.chat_template_kwargs
        if self.thinking:
            thinks = self.thinking.type != "disabled"
            effort, options = effort if thinks else None, {"enable_thinking": thinks} | options
        return {
            "messages": messages,
            # A last message of the assistant's is the beginning of its reply.
            "continue_final_message": bool(messages) and messages[-1]["role"] == "assistant",
            "tools": [tool.chat() for tool in self.tools],
            "tool_choice": self.tool_choice.chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": effort,
            "chat_template_kwargs": options or None,
        }


class MessagesRequest(CountRequest):
    max_tokens: int
    stop_sequences: Annotated[list[str], FIRST_ERROR] = []
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    # Ours, as in a chat request.
    seed: int | None = None
    cache_salt: str | None = None

    accepted = CountRequest.accepted | {"metadata", "service_tier", "inference_geo", "diagnostics"}
    unsupported = {"container": None}

    def chat(self) -> Json:
        same = {"max_tokens", "temperature", "top_p", "top_k", "seed", "cache_salt"}
        output_format = self.output_config.format
        return super().chat() | {
            "stop": self.stop_sequences,
            "json_schema": output_format.json_schema if output_format else None,
            "thinking_token_budget": self.thinking.budget_tokens if self.thinking else None,
            **{key: value for key, value in self if key in same},
        }


def _messages(messages: list[Message]) -> Iterator[Json]:
    for message in messages:
        if message.role == "assistant":
            yield _assistant_turn(message.content)
            continue
        if not message.content:
            yield {"role": message.role, "content": ""}
        for is_result, run in groupby(message.content, lambda block: isinstance(block, ToolResult)):
            parts = [_not_from_model(block).chat() for block in run]
            yield from (
                parts if is_result else [{"role": message.role, "content": chat_content(parts)}]
            )


def _not_from_model(block: ContentBlock) -> Text | Image | ToolResult:
    if isinstance(block, Thinking | ToolUse):
        raise RequestError(f"a {block.type} block belongs in a message of the assistant's")
    return block


def _assistant_turn(blocks: list[ContentBlock]) -> Json:
    turn = AssistantTurn()
    for block in blocks:
        match block:
            case Thinking():
                turn.reasoning.append(block.thinking)
            case Text() | Image():
                turn.parts.append(block.chat())
            case ToolUse():
                arguments = msgspec.json.encode(block.input).decode()
                turn.tool_calls.append(chat_tool_call(block.id, block.name, arguments))
            case ToolResult():
                raise RequestError("a tool_result block belongs in a message of the user's")
    return turn.message()
