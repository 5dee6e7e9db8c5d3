"""Prompts, reasoning and tool calls, by DeepSeek's own `deepseek-recipe` package."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from deepinfer_core.api import ChatFormat, Media, Message, Options, Prompt, RequestError
from deepinfer_core.api.record import explain
from deepinfer_v41.config import VisionConfig
from deepinfer_v41.images import read_pixels, span_length

if TYPE_CHECKING:
    from deepinfer_v41.recipe import Recipe

MAX_IMAGES = 600

# The package sees only this and an image's number. It would fetch URLs, and recompress with loss.
_STAND_IN = "data:image/png;base64,"


class ChatOptions(Options):
    """The `chat_template_kwargs` of this model."""

    thinking: bool | None = None
    enable_thinking: bool | None = None
    """Another name for `thinking`."""
    reasoning_effort: str | None = None
    tool_choice: str | dict[str, Any] | None = None


class DeepseekChat(ChatFormat):
    def __init__(self, tokenizer: Path, vision: VisionConfig | None) -> None:
        self._tokenizer = tokenizer
        self._vision = vision

    def encode(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Prompt:
        if not isinstance(messages, list | tuple) or not messages:
            raise RequestError("messages must be a list of at least one message")
        images: list[object] = []
        body = {"messages": [_message(message, images) for message in messages], "tools": tools}
        recipe = self._recipe
        request = recipe.convert(body | _option_fields(options))
        if len(images) > MAX_IMAGES:
            raise RequestError(f"the conversation has more than {MAX_IMAGES} images")

        # Tool results may have been put in the order of their calls, and their images with them.
        numbers = (
            int(base64.b64decode(url.removeprefix(_STAND_IN))) for url in recipe.images(request)
        )
        token_ids: list[int] = []
        media = []
        for token_id in recipe.encode(request):
            if token_id == recipe.image_id:
                number = next(numbers)
                media.append(self._span(images[number], number, start=len(token_ids)))
                token_ids += [token_id] * media[-1].length
            else:
                token_ids.append(token_id)
        return Prompt(
            token_ids,
            media=tuple(media),
            reasoning_end=recipe.reasoning_end(request),
            reply_parser=partial(recipe.parser, request, salt=str(token_ids).encode()),
        )

    @cached_property
    def _recipe(self) -> Recipe:
        try:
            from deepinfer_v41.recipe import Recipe
        except ImportError as error:
            raise RequestError(f"chat needs the package deepseek-recipe: {error}") from None
        return Recipe(self._tokenizer)

    def _span(self, source: object, number: int, *, start: int) -> Media:
        if self._vision is None:
            raise RequestError("this checkpoint has no vision encoder, and takes only text")
        try:
            pixels = read_pixels(source, self._vision)
        except RequestError as error:
            raise RequestError(f"image {number + 1} cannot be used: {error}") from None
        height, width, _ = pixels.shape
        digest = hashlib.sha256(f"{width}x{height}:".encode() + pixels.numpy().tobytes()).digest()
        return Media(start, span_length(width, height, self._vision), digest, pixels)


def _option_fields(given: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        options = ChatOptions.model_validate({} if given is None else given)
    except ValidationError as error:
        raise RequestError(explain(error, under="chat_template_kwargs")) from None
    fields = options.model_dump(include={"reasoning_effort", "tool_choice"}, exclude_none=True)
    thinking = options.enable_thinking if options.thinking is None else options.thinking
    if thinking is not None:
        fields["thinking"] = {"type": "enabled" if thinking else "disabled"}
    return fields


def _message(message: object, images: list[object]) -> object:
    """Put a message as the package expects it, which is left to refuse what is wrong with it."""
    if not isinstance(message, Mapping):
        return message
    fields = {key: value for key, value in message.items() if value is not None}
    if fields.get("role") == "developer":
        fields["role"] = "system"
    if "reasoning" in fields:
        fields.setdefault("reasoning_content", fields.pop("reasoning"))
    if isinstance(parts := fields.get("content"), list | tuple):
        fields["content"] = [_part(part, images) for part in parts]
    if isinstance(calls := fields.get("tool_calls"), list | tuple):
        fields["tool_calls"] = [_call(call) for call in calls]
    return fields


def _part(part: object, images: list[object]) -> object:
    match part:
        case {"image_url": {"detail": detail}} if detail not in (None, "auto", "high"):
            raise RequestError(f"an image's detail cannot be {detail!r}: it is always read in full")
        case (
            {"type": "image_url", "image_url": {"url": source} | source}
            | {"type": "image", "image": source}
            | {"type": "image", "url": source}
            | {"type": "image", "path": source}
            | {"type": "image_pil", "image_pil": source}
        ):
            number = base64.b64encode(str(len(images)).encode()).decode()
            images.append(source)
            return {"type": "image_url", "image_url": {"url": _STAND_IN + number}}
        case {"type": "text"}:
            return part
    raise RequestError('a part of a message must have the type "text", "image_url" or "image"')


def _call(call: object) -> object:
    match call:
        case {"function": {"arguments": dict(arguments), **function}, **rest}:
            try:
                written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            except (TypeError, ValueError, RecursionError) as error:
                raise RequestError(f"a call's arguments are not JSON data: {error}") from None
            return {**rest, "function": {**function, "arguments": written}}
    return call
