"""The parser of a reply that is a series of messages, each with a header that names its channel."""

from __future__ import annotations

from typing import Any

from deepinfer_core.api import Prompt
from deepinfer_core.text.markup import Markup
from deepinfer_core.text.reply import ANSWER, CALLS, Reply, ReplyParser


class ChannelParser(ReplyParser):
    """A first message of reasoning is read by its tags, as in any reply. This reads the others."""

    def __init__(self, markup: Markup, prompt: Prompt, **options: Any) -> None:
        super().__init__(markup, prompt, **options)
        assert markup.notation.channels
        self._channels = channels = markup.notation.channels
        self._header_end = markup.marked(channels.header_end)
        self._header_starts = tuple(map(markup.marked, channels.header_starts))
        self._calls_come_first = False
        self._channel = "answer" if prompt.reply and prompt.reply.continues else None
        """None within a header."""

    def _plain(self, token_id: int) -> str | None:
        return super()._plain(token_id) if self.part < ANSWER or self._channel == "answer" else None

    def _read_answer(self, reply: Reply, last: bool) -> None:
        while self._channel or self._read_header(reply, last):
            prose, tag = self._read_prose(self._header_starts, last)
            if self._channel == "reasoning":
                reply.reasoning += prose
            else:
                reply.text += prose
            if not tag:
                return
            self._channel = None

    def _read_header(self, reply: Reply, last: bool) -> bool:
        """Return whether a message's text comes next."""
        header, found, rest = self._unread.partition(self._header_end)
        if not found:
            if last:  # A header that was cut short says nothing, but a reply without any is text.
                is_header = any(start in header for start in self._header_starts)
                reply.text += "" if is_header else self._markup.spelled(header)
                self._unread = ""
            return False
        channel = self._channels.channel_of(self._markup.spelled(header))
        if channel == "call":  # Without tools it cannot be read, and so stays in the text.
            self.part = CALLS
            return False
        self._channel, self._unread, self._strips_breaks = channel, rest, False
        return True

    def _peek(self, block: str) -> list[tuple[str, str]]:
        return super()._peek(block) if self._tools else []

    def _parse(self, block: str) -> list[Any]:
        return super()._parse(block) if self._tools else []
