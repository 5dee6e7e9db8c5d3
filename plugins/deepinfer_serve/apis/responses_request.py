"""The body of OpenAI's /v1/responses, and the chat request that it means."""
# ruff: noqa: RUF012 (it cannot see that `Fields` is a pydantic model)

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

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
from deepinfer_serve.apis.call import Json, without_nulls
from deepinfer_serve.apis.fields import BY_TYPE, FIRST_ERROR, Fields, default_type, text_as

NAMESPACE_MARK = "::"
"""A model knows a function in a namespace by both names, joined with this."""
CUSTOM_INPUT = "input"
"""A model knows a custom tool as a function, whose one parameter has this name."""


class Text(Fields):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str

    # `parsed` is what OpenAI's client adds to a reply that is sent back.
    accepted = frozenset({"prompt_cache_breakpoint", "annotations", "logprobs", "parsed"})

    def chat(self) -> Json:
        return text_part(self.text)


class RefusalText(Fields):
    type: Literal["refusal"]
    refusal: str

    def chat(self) -> Json:
        return text_part(self.refusal)


class Image(Fields):
    type: Literal["input_image"]
    image_url: str
    detail: str | None = None

    accepted = frozenset({"prompt_cache_breakpoint"})
    unsupported = {"file_id": None}

    def chat(self) -> Json:
        return image_part(self.image_url, self.detail)


Content = Annotated[
    list[Annotated[Text | RefusalText | Image, BY_TYPE]],
    FIRST_ERROR,
    text_as(lambda text: [{"type": "input_text", "text": text}]),
]


class Message(Fields):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    accepted = frozenset({"id", "status", "phase"})


class Reasoning(Fields):
    type: Literal["reasoning"]
    content: Annotated[list[Text], FIRST_ERROR] = []
    summary: Annotated[list[Text], FIRST_ERROR] = []

    accepted = frozenset({"id", "status"})
    unsupported = {"encrypted_content": ""}


class FunctionCall(Fields):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None

    accepted = frozenset({"id", "status", "parsed_arguments"})
    unsupported = {"async": False, "caller": {"type": "direct"}}


class CustomCall(Fields):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    input: str
    namespace: str | None = None

    accepted = frozenset({"id", "status"})
    unsupported = FunctionCall.unsupported

    @property
    def arguments(self) -> str:
        return json.dumps({CUSTOM_INPUT: self.input}, ensure_ascii=False)


class FunctionOutput(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content

    accepted = frozenset({"id", "status", "name", "namespace"})
    unsupported = {"caller": {"type": "direct"}}


Item = Message | Reasoning | FunctionCall | CustomCall | FunctionOutput


class Function(Fields):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    unsupported = {
        "async": False,
        "allowed_callers": ["direct"],
        "defer_loading": False,
        "output_schema": None,
    }

    def chat(self) -> list[Json]:
        return [chat_function(**{key: value for key, value in self if key != "type"})]


class CustomFormat(Fields):
    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""


class Custom(Fields):
    """A tool that takes free text."""

    type: Literal["custom"]
    name: str
    description: str | None = None
    format: CustomFormat = CustomFormat(type="text")

    unsupported = Function.unsupported

    def chat(self) -> list[Json]:
        text = {"type": "string"}
        if self.format.type == "grammar":
            # Coding agents check a patch themselves, and tell the model what is wrong with it.
            if self.name != "apply_patch":
                raise RequestError(f"the grammar of the tool {self.name[:80]!r} cannot be enforced")
            text["description"] = f"Text in this grammar:\n{self.format.definition}"
        schema = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
        return [chat_function(name=self.name, description=self.description, parameters=schema)]


class Namespace(Fields):
    type: Literal["namespace"]
    name: str
    description: str | None = None
    tools: Annotated[list[Annotated[Function, BY_TYPE]], FIRST_ERROR]

    def chat(self) -> list[Json]:
        tools = []
        for function in self.tools:
            description = "\n".join(filter(None, (self.description, function.description)))
            update = {"name": _qualified(self.name, function.name), "description": description}
            tools += function.model_copy(update=update).chat()
        return tools


class ModeChoice(Fields):
    type: Literal["none", "auto", "required"]

    def chat(self) -> str:
        return self.type


class FunctionChoice(Fields):
    type: Literal["function", "custom"]
    name: str

    def chat(self) -> Json:
        return chat_function(name=self.name)


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[Annotated[FunctionChoice, BY_TYPE]], FIRST_ERROR]

    def chat(self) -> Json:
        allowed = {"mode": self.mode, "tools": [tool.chat() for tool in self.tools]}
        return {"type": "allowed_tools", "allowed_tools": allowed}


