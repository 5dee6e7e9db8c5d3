"""A prompt as the engine takes it, and the chat format that makes one from messages."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from deepinfer_core.api.notation import Notation, Tool

Message = Mapping[str, Any]
"""An OpenAI-style chat message."""

ToolCall = dict[str, Any]
"""An OpenAI-style call: `{"id", "type": "function", "function": {"name", "arguments"}}`."""

ToolChoice = str | Mapping[str, Any]
"""As in OpenAI's API: auto, none, required, a named function, or `allowed_tools`."""


@dataclass(frozen=True)
class TiktokenRules:
    """What a `tiktoken.model` leaves to its repository's Python code, which is never run."""

    words: str
    """The regular expression by which text is split, in Oniguruma's syntax."""
    reserved_ids: int
    """How many ids follow those of the file, for special tokens."""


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


@dataclass(frozen=True)
class ReplyFormat:
    """What the reply to a chat prompt may hold, in the notation of the model's chat format."""

    start: Literal["answer", "either", "reasoning", "calls"] = "answer"
    """The part that the prompt leaves open. "either": the model may open its reasoning itself."""
    continues: bool = False
    """The prompt ends inside that part's text, so white space at the reply's start is text too."""
    tools: tuple[Tool, ...] = ()
    """Without any, no call is read."""
    enforced: bool = False
    """A grammar holds the calls to these tools and their schemas, and to the next two fields."""
    required: bool = False
    parallel: bool = True


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int]
    media: tuple[Media, ...] = ()
    reply: ReplyFormat | None = None
    """None for a raw prompt, whose continuation is all text."""
    offsets: Sequence[int] | None = field(default=None, kw_only=True)
    """If asked for: the character of the prompt's text at which each token begins."""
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
    """Any number of threads may call it at once. It is pickled, for a server's helper processes."""

    notation: Notation = Notation()

    @abstractmethod
    def encode(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        options: Mapping[str, Any] | None = None,
        check_length: Callable[[str], None] = lambda text: None,
    ) -> Prompt:
        """Return the prompt for the assistant's next turn, or raise `RequestError`.

        `options` are the user's `chat_template_kwargs`. Call `check_length` on the prompt's text
        before tokenising it. The engine fills in what `Prompt.reply` says about tools.
        """


class PromptEncoder(Protocol):
    """Makes prompts, or raises `RequestError`. Any number of threads may call it at once."""

    def encode(self, prompt: str | Sequence[int], *, offsets: bool = False) -> Prompt:
        """Make a prompt of text or of token ids."""

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        options: Mapping[str, Any] | None = None,
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
    ) -> Prompt:
        """Make a prompt in the model's chat format. `options` are `chat_template_kwargs`."""


class PromptCodec(PromptEncoder, Protocol):
    def decode(self, token_ids: Sequence[int]) -> str:
        """Return the text that some tokens spell, with the special ones."""
