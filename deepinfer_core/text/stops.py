"""Ending a text at its first stop string, as it arrives."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

# A special token adds no text, so a lone surrogate stands for it while stop strings are sought.
_FIRST_GHOST = 0xDC00
_MAX_GHOSTS = 1_024


class StopStrings:
    """Passes text on, up to the first stop string, and holds back what may be the start of one."""

    __slots__ = ("_firsts", "_given", "_held", "_stop", "found", "ghosts")

    def __init__(self, stop: Sequence[str], special: Mapping[int, str] | None = None) -> None:
        """`special` has the spellings of the special tokens that the stop strings mention."""
        self._given = {each: each for each in stop}
        self.ghosts: dict[int, str] = {}
        """What to feed for each of those tokens."""
        if special:
            codes = range(_FIRST_GHOST, _FIRST_GHOST + _MAX_GHOSTS)
            self.ghosts = dict(zip(special, map(chr, codes), strict=False))
            for each in stop:
                sought = each
                for token_id, ghost in self.ghosts.items():
                    sought = sought.replace(special[token_id], ghost)
                self._given[sought] = each
        self._stop = tuple(self._given)
        self._firsts = frozenset(each[0] for each in self._stop).union(self.ghosts.values())
        self._held = ""
        self.found: str | None = None

    def __contains__(self, text: str) -> bool:
        return text in self._given

    def feed(self, text: str, *, may_stop: bool = True, last: bool = False) -> str:
        """Return the text that nothing can change any more."""
        if self.found is not None:
            return ""
        if not self._held and self._firsts.isdisjoint(text):
            return text
        text = self._settle(text, may_stop, last)
        for ghost in self.ghosts.values():
            text = text.replace(ghost, "")
        return text

    def _settle(self, text: str, may_stop: bool, last: bool) -> str:
        old, text = len(self._held), self._held + text
        if may_stop:
            # A match that lies wholly in the old text was passed over when it was new.
            starts = [text.find(stop, max(0, old - len(stop) + 1)) for stop in self._stop]
            if max(starts) >= 0:
                first = min(start for start in starts if start >= 0)
                self.found = self._given[self._stop[starts.index(first)]]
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
