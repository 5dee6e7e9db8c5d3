"""From what a user sent to a prompt."""

from __future__ import annotations

import operator
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from deepinfer_core.api import ChatFormat, Message, Prompt, ReplyFormat, RequestError
from deepinfer_core.api.prompt import ToolChoice
from deepinfer_core.text.tokenizer import Tokenizer, encode_with
from deepinfer_core.text.tools import choose_tools, read_tools, with_tools

# Tokenising takes over 100 bytes for each character. Real text has 3 to 6 of them to a token.
MAX_CHARACTERS_PER_TOKEN = 16
MIN_CHARACTER_LIMIT = 1 << 20
# A long text's tokens are first counted this many characters at a time.
COUNTED_CHARACTERS = 1 << 16
# A cut through a word can make a few tokens of one.
TOKENS_PER_CUT = 64


@dataclass(frozen=True)
class Encoder:
    """Implements `api.PromptCodec`. It needs no engine, and can be pickled."""

    tokenizer: Tokenizer | None
    chat_format: ChatFormat | None
    max_model_len: int

    def encode(self, prompt: str | Sequence[int], *, offsets: bool = False) -> Prompt:
        if isinstance(prompt, str):
            tokenizer = self.require_tokenizer("a text prompt")
            self._check_length(prompt)
            token_ids = tokenizer.encode(prompt)
            return Prompt(token_ids, offsets=_offsets(tokenizer, prompt) if offsets else None)
        try:
            if not isinstance(prompt, bytes | bytearray | Mapping):
                # The caller's own integers are kept: new ones would take 32 bytes for each token.
                token_ids = list(map(operator.index, prompt))
                array("q", token_ids)  # Each must fit in 64 bits.
                return Prompt(token_ids)
        except (TypeError, OverflowError):
            pass
        raise RequestError("a prompt must be text or a list of token ids")

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        options: Mapping[str, Any] | None = None,
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
    ) -> Prompt:
        if self.chat_format is None:
            raise RequestError("the model has no chat template; send a plain prompt instead")
        if isinstance(messages, list | tuple) and len(messages) > self.max_model_len:
            raise self._too_long(f"{len(messages):,} messages")
        chosen = choose_tools(read_tools(tools), tool_choice, parallel_tool_calls)
        prompt = self.chat_format.encode(
            messages,
            tools=tools if chosen.tools else None,
            options=options,
            check_length=self._check_length,
        )
        reply = prompt.reply or ReplyFormat()
        if chosen.tools:
            reply = with_tools(reply, chosen, self.chat_format.notation)
        return prompt if reply is prompt.reply else replace(prompt, reply=reply)

    def decode(self, token_ids: Sequence[int]) -> str:
        backend = self.require_tokenizer("decoding").backend
        for token_id in set(token_ids):
            if not 0 <= token_id < 2**32 or backend.id_to_token(token_id) is None:
                raise RequestError(f"the token id {token_id} is not in the tokenizer's vocabulary")
        text: str = backend.decode(list(token_ids), skip_special_tokens=False)
        return text

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{purpose} needs a tokenizer, and the model has no tokenizer.json")
        return self.tokenizer

    def _check_length(self, text: str) -> None:
        """Refuse text that cannot fit, with no more work than text that fits would take."""
        room = self.max_model_len
        if len(text) > max(MIN_CHARACTER_LIMIT, MAX_CHARACTERS_PER_TOKEN * room):
            raise self._too_long(f"{len(text):,} characters")
        if len(text) <= max(COUNTED_CHARACTERS, room) or self.tokenizer is None:
            return
        for start in range(0, len(text), COUNTED_CHARACTERS):
            if len(text) - start <= room:  # The rest costs no more than a prompt that fits.
                return
            piece = text[start : start + COUNTED_CHARACTERS]
            token_ids = encode_with(self.tokenizer.backend, piece, add_special_tokens=False)
            room -= len(token_ids) - TOKENS_PER_CUT
            if room < 0:
                raise self._too_long(f"{len(text):,} characters")

    def _too_long(self, size: str) -> RequestError:
        return RequestError(
            f"the prompt is too long: its {size} cannot fit in max_model_len "
            f"({self.max_model_len:,} tokens)"
        )


def _offsets(tokenizer: Tokenizer, text: str) -> list[int]:
    """A token begins where the one before it ends, unless both are parts of one character.

    The library's own starts may leave out a word's leading space.
    """
    (encoding,) = tokenizer.backend.encode_batch([text])
    offsets, reached = [], 0
    for (start, end), added in zip(encoding.offsets, encoding.special_tokens_mask, strict=True):
        offsets.append(reached if added else min(start, reached))
        reached = max(reached, end)
    return offsets