class PlainFormat(Fields):
    type: Literal["text", "json_object"]

    def chat(self) -> Json:
        return {"type": self.type}


class SchemaFormat(Fields):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")
    name: str | None = None
    description: str | None = None

    accepted = frozenset({"strict"})  # A schema is always enforced.

    def chat(self) -> Json:
        about = {"schema": self.json_schema, "name": self.name, "description": self.description}
        return {"type": "json_schema", "json_schema": without_nulls(about)}


class TextOptions(Fields):
    format: Annotated[PlainFormat | SchemaFormat, BY_TYPE] = PlainFormat(type="text")

    unsupported = {"verbosity": "medium"}


class ReasoningOptions(Fields):
    effort: str | None = None

    # The reasoning is given in full, and `auto` asks for no summary where there is none.
    unsupported = {
        "context": "auto",
        "experimental": {},
        "generate_summary": "auto",
        "mode": "standard",
        "summary": "auto",
    }


class CacheOptions(Fields):
    accepted = frozenset({"comparison_response_id", "mode", "ttl"})
    unsupported = {"prewarm": False}


class ResponsesRequest(Fields):
    input: Annotated[
        list[Annotated[Item, BY_TYPE, default_type("message")]],
        FIRST_ERROR,
        text_as(lambda text: [{"role": "user", "content": text}]),
    ]
    instructions: str | None = None
    tools: Annotated[list[Annotated[Function | Custom | Namespace, BY_TYPE]], FIRST_ERROR] = []
    tool_choice: Annotated[
        ModeChoice | FunctionChoice | AllowedTools, BY_TYPE, text_as(lambda mode: {"type": mode})
    ] = ModeChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    stream: bool = False
    include: Annotated[list[str], FIRST_ERROR] = []
    prompt_cache_options: CacheOptions | None = None
    # Ours, as in a chat request.
    top_k: int | None = None
    seed: int | None = None
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    accepted = frozenset(
        {"model", "metadata", "user", "safety_identifier", "service_tier", "stream_options"}
        | {"prompt_cache_key", "prompt_cache_retention", "storage_routing", "access_programs"}
        | {"max_tool_calls"}  # It counts only the calls to hosted tools.
    )
    unsupported = {
        "background": False,
        "background_options": None,
        "context_management": [],
        "conversation": None,
        "image": {},
        "moderation": None,
        "previous_response_id": None,
        "prompt": None,
        "store": False,
        "top_logprobs": 0,
        "truncation": "disabled",
    }

    def chat(self) -> Json:
        # All else that can be included is of hosted tools and stored items, or is there already.
        if "message.output_text.logprobs" in self.include:
            raise RequestError("include: message.output_text.logprobs is not supported")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        same = {"temperature", "top_p", "top_k", "seed", "cache_salt", "chat_template_kwargs"}
        return {
            "messages": [*system, *_messages(self.input)],
            "tools": [function for tool in self.tools for function in tool.chat()],
            "tool_choice": self.tool_choice.chat(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "response_format": self.text.format.chat(),
            "max_tokens": self.max_output_tokens,
            **{key: value for key, value in self if key in same},
        }


def _qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}{NAMESPACE_MARK}{name}" if namespace else name


def _messages(items: list[Item]) -> Iterator[Json]:
    def from_model(item: Item) -> bool:
        if isinstance(item, Message):
            return item.role == "assistant"
        return not isinstance(item, FunctionOutput)

    for is_turn, run in groupby(items, from_model):
        if is_turn:
            yield _assistant_turn(run)
            continue
        for item in run:
            if isinstance(item, FunctionOutput):
                content = chat_content([part.chat() for part in item.output])
                yield {"role": "tool", "tool_call_id": item.call_id, "content": content}
            elif isinstance(item, Message):
                content = chat_content([part.chat() for part in item.content])
                yield {"role": item.role, "content": content}


def _assistant_turn(items: Iterator[Item]) -> Json:
    turn = AssistantTurn()
    for item in items:
        match item:
            case Reasoning():
                turn.reasoning += [part.text for part in item.content or item.summary]
            case Message():
                turn.parts += [part.chat() for part in item.content]
            case FunctionCall() | CustomCall():
                name = _qualified(item.namespace, item.name)
                turn.tool_calls.append(chat_tool_call(item.call_id, name, item.arguments))
    return turn.message()
