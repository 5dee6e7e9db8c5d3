"""Where each token of a completion begins in its text."""

from __future__ import annotations

import codecs
from collections import deque
from collections.abc import Iterable
from typing import Any


class _Characters:
    """Counts the characters of tokens, as decoding with U+FFFD for faults makes them."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._count = 0

    def start_of(self, data: bytes) -> int:
        """Pass a token, and return the character that its first byte belongs to."""
        pending = self._decoder.getstate()[0]
        start = self._count
        if pending and data:
            # They give two characters if the byte shows that the last one was broken off.
            start += len((pending + data[:1]).decode(errors="replace")) - 1
        self._count += len(self._decoder.decode(data))
        return start


def character_starts(tokens: Iterable[bytes]) -> list[int]:
    return list(map(_Characters().start_of, tokens))


class TextOffsets:
    """One output's offsets, which are the same whether it comes whole or in deltas.

    A token is held back until the text reaches it, since a stop string may yet cut the text there.
    """

    def __init__(self) -> None:
        self._characters = _Characters()
        self._waiting: deque[tuple[Any, int]] = deque()
        self._before = self._length = 0
        self._opening = b""
        self._dropped: int | None = None
        """1 if the text lacks its first token's space, as after an empty SentencePiece prompt."""

    def skip(self, characters: int) -> None:
        """Let the output's text follow that many others."""
        self._before += characters

    def add(self, data: bytes, entry: Any) -> None:
        self._waiting.append((entry, self._characters.start_of(data)))
        if self._dropped is None:
            self._opening += data

    def settle(self, text: str, *, last: bool) -> list[tuple[Any, int]]:
        """Take the text that is new, and return the entries whose offsets it makes certain."""
        if self._dropped is None and text:
            spelled = self._opening.decode(errors="replace")
            self._dropped = int(not spelled.startswith(text) and spelled.startswith(" " + text))
        self._length += len(text)
        settled = []
        while self._waiting:
            entry, start = self._waiting[0]
            start = max(0, start - (self._dropped or 0))
            if start > self._length and not last:
                break
            self._waiting.popleft()
            settled.append((entry, self._before + min(start, self._length)))
        return settled
