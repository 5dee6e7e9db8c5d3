"""The text of one output as its tokens arrive, cut at the first stop string."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Sequence

from deepinfer_core.text.tokenizer import Tokenizer


class TextStream:
    """However often it is taken, the text is the tokens' bytes read as UTF-8, U+FFFD for faults."""

    __slots__ = ("_bytes", "_final", "_held", "_ids", "_stop", "_stopped", "_strip", "_tokenizer")

    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str], context: Sequence[int] | None
    ) -> None:
        """`context` is the prompt, which decides whether the output begins the text. None: no."""
        self._tokenizer = tokenizer
        self._stop = stop
        self._stopped = False
        begins = context is not None and not any(map(tokenizer.token_bytes, context))
        self._strip = tokenizer.strips_first_space and begins
        # From the newest to the oldest, what has not been taken is:
        self._ids: list[int] = []  # tokens that are yet to be decoded,
        self._bytes = b""  # the start of a character,
        self._held = ""  # text that may be the start of a stop string,
        self._final: list[str] = []  # and text that nothing can change.

    def push(self, token_id: int, *, may_stop: bool = True) -> bool:
        """Add a token, and return whether it completes a stop string, which ends the text."""
        self._ids.append(token_id)
        if not self._stop:
            return False
        if self._stopped:
            return True
        old = len(self._held)
        text = self._held + self._decode(last=False)
        if may_stop:
            # A match that lies wholly in the old text was passed over when it was new.
            found = [text.find(stop, max(0, old - len(stop) + 1)) for stop in self._stop]
            if max(found) >= 0:
                self._final.append(text[: min(start for start in found if start >= 0)])
                self._stopped = True
                return True
        cut = start_of_unfinished(text, self._stop)
        self._final.append(text[:cut])
        self._held = text[cut:]
        return False

    def take(self, *, last: bool) -> str:
        """Return the text that has become final since the last call: all of it, if `last`."""
        text = "".join(self._final)
        self._final.clear()
        if self._stopped:
            return text
        if last:
            text, self._held = text + self._held, ""
        return text + self._decode(last=last)

    def _decode(self, *, last: bool) -> str:
        data = self._bytes + b"".join(map(self._tokenizer.token_bytes, self._ids))
        self._ids.clear()
        if self._strip and data:
            data, self._strip = data.removeprefix(b" "), False
        text, used = codecs.utf_8_decode(data, "replace", last)
        self._bytes = data[used:]
        return text


def start_of_unfinished(text: str, markers: Iterable[str]) -> int:
    """Return the first place from which more text could complete a marker, or else the end."""
    earliest = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1), earliest)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, earliest)
        if start >= 0:
            earliest = start
    return earliest
