"""The routes that need only the tokenizer: /tokenize, /detokenize and count_tokens."""
# ruff: noqa: RUF012 (it cannot see that `Fields` is a pydantic model)

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from pydantic import StrictInt

from deepinfer_core.api import RequestError
from deepinfer_core.api.openai import CHAT, COMPLETIONS
from deepinfer_serve import wire
from deepinfer_serve.apis.call import Call, Json, make_job, without_nulls
from deepinfer_serve.apis.fields import FIRST_ERROR, Fields
from deepinfer_serve.apis.messages_request import CountRequest
from deepinfer_serve.served import ServedModel


class TokenizeRequest(Fields):
    """As in vLLM. The answer is the prompt that a completion or a chat would have."""

    prompt: str | None = None
    messages: list[Any] | None = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_special_tokens: bool | None = None

    accepted = frozenset({"model"})
    unsupported = {
        "add_generation_prompt": True,
        "continue_final_message": False,
        "return_token_strs": False,
    }


class DetokenizeRequest(Fields):
    tokens: Annotated[list[StrictInt], FIRST_ERROR]

    accepted = frozenset({"model"})


def read_tokenize(model: ServedModel, body: Json) -> Call:
    fields = without_nulls(dict(TokenizeRequest.read(body)))
    is_text = "messages" not in fields
    # The tokenizer adds them to a text, and a chat's template writes its own.
    if fields.pop("add_special_tokens", is_text) != is_text:
        raise RequestError("add_special_tokens must be true for a prompt, and false for messages")
    job, _, image_urls = make_job(COMPLETIONS if is_text else CHAT, fields)
    job.task = "tokenize"
    return Call([job], _tokens, image_urls=image_urls)


def read_detokenize(model: ServedModel, body: Json) -> Call:
    data = msgspec.json.encode({"tokens": DetokenizeRequest.read(body).tokens})
    return Call([wire.Job("", data, task="detokenize", nbytes=len(data))], _text)


def read_count(model: ServedModel, body: Json) -> Call:
    job, _, image_urls = make_job(CHAT, without_nulls(CountRequest.read(body).chat()))
    job.task = "measure"
    return Call([job], _count, image_urls=image_urls)


def _tokens(model: ServedModel, _: Sequence[wire.Job], endings: Sequence[wire.Event]) -> Json:
    assert isinstance(endings[0], wire.Answered)
    tokens = msgspec.json.decode(endings[0].body)
    return {"count": len(tokens), "max_model_len": model.max_model_len, "tokens": tokens}


def _text(model: ServedModel, _: Sequence[wire.Job], endings: Sequence[wire.Event]) -> Json:
    assert isinstance(endings[0], wire.Answered)
    return {"prompt": msgspec.Raw(endings[0].body)}


def _count(model: ServedModel, _: Sequence[wire.Job], endings: Sequence[wire.Event]) -> Json:
    assert isinstance(endings[0], wire.Measured)
    return {"input_tokens": endings[0].tokens}
