"""Ending a text at its first stop string, as it arrives."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence

# A special token adds no text, so a lone surrogate stands for it while stop strings are sought.
_FIRST_GHOST = 0xDC00
_MAX_GHOSTS = 1_024


class StopStrings:
    """Passes text on, up to the first stop string, and holds back what may be the start of one.

    A token costs about the same however many there are. Only immutable values change, so the
    outputs of a request can each take a `copy.copy`.
    """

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
        self._without_ghosts = dict.fromkeys(map(ord, self.ghosts.values()))
        self._sorted = sorted(self._given)
        self._firsts = frozenset(each[0] for each in self._sorted).union(self.ghosts.values())
        self._by_last: dict[str, tuple[str, ...]] = {}
        for each in self._given:
            self._by_last[each[-1]] = (*self._by_last.get(each[-1], ()), each)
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
        return text.translate(self._without_ghosts) if self.ghosts else text

    def _settle(self, text: str, may_stop: bool, last: bool) -> str:
        # A match that lies wholly in the old text was passed over when it was new.
        old, text = len(self._held), self._held + text
        if may_stop and any(
            text.endswith(self._by_last.get(text[i], ()), 0, i + 1) for i in range(old, len(text))
        ):
            starts = {stop: text.find(stop, max(0, old - len(stop) + 1)) for stop in self._given}
            first = min((stop for stop in starts if starts[stop] >= 0), key=starts.__getitem__)
            self.found = self._given[first]
            return text[: starts[first]]
        unfinished = (i for i in range(len(text)) if not last and self._may_become_one(text[i:]))
        cut = next(unfinished, len(text))
        self._held = text[cut:]
        return text[:cut]

    def _may_become_one(self, text: str) -> bool:
        """The strings that go on from a text follow it directly in their order."""
        index = bisect_right(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)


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
