"""The books of a KV cache in which some layers need only their last tokens.

Such layers form groups, each of which fills a page as the layers with full attention do. All take
their pages from one pool, so no memory is set aside for either kind. A *window page* is the pages
of all the groups for one run of positions. It is given back once the window has passed it, and is
then still found by prefix, until it is evicted.
"""

from __future__ import annotations

from collections import Counter, abc
from dataclasses import replace
from itertools import chain
from typing import TypeVar

from deepinfer_core.engine.capacity import Capacity
from deepinfer_core.engine.kv_cache_manager import KVCacheManager
from deepinfer_core.engine.pages import PagePool
from deepinfer_core.engine.prefix import Hit, PrefixCache
from deepinfer_core.engine.sequence import SchedulerOutput, Sequence, WindowPage

T = TypeVar("T")

WINDOW = b"window"
"""Outside the device, this comes before the key of a window page."""


class SlidingWindowPrefixCache(PrefixCache):
    """A hit needs the window pages that the token after it sees."""

    def __init__(self, pool: PagePool, window_pool: PagePool, capacity: Capacity) -> None:
        super().__init__(pool, capacity)
        assert capacity.windows
        self._window_pool, self._first_page = window_pool, capacity.first_window_page
        self._groups = [str(group).encode() for group in range(len(capacity.windows.groups))]

    def find(self, sequence: Sequence) -> Hit | None:
        if (hit := super().find(sequence)) is None:
            return None
        keys = sequence.page_keys[: hit.num_pages]
        arrived = sequence.arrived or {}
        window = self._last_window(keys, lambda k: self._cached(k) or arrived.get(WINDOW + k))
        count = max(window, default=-1) + 1
        more = hit.arrived_pages[: max(0, count - len(hit.pages))]
        return replace(hit, pages=hit.pages[:count], arrived_pages=more, window=window)

    def companions(self, keys: list[bytes]) -> list[bytes]:
        return [WINDOW + key for key in keys]

    def entries_of_hit(self, keys: list[bytes], available: abc.Container[bytes]) -> list[bytes]:
        window = self._last_window(keys, lambda key: WINDOW + key in available or None)
        return keys[: max(window, default=-1) + 1] + [WINDOW + keys[index] for index in window]

    def locate(self, sequence: Sequence) -> tuple[dict[bytes, int], dict[bytes, WindowPage]]:
        """Of the window pages, those that it holds, or that a hit on all of it would need."""
        pages, _ = super().locate(sequence)
        # Such a hit may leave out the last page, to have a token to run.
        first = self._first_page((len(pages) - 1) * self._page_size)
        keys = list(pages)[min(first, sequence.window_start) if sequence.row else first :]
        return pages, {WINDOW + key: page for key in keys if (page := self._cached(key))}

    def share(self, sequence: Sequence, length: int) -> None:
        first = max(sequence.shared_pages, sequence.window_start)
        super().share(sequence, length)
        for index in range(first, sequence.shared_pages):
            self.share_window_page(sequence, index)

    def share_window_page(self, sequence: Sequence, index: int) -> None:
        pages = sequence.window_pages[index - sequence.window_start]
        for page, group in zip(pages, self._groups, strict=True):
            self._window_pool.share(page, sequence.page_keys[index] + group)

    def _cached(self, key: bytes) -> WindowPage | None:
        pages = self._window_pool.find([key + group for group in self._groups])
        return tuple(pages) if len(pages) == len(self._groups) else None

    def _last_window(
        self, keys: list[bytes], find: abc.Callable[[bytes], T | None]
    ) -> dict[int, T]:
        """Return, by index, the last run of window pages that is all that a hit needs."""
        found: dict[int, T] = {}
        end = len(keys)
        for index in reversed(range(len(keys))):
            if (page := find(keys[index])) is None:
                found, end = {}, index
                continue
            found[index] = page
            if index <= self._first_page(end * self._page_size):
                break
        return dict(reversed(found.items()))


