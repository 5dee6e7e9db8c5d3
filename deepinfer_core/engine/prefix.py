"""The prefix cache: how much of a sequence has been computed before."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from deepinfer_core.engine.capacity import Capacity
from deepinfer_core.engine.pages import PagePool
from deepinfer_core.engine.sequence import Sequence, WindowPage


@dataclass(frozen=True)
class Hit:
    """All but `pages` and `arrived_pages` are for `snapshots.py` and `sliding_window.py`."""

    pages: list[int] = field(default_factory=list)
    snapshot_slot: int | None = None
    due_row: int | None = None
    """In place of a slot, a row that will have the state once this step has run."""
    snapshot_lengths: list[int] = field(default_factory=list)
    """Where the rest of the prefill should stop to leave snapshots."""
    replayed: range = range(0)
    """The positions to run again, in place of a snapshot."""
    arrived_pages: list[memoryview] = field(default_factory=list)
    """The hit goes on with these, from outside the device."""
    arrived_snapshot: memoryview | None = None
    window: Mapping[int, WindowPage | memoryview] = field(default_factory=dict)
    """By index, the window pages at its end, on the device or from outside."""

    @property
    def num_pages(self) -> int:
        return len(self.pages) + len(self.arrived_pages)


class PrefixCache:
    """Finds pages by a hash chain over everything up to their end."""

    def __init__(self, pool: PagePool, capacity: Capacity) -> None:
        self._pool = pool
        self._page_size = capacity.page_size
        self._replay = capacity.bounded_replay

    def find(self, sequence: Sequence) -> Hit | None:
        """Return the longest hit, or None if waiting one step would give a longer one."""
        if (arrived := sequence.arrived) is None:
            return None
        keys = self.usable_keys(sequence)
        pages = self._pool.find(keys)
        more = [arrived[key] for key in takewhile(arrived.__contains__, keys[len(pages) :])]
        return Hit(pages, arrived_pages=more)

    def usable_keys(self, sequence: Sequence) -> list[bytes]:
        """Return the keys of the pages that a hit may cover."""
        # At least one token has to run, to give logits.
        reach = (len(sequence.tokens) - 1) // self._page_size
        if self._replay:
            reach = max(0, sequence.prompt_length - self._replay.suffix) // self._page_size
        if sequence.scores_prompt:  # What a replay leaves is only near the true state.
            reach = 0 if self._replay else min(reach, sequence.scores_from // self._page_size)
        return self._keys(sequence, reach)[:reach]

    def companions(self, keys: list[bytes]) -> list[bytes]:
        """Return the keys, outside the device, of what a hit may need beside some pages."""
        return []

    def entries_of_hit(self, keys: list[bytes], available: Container[bytes]) -> list[bytes]:
        """Return all that a hit within an unbroken run of pages needs: those, and companions."""
        return keys

    def locate(self, sequence: Sequence) -> tuple[dict[bytes, int], dict[bytes, Any]]:
        """Return the pages and their companions that hold a sequence's beginning, by key."""
        keys = self._keys(sequence, len(sequence.tokens) // self._page_size)
        return dict(zip(keys, self._pool.find(keys), strict=False)), {}

    def share(self, sequence: Sequence, length: int) -> None:
        """Offer the full pages among the first `length` positions, whose work has been queued.

        The device works in order, so whoever finds them may run in this very step.
        """
        full = length // self._page_size
        if full <= sequence.shared_pages:
            return
        keys = self._keys(sequence, full)
        for index in range(sequence.shared_pages, full):
            self._pool.share(sequence.pages[index], keys[index])
        sequence.shared_pages = full

    def take_snapshots(self) -> list[tuple[int, int]]:
        """Return the rows to copy, and to which slots, before any more work is queued."""
        return []

    def _keys(self, sequence: Sequence, count: int) -> list[bytes]:
        """Return the keys of at least the first `count` pages."""
        keys, size = sequence.page_keys, self._page_size
        for start in range(len(keys) * size, count * size, size):
            digest = hashlib.sha256(keys[-1] if keys else _root_key(sequence.cache_salt))
            digest.update(sequence.tokens[start : start + size])
            for media in sequence.media:
                if start <= media.start < start + size:
                    digest.update(array("i", [media.start, media.length]).tobytes() + media.digest)
            keys.append(digest.digest())
        return keys


def _root_key(cache_salt: str) -> bytes:
    """What comes before a sequence's first page. Stored entries rely on the unsalted value."""
    return hashlib.sha256(b"salt" + cache_salt.encode()).digest() if cache_salt else bytes(32)
