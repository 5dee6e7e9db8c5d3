"""Gives sequences their rows and their pages of the KV cache, and takes them back.

A row or page may be given away while a queued step still uses it: the device reaches the new
owner's work later.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from deepinfer_core.engine.capacity import Capacity
from deepinfer_core.engine.pages import PagePool
from deepinfer_core.engine.prefix import Hit, PrefixCache
from deepinfer_core.engine.sequence import SchedulerOutput, Sequence

# For fewer tokens, a copy of their page is not worth a step's delay.
MIN_COPIED_TOKENS = 12
COUNTERS = "shared_prefixes", "restored_snapshots", "freed_window_pages"


class KVCacheManager:
    """It only keeps the books. What the device must do for them goes into a `SchedulerOutput`."""

    def __init__(self, capacity: Capacity, counts: Counter[str], *, prefix_caching: bool) -> None:
        self._capacity, self._counts = capacity, counts
        self._free_rows = list(range(capacity.max_num_seqs, 0, -1))
        self._page_copies: list[tuple[int, int]] = []
        self.pool = PagePool(capacity.num_pages)
        self._chain = self.pool
        """Where `Sequence.pages` come from."""
        self.prefixes = PrefixCache(self.pool, capacity) if prefix_caching else None

    @property
    def has_free_row(self) -> bool:
        return bool(self._free_rows)

    def find(self, sequence: Sequence) -> Hit | None:
        """Return the longest prefix hit, or None if waiting a step would give a longer one."""
        return self.prefixes.find(sequence) if self.prefixes else Hit()

    def cached_pages(self, sequence: Sequence) -> list[int]:
        return self._chain.find(self.prefixes.usable_keys(sequence)) if self.prefixes else []

    def pages_short(self, sequence: Sequence, hit: Hit) -> int:
        """Return how many more free pages it would take to admit a sequence."""
        return self._chain.shortfall(self._capacity.pages_for(len(sequence.tokens)), hit.pages)

    def held_alone(self, sequence: Sequence) -> int:
        """Return how many pages would come free without a sequence."""
        return self.pool.held_alone(sequence.pages)

    def allocate(self, sequence: Sequence, hit: Hit, output: SchedulerOutput) -> None:
        """Give a sequence a row, and pages for all the tokens that it has.

        Taking every page at once means that two half-read prompts cannot block each other.
        """
        pages = self._chain.acquire(self._capacity.pages_for(len(sequence.tokens)), found=hit.pages)
        row = self._free_rows.pop()
        sequence.row, sequence.pages, sequence.shared_pages = row, pages, len(hit.pages)
        sequence.arrived = {}

        output.new_pages += [(row, index, page) for index, page in enumerate(pages)]
        output.arrived_pages += zip(hit.arrived_pages, pages[len(hit.pages) :], strict=False)
        if first := hit.pages[:1]:
            self._counts["shared_prefixes"] += not self._chain.held_alone(first)

    def short_of_pages(
        self, decodes: list[Sequence], running: Iterable[Sequence]
    ) -> list[tuple[Sequence, int]]:
        """Return the sequences that must `grow` for the next step, each with the length."""
        size = self._capacity.page_size
        return [(s, s.launched + 1) for s in decodes if s.launched >= len(s.pages) * size]

    def grow(self, sequence: Sequence, length: int, output: SchedulerOutput) -> bool:
        """Give a sequence pages for so many positions, if there are enough."""
        indices = range(len(sequence.pages), self._capacity.pages_for(length))
        if len(indices) > self._chain.free:
            return False
        for index in indices:
            sequence.pages.append(page := self._chain.take())
            output.new_pages.append((sequence.row, index, page))
        return True

    def share(self, sequence: Sequence, length: int) -> None:
        """Let others find a sequence's first `length` positions, whose work has been queued."""
        if self.prefixes:
            self.prefixes.share(sequence, length)

    def copy_common_tokens(self, sequence: Sequence, leader: Sequence) -> int:
        """Return how many tokens a new sequence can skip, because this step reads them for another.

        The prefix cache shares whole pages. Where the two part within a page, as the outputs of
        one request do, that page is copied at the start of the next step.
        """
        size, start = self._capacity.page_size, sequence.launched
        index = start // size
        if not self.prefixes or sequence.media or leader.media:
            return 0
        same_pages = sequence.pages[:index] == leader.pages[:index]
        if not (same_pages and sequence.cache_salt == leader.cache_salt):
            return 0
        last = sequence.scores_from if sequence.scores_prompt else len(sequence.tokens) - 1
        end = min(last, leader.launched, start + size - 1)
        differences = (at for at in range(start, end) if sequence.tokens[at] != leader.tokens[at])
        common = next(differences, end) - start
        if common < MIN_COPIED_TOKENS:
            return 0
        self._page_copies.append((leader.pages[index], sequence.pages[index]))
        return common

    def awaits_state(self, sequence: Sequence) -> bool:
        """Whether a new sequence goes on from where another will be at the end of this step."""
        return False

    def begin_step(self) -> SchedulerOutput:
        """Return a step with the copies that had to wait for the last one's work."""
        copies, self._page_copies = self._page_copies, []
        return SchedulerOutput(copies)

    def free(self, sequence: Sequence) -> None:
        self._chain.release(sequence.pages)
        self._free_rows.append(sequence.row)
        sequence.row, sequence.pages = 0, []
