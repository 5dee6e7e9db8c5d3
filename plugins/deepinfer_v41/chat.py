"""Prompts, by DeepSeek's own `deepseek-recipe` package."""

from __future__ import annotations

import base64
import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import ValidationError

from deepinfer_core.api import ChatFormat, Media, Message, Options, Prompt, RequestError
from deepinfer_core.api.messages import names_in_content, standard_message, without_labels
from deepinfer_core.api.record import explain
from deepinfer_v41.config import VisionConfig
from deepinfer_v41.images import open_image, read_pixels, span_length
from deepinfer_v41.notation import Dsml

if TYPE_CHECKING:
    from deepinfer_v41.recipe import Recipe

MAX_IMAGES = 600
# A small file can hold a huge image, and decoding takes about a second for 100 million pixels.
MAX_TOTAL_PIXELS = 500_000_000

# The package sees only this and an image's number. It would fetch URLs, and recompress with loss.
_STAND_IN = "data:image/png;base64,"
# The package passes over any other field without a word.
_FIELDS = {"role", "content", "reasoning", "tool_calls", "tool_call_id", "prefix"}


class ChatOptions(Options):
    """The `chat_template_kwargs` of this model."""

    thinking: bool | None = None
    enable_thinking: bool | None = None
    """Another name for `thinking`."""
    reasoning_effort: str | None = None
    tool_choice: str | dict[str, Any] | None = None
    continue_final_message: bool | None = None


class DeepseekChat(ChatFormat):
    notation = Dsml()

    def __init__(self, tokenizer: Path, vision: VisionConfig | None) -> None:
        self._tokenizer = tokenizer
        self._vision = vision

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), (self._tokenizer, self._vision)

    def encode(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        options: Mapping[str, Any] | None = None,
        check_length: Callable[[str], None] = lambda text: None,
    ) -> Prompt:
        if not isinstance(messages, list | tuple) or not messages:
            raise RequestError("messages must be a list of at least one message")
        sources: list[object] = []
        standard = [standard_message(each, f"messages[{i}]") for i, each in enumerate(messages)]
        turns = [
            _message(each, f"messages[{i}]", sources)
            for i, each in enumerate(names_in_content(standard))
        ]
        checked = _read_options(options)
        if checked.continue_final_message:
            if turns[-1]["role"] != "assistant":
                raise RequestError(
                    "continue_final_message needs an assistant's text as the last one"
                )
            turns[-1]["prefix"] = True
        recipe = self._recipe
        body = {"messages": turns, "tools": tools and [*map(_tool, tools)]}
        request = recipe.convert(body | _option_fields(checked))
        text, urls = recipe.render(request)
        check_length(text)
        if not sources:
            return Prompt(recipe.encode(request), reply=recipe.reply_format(request))
        self._check_images(sources)

        # Tool results may have been put in the order of their calls, and their images with them.
        numbers = (int(base64.b64decode(url.removeprefix(_STAND_IN))) for url in urls)
        token_ids: list[int] = []
        media = []
        for token_id in recipe.encode(request):
            if token_id == recipe.image_id:
                number = next(numbers)
                media.append(self._span(sources[number], number, start=len(token_ids)))
                token_ids += [token_id] * media[-1].length
            else:
                token_ids.append(token_id)
        if len(media) < len(sources):
            raise RequestError("an image is in a message whose role cannot have one")
        return Prompt(token_ids, tuple(media), recipe.reply_format(request))

    @cached_property
    def _recipe(self) -> Recipe:
        try:
            from deepinfer_v41.recipe import Recipe
        except ImportError as error:
            raise RequestError(f"chat needs the package deepseek-recipe: {error}") from None
        return Recipe(self._tokenizer)

    def _check_images(self, sources: list[object]) -> None:
        """Read only their headers, so that nothing is decoded for a request that is refused."""
        if self._vision is None:
            raise RequestError("this checkpoint has no vision encoder, and takes only text")
        if len(sources) > MAX_IMAGES:
            raise RequestError(f"the conversation has more than {MAX_IMAGES} images")
        pixels = 0
        for number, source in enumerate(sources):
            with _naming_image(number):
                pixels += math.prod(open_image(source).size)
            if pixels > MAX_TOTAL_PIXELS:
                raise RequestError(
                    f"the conversation's images have more than {MAX_TOTAL_PIXELS:,} pixels in all"
                )

    def _span(self, source: object, number: int, *, start: int) -> Media:
        assert self._vision is not None
        with _naming_image(number):
            pixels = read_pixels(source, self._vision)
        height, width, _ = pixels.shape
        digest = hashlib.sha256(f"{width}x{height}:".encode() + pixels.numpy().tobytes()).digest()
        return Media(start, span_length(width, height, self._vision), digest, pixels)


@contextmanager
def _naming_image(number: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"image {number + 1} cannot be used: {error}") from None


def _read_options(given: Mapping[str, Any] | None) -> ChatOptions:
    try:
        return ChatOptions.model_validate({} if given is None else given)
    except ValidationError as error:
        raise RequestError(explain(error, under="chat_template_kwargs")) from None


def _option_fields(options: ChatOptions) -> dict[str, Any]:
    fields = options.model_dump(include={"reasoning_effort", "tool_choice"}, exclude_none=True)
    thinking = options.enable_thinking if options.thinking is None else options.thinking
    if thinking is not None:
        fields["thinking"] = {"type": "enabled" if thinking else "disabled"}
    return fields


def _message(fields: dict[str, Any], where: str, images: list[object]) -> dict[str, Any]:
    """Put a message as the package expects it, which is left to refuse what is wrong with it."""
    if fields["role"] == "tool":
        fields.pop("name", None)  # It only repeats its call's.
    for key in fields.keys() - _FIELDS:
        raise RequestError(f"this model's prompt has no place for {where}.{key!s:.40}")
    if fields["role"] == "developer":
        fields["role"] = "system"
    if "reasoning" in fields:
        fields["reasoning_content"] = fields.pop("reasoning")
    if isinstance(parts := fields["content"], list):
        fields["content"] = [_part(part, images) for part in parts]
    if "tool_calls" in fields:
        fields["tool_calls"] = [_call(call) for call in fields["tool_calls"]]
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


def _tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    """The package would rewrite or refuse a strict tool's schema, which we enforce as it is."""
    fields = without_labels(tool)
    if isinstance(function := fields.get("function"), Mapping):
        fields["function"] = {key: value for key, value in function.items() if key != "strict"}
    return fields


def _call(call: object) -> object:
    match call:
        case {"function": {"arguments": dict(arguments), **function}, **rest}:
            try:
                written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            except (TypeError, ValueError, RecursionError) as error:
                raise RequestError(f"a call's arguments are not JSON data: {error}") from None
            return {**rest, "function": {**function, "arguments": written}}
    return call
