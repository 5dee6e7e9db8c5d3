"""Ending a text at its first stop string, as it arrives."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


class StopStrings:
    """Passes text on, up to the first stop string, and holds back what may be the start of one."""

    __slots__ = ("_firsts", "_held", "_stop", "found")

    def __init__(self, stop: Sequence[str]) -> None:
        self._stop = stop
        self._firsts = frozenset(each[0] for each in stop)
        self._held = ""
        self.found: str | None = None

    def feed(self, text: str, *, may_stop: bool = True, last: bool = False) -> str:
        """Return the text that nothing can change any more."""
        if self.found is not None:
            return ""
        if not self._held and self._firsts.isdisjoint(text):
            return text
        old, text = len(self._held), self._held + text
        if may_stop:
            # A match that lies wholly in the old text was passed over when it was new.
            starts = [text.find(stop, max(0, old - len(stop) + 1)) for stop in self._stop]
            if max(starts) >= 0:
                first = min(start for start in starts if start >= 0)
                self.found = self._stop[starts.index(first)]
                return text[:first]
        cut = len(text) if last else start_of_unfinished(text, self._stop)
        self._held = text[cut:]
        return text[:cut]


def start_of_unfinished(text: str, markers: Iterable[str]) -> int:
    """Return the first place from which more text could complete a marker, or else the end."""
    earliest = len(text)
    for marker in markers:
        if marker[0] not in text:
            continue
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1), earliest)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, earliest)
        if start >= 0:
            earliest = start
    return earliest
