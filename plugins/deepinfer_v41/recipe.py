"""All our use of `deepseek-recipe`, which is imported only when the first conversation comes."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import deepseek_recipe as recipe
from deepseek_recipe import ConversationRequest, InferenceChunk

from deepinfer_core.api import Reply, ReplyParser, RequestError

MODEL = "DeepSeek-V4.1-Flash"
MAX_CHARACTERS = 32_000_000
# The package's default spelling is another token's in this checkpoint.
IMAGE = "<\uff5cdeepseek_image\uff5c>"
END_THINK = "</think>"
MARKUP = "<\uff5cDSML\uff5c"


class Recipe:
    def __init__(self, path: Path) -> None:
        spellings = recipe.SpecialTokens(image=IMAGE)
        tokenizer = recipe.Tokenizer.from_file(str(path))
        self._options = recipe.ConversionOptions().with_special_tokens(spellings)
        encoding = recipe.DeepseekV41Encoding().with_special_tokens(spellings)
        self._encoding = encoding.with_tokenizer(tokenizer)
        self.image_id, self._end_think_id = (
            ids[0] if len(ids) == 1 else None for ids in map(tokenizer.encode, (IMAGE, END_THINK))
        )

    def convert(self, body: Mapping[str, Any]) -> ConversationRequest:
        """Check the fields of a Chat Completions request."""
        try:
            text = json.dumps({"model": MODEL, **body}, ensure_ascii=False, allow_nan=False)
            if len(text) > MAX_CHARACTERS:
                raise ValueError(f"it has more than {MAX_CHARACTERS:,} characters")
            return recipe.ChatCompletionRequest(text.encode()).convert(self._options)
        except (recipe.ConversionError, TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"the conversation is not valid: {str(error)[:500]}") from None

    def encode(self, request: ConversationRequest) -> list[int]:
        """Each image is one token. A marker's spelling in a message stays text."""
        try:
            return self._encoding.encode(request.conversation)
        except RuntimeError as error:
            raise RequestError(f"the tokenizer cannot encode the conversation: {error}") from None

    def images(self, request: ConversationRequest) -> list[str]:
        """Return the images' data URLs, in the order of the prompt."""
        sources = self._encoding.render_conversation(request.conversation).image_sources
        return [source.data_url or "" for source in sources]

    def reasoning_end(self, request: ConversationRequest) -> int | None:
        return self._end_think_id if _starts_reasoning(request) else None

    def parser(self, request: ConversationRequest, *, salt: bytes) -> ReplyParser:
        """`salt` makes the ids of calls differ from those in the conversation's other turns."""
        return _Parser(request, salt)


def _starts_reasoning(request: ConversationRequest) -> bool:
    stage = request.parsing_options.thinking_initial_stage
    return stage is not None and stage.starts_in_reasoning()


class _Parser(ReplyParser):
    """Calls end a reply, so they are held until its end: one that was cut short is only text."""

    def __init__(self, request: ConversationRequest, salt: bytes) -> None:
        generator = recipe.ChatCompletionRequest.chunk_generator(request, "", MODEL)
        self._request = request
        self._processor = recipe.StreamProcessor(generator, request.parsing_options)
        self._processor.push(InferenceChunk.ready())
        self._digest = hashlib.sha256(salt)
        self._fed: list[str] = []
        self._functions: dict[int, dict[str, str]] = {}

    def feed(self, text: str, *, last: bool) -> Reply:
        self._fed.append(text)
        pieces = [InferenceChunk.text(text)]
        if last:
            pieces.append(InferenceChunk.finish(recipe.InferenceFinishReason.Stop))
        reply = Reply()
        for piece in pieces:
            for chunk in [] if self._processor.finished else self._processor.push(piece):
                for choice in json.loads(chunk.to_json())["choices"]:
                    self._take(choice["delta"], reply)
        if last and self._request.parsing_options.parse_tool_calls:
            self._add_calls(reply)
        return reply

    def _take(self, delta: Mapping[str, Any], reply: Reply) -> None:
        reply.text += delta.get("content") or ""
        reply.reasoning += delta.get("reasoning_content") or ""
        for call in delta.get("tool_calls") or ():
            function = self._functions.setdefault(call["index"], {"name": "", "arguments": ""})
            for key in function:
                function[key] += call["function"].get(key) or ""

    def _add_calls(self, reply: Reply) -> None:
        functions = self._functions.values()
        if not functions or not all(_is_object(each["arguments"]) for each in functions):
            reply.text += self._markup()
            return
        for function in functions:
            self._digest.update(json.dumps(function).encode())
            call_id = f"call_{self._digest.hexdigest()[:24]}"
            reply.tool_calls.append({"id": call_id, "type": "function", "function": function})

    def _markup(self) -> str:
        """Return the part of the output that was taken for calls."""
        output = "".join(self._fed)
        if self._request.parsing_options.starts_in_tool_calls:
            return output
        if _starts_reasoning(self._request):
            output = output.partition(END_THINK)[2]
        text, found, _ = output.partition(MARKUP)
        return output[len(text.rstrip("\n")) :] if found else ""


def _is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False
