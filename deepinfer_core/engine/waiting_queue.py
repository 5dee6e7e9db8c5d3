"""The order in which waiting sequences start."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from itertools import chain, islice, zip_longest

from deepinfer_core.engine.sequence import Sequence

# While others wait, one owner may run one in so many of the sequences that fit.
SHARES = 4
# So many sequences are grouped by prefix at a time, and none is overtaken from beyond them.
WINDOW = 2048

# An ordered set, so that an abort is quick however long the queue.
Line = OrderedDict[Sequence, None]


class WaitingQueue:
    """First come, first served, with two exceptions.

    An owner that has its share running stands aside for the others. And sequences with a common
    prefix are brought together, so that it is computed once, and read once in each step.
    """

    def __init__(self, max_running: int) -> None:
        self.room = max_running
        """How many sequences fit, as far as the scheduler has seen."""
        self.running: Counter[Hashable] = Counter()
        """By owner."""
        self._line: Line = OrderedDict()
        self._aside: dict[Hashable, Line] = {}
        self._grouped: set[Sequence] = set()

    def __len__(self) -> int:
        return len(self._line) + sum(map(len, self._aside.values()))

    def __iter__(self) -> Iterator[Sequence]:
        """Begin with the next to start, and go on in about the order of the others."""
        turns = chain.from_iterable(zip_longest(*self._lines_in_turn()))
        return (sequence for sequence in turns if sequence)

    @property
    def share(self) -> int:
        return -(-self.room // SHARES)

    def first(self) -> Sequence | None:
        return next(iter(self), None)

    def add(self, sequence: Sequence) -> None:
        self._line[sequence] = None

    def put_back(self, sequence: Sequence) -> None:
        """Queue a sequence that has run before, ahead of its owner's others."""
        line = self._aside.get(sequence.owner, self._line)
        line[sequence] = None
        line.move_to_end(sequence, last=False)

    def discard(self, sequence: Sequence) -> None:
        self._line.pop(sequence, None)
        self._grouped.discard(sequence)
        if line := self._aside.get(sequence.owner):
            line.pop(sequence, None)
            if not line:
                del self._aside[sequence.owner]

    def note_start(self, sequence: Sequence) -> None:
        self.discard(sequence)
        self.running[sequence.owner] += 1

    def note_stop(self, sequence: Sequence) -> None:
        self.running[sequence.owner] -= 1
        if not self.running[sequence.owner]:
            del self.running[sequence.owner]

    def group_by_prefix(self, page_size: int) -> None:
        """Sort the next window, once the last one has started. Strangers keep their order."""
        if self._grouped:
            return
        window = list(islice(self._line, WINDOW))
        first_seen: dict[Hashable, int] = {}

        def lineage(sequence: Sequence) -> list[int]:
            # The order is only a hint, so the pages that end at powers of two stand for all.
            ranks, end = [first_seen.setdefault(sequence.cache_salt, len(first_seen))], page_size
            while end < len(sequence.tokens):
                page = ranks[-1], *sequence.tokens[end - page_size : end]
                ranks.append(first_seen.setdefault(page, len(first_seen)))
                end *= 2
            return [*ranks[1:], first_seen.setdefault(sequence, len(first_seen))]

        for sequence in sorted(window, key=lineage, reverse=True):
            self._line.move_to_end(sequence, last=False)
        self._grouped.update(window)

    def _lines_in_turn(self) -> list[Line]:
        """Return the lines that have someone in them. The owner that runs the fewest is first."""
        while self._line and self._running_for(self._line) >= self.share:
            sequence = next(iter(self._line))
            self._aside.setdefault(sequence.owner, OrderedDict())[sequence] = None
            del self._line[sequence]
            self._grouped.discard(sequence)
        return sorted(filter(None, [*self._aside.values(), self._line]), key=self._running_for)

    def _running_for(self, line: Line) -> int:
        return self.running[next(iter(line)).owner]
