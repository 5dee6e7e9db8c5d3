"""All our use of `deepseek-recipe`, which is imported only when the first conversation comes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import deepseek_recipe as recipe
from deepseek_recipe import ConversationRequest

from deepinfer_core.api import ReplyFormat, RequestError

MODEL = "DeepSeek-V4.1-Flash"
MAX_CHARACTERS = 32_000_000
# The package's default spelling is another token's in this checkpoint.
IMAGE = "<\uff5cdeepseek_image\uff5c>"


class Recipe:
    def __init__(self, path: Path) -> None:
        spellings = recipe.SpecialTokens(image=IMAGE)
        tokenizer = recipe.Tokenizer.from_file(str(path))
        self._options = recipe.ConversionOptions().with_special_tokens(spellings)
        encoding = recipe.DeepseekV41Encoding().with_special_tokens(spellings)
        self._encoding = encoding.with_tokenizer(tokenizer)
        image_ids = tokenizer.encode(IMAGE)
        self.image_id = image_ids[0] if len(image_ids) == 1 else None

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

    def render(self, request: ConversationRequest) -> tuple[str, list[str]]:
        """Return the prompt's text, and its images' data URLs in their order."""
        rendered = self._encoding.render_conversation(request.conversation)
        return rendered.prompt, [source.data_url or "" for source in rendered.image_sources]

    def reply_format(self, request: ConversationRequest) -> ReplyFormat:
        parsing, last = request.parsing_options, request.conversation.messages[-1]
        if parsing.starts_in_tool_calls:
            return ReplyFormat("calls")
        stage = parsing.thinking_initial_stage
        reasons = stage is not None and stage.starts_in_reasoning()
        return ReplyFormat("reasoning" if reasons else "answer", continues=last.prefix)
