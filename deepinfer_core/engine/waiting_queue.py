"""The order in which waiting sequences start."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from itertools import chain, count, islice, zip_longest

from deepinfer_core.engine.sequence import Sequence

# While others wait, one owner may run one in so many of the sequences that fit.
SHARES = 4
# Owners that could each fill such a share get smaller ones, so that one is left for a newcomer.
MAX_SHARES = 16
# So many sequences are grouped by prefix at a time, and none is overtaken from beyond them.
WINDOW = 2048

# An ordered set, so that an abort is quick however long the queue.
Line = OrderedDict[Sequence, None]


class WaitingQueue:
    """First come, first served, with three exceptions.

    An owner that has its share running stands aside for the others. A run of long prompts lets
    others pass. And sequences with a common prefix are brought together, so that it is computed
    once, and read once in each step.
    """

    def __init__(self, max_running: int) -> None:
        self.room = max_running
        """How many sequences fit, as far as the scheduler has seen."""
        self.running: Counter[Hashable] = Counter()
        """By owner."""
        self._queued: Counter[Hashable] = Counter()
        self._large_owners: set[Hashable] = set()
        self._large = max_running // SHARES
        self._arrivals = count()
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
        shares = min(max(SHARES, len(self._large_owners) + 1), MAX_SHARES)
        return max(1, self.room // shares)

    def first(self) -> Sequence | None:
        return next(iter(self), None)

    def stood_aside_for(self, sequence: Sequence) -> Iterator[Sequence]:
        """Yield the next of each owner that came before a sequence, and now waits behind it."""
        heads = (next(iter(line)) for line in self._aside.values())
        return (head for head in heads if head.arrival < sequence.arrival)

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self._line[sequence] = None
        self._count(sequence.owner, 1)

    def put_back(self, sequence: Sequence) -> None:
        """Queue a sequence that has run before, ahead of its owner's others."""
        line = self._aside.get(sequence.owner, self._line)
        line[sequence] = None
        line.move_to_end(sequence, last=False)
        self._count(sequence.owner, 1)

    def discard(self, sequence: Sequence) -> None:
        if sequence in self._line or sequence in self._aside.get(sequence.owner, ()):
            self._count(sequence.owner, -1)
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

    def let_pass(self, long: Sequence, tokens: int) -> None:
        """While a long prompt is read, bring forward those that should not wait for the next.

        They are short prompts, of so many tokens in all, and then the first of another owner if
        the same one's next prompt would follow.
        """
        passing, window = [], list(islice(self._line, WINDOW))
        for sequence in window:
            if len(sequence.tokens) <= tokens:
                passing.append(sequence)
                tokens -= len(sequence.tokens)
        if window and window[0].owner == long.owner and window[0].tokens != long.tokens:
            passing += islice((each for each in window if each.owner != long.owner), 1)
        for sequence in reversed(passing):
            self._line.move_to_end(sequence, last=False)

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
                page = ranks[-1], sequence.tokens[end - page_size : end].tobytes()
                ranks.append(first_seen.setdefault(page, len(first_seen)))
                end *= 2
            return [*ranks[1:], first_seen.setdefault(sequence, len(first_seen))]

        for sequence in sorted(window, key=lineage, reverse=True):
            self._line.move_to_end(sequence, last=False)
        self._grouped.update(window)

    def _count(self, owner: Hashable, change: int) -> None:
        self._queued[owner] += change
        if not self._queued[owner]:
            del self._queued[owner]
            self._large_owners.discard(owner)
        elif self._queued[owner] > self._large:
            self._large_owners.add(owner)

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
