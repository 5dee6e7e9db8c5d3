"""A prompt as the engine takes it, and the chat format that makes one from messages."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

Message = Mapping[str, Any]
"""An OpenAI-style chat message."""

ToolCall = dict[str, Any]
"""An OpenAI-style call: `{"id", "type": "function", "function": {"name", "arguments"}}`."""


@dataclass(frozen=True)
class Media:
    """An image or the like, whose vectors replace the embeddings of a span of the prompt."""

    start: int
    length: int
    digest: bytes
    """Identifies the content in prefix keys, since the span's token ids do not."""
    data: Any
    """Whatever the model's `encode_media` takes."""
    vectors: Any = None
    """What `encode_media` would return, on the host, if another engine has computed it."""


@dataclass
class Reply:
    """The parts of a chat reply, or of a piece of one."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyParser(ABC):
    """Splits one output into its parts as it arrives."""

    @abstractmethod
    def feed(self, text: str, *, last: bool) -> Reply:
        """Return what `text` adds. The total does not depend on where the pieces were cut."""


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int]
    media: tuple[Media, ...] = ()
    reasoning_end: int | None = None
    """Set if the reply begins as reasoning: the token that ends it, and starts any constraint."""
    reply_parser: Callable[[], ReplyParser] | None = None
    cache_salt: str = field(default="", kw_only=True)
    """Only prompts with the same salt share cached state. `salted` sets it."""

    def salted(self, salt: str | None) -> Prompt:
        """Return this prompt, kept apart from all that lack this salt. Salts add up."""
        if not salt:
            return self
        chain = hashlib.sha256(ascii([self.cache_salt, salt]).encode()).hexdigest()
        media = tuple(
            replace(span, digest=hashlib.sha256(chain.encode() + span.digest).digest())
            for span in self.media
        )
        return replace(self, media=media, cache_salt=chain)


class ChatFormat(ABC):
    @abstractmethod
    def encode(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """Return the prompt for the assistant's next turn, or raise `RequestError`.

        `options` are the user's `chat_template_kwargs`.
        """