class SlidingWindowManager(KVCacheManager):
    """A prompt takes its window pages a step ahead, so a long one never holds them all."""

    def __init__(self, capacity: Capacity, counts: Counter[str], *, prefix_caching: bool) -> None:
        super().__init__(capacity, counts, prefix_caching=False)
        assert capacity.windows
        self._groups = len(capacity.windows.groups)
        self._window_copies: list[tuple[WindowPage, WindowPage]] = []
        if not capacity.windows.beside_full_attention:
            # A sequence's own pages then hold nothing, and only carry the prefix cache's keys.
            windows = -(-capacity.max_length // capacity.windows.size)
            most = capacity.max_num_seqs * capacity.pages_for(capacity.max_length)
            self._chain = PagePool(min(capacity.num_pages * windows, most + capacity.num_pages))
        self._prefixes = None
        if prefix_caching:
            self._prefixes = SlidingWindowPrefixCache(self._chain, self.pool, capacity)
        self.prefixes = self._prefixes

    def pages_short(self, sequence: Sequence, hit: Hit) -> int:
        count, found = self._groups * len(self._first_window(sequence, hit)), _on_device(hit)
        if self._chain is not self.pool:
            return self.pool.shortfall(count, found) or super().pages_short(sequence, hit)
        count += self._capacity.pages_for(len(sequence.tokens))
        return self.pool.shortfall(count, found + hit.pages)

    def held_alone(self, sequence: Sequence) -> int:
        own = sequence.pages if self._chain is self.pool else []
        return self.pool.held_alone(chain(own, *sequence.window_pages))

    def allocate(self, sequence: Sequence, hit: Hit, output: SchedulerOutput) -> None:
        found, indices = _on_device(hit), self._first_window(sequence, hit)
        self.pool.acquire(len(found), found=found)  # First, lest they be evicted for the others.
        super().allocate(sequence, hit, output)
        sequence.window_start, sequence.window_pages = indices.start, []
        for index in indices:
            known = hit.window.get(index)
            page = self._append(sequence, known if isinstance(known, tuple) else None, output)
            if self._prefixes and isinstance(known, memoryview):
                output.arrived_window_pages.append((known, page))
                self._prefixes.share_window_page(sequence, index)

    def short_of_pages(
        self, decodes: list[Sequence], running: abc.Iterable[Sequence]
    ) -> list[tuple[Sequence, int]]:
        short = super().short_of_pages(decodes, running)
        for sequence in running:
            self._slide(sequence)
            if sequence.launched < sequence.prefill_end:
                reach = sequence.launched + self._capacity.max_num_batched_tokens
                short.append((sequence, min(reach, sequence.prefill_end)))
        return short

    def grow(self, sequence: Sequence, length: int, output: SchedulerOutput) -> bool:
        pages = self._capacity.pages_for(length)
        missing = max(0, pages - sequence.window_start - len(sequence.window_pages))
        own = max(0, pages - len(sequence.pages)) if self._chain is self.pool else 0
        if missing * self._groups + own > self.pool.free:
            return False
        for _ in range(missing):
            self._append(sequence, None, output)
        return super().grow(sequence, length, output)

    def copy_common_tokens(self, sequence: Sequence, leader: Sequence) -> int:
        index = sequence.launched // self._capacity.page_size
        if index < leader.window_start:
            return 0
        if common := super().copy_common_tokens(sequence, leader):
            source, target = (s.window_pages[index - s.window_start] for s in (leader, sequence))
            self._window_copies.append((source, target))
        return common

    def begin_step(self) -> SchedulerOutput:
        output = super().begin_step()
        output.window_copies, self._window_copies = self._window_copies, []
        return output

    def free(self, sequence: Sequence) -> None:
        self.pool.release(list(chain(*sequence.window_pages)))
        sequence.window_pages = []
        super().free(sequence)

    def _first_window(self, sequence: Sequence, hit: Hit) -> range:
        """Return the indices of the window pages that a sequence takes when it is admitted."""
        capacity = self._capacity
        start = hit.num_pages * capacity.page_size
        reach = min(start + capacity.max_num_batched_tokens, len(sequence.tokens))
        return range(capacity.first_window_page(start), capacity.pages_for(reach))

    def _append(
        self, sequence: Sequence, held: WindowPage | None, output: SchedulerOutput
    ) -> WindowPage:
        pages = held or tuple(self.pool.acquire(self._groups, found=[]))
        index, rows = sequence.window_start + len(sequence.window_pages), self._capacity.num_rows
        for table, page in enumerate(pages, 1):
            output.new_pages.append((table * rows + sequence.row, index, page))
        sequence.window_pages.append(pages)
        return pages

    def _slide(self, sequence: Sequence) -> None:
        # Drafts that were launched may yet be refused.
        certain = min(sequence.launched, len(sequence.tokens) - 1)
        while sequence.window_start < self._capacity.first_window_page(certain):
            # Another prompt may part from this one anywhere, but hardly within its output.
            in_output = sequence.window_start * self._capacity.page_size >= sequence.prompt_length
            self.pool.release(sequence.window_pages.pop(0), evict_first=in_output)
            sequence.window_start += 1
            self._counts["freed_window_pages"] += self._groups


def _on_device(hit: Hit) -> list[int]:
    return [page for pages in hit.window.values() if isinstance(pages, tuple) for page in pages]
