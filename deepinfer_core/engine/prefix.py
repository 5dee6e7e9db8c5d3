"""The prefix cache: how much of a sequence has been computed before."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from deepinfer_core.api import BoundedReplay
from deepinfer_core.engine.pages import PagePool
from deepinfer_core.engine.sequence import Sequence, WindowPage

SNAPSHOT = b"snapshot"
"""Outside the device, this comes before the key of a snapshot."""


@dataclass(frozen=True)
class Hit:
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
    """Finds pages by a hash chain over everything up to their end.

    If the model has per-sequence state, pages alone are not enough to go on from. A hit then ends
    at a snapshot of that state, kept under the key of the page that ends there. One is taken at a
    prompt's last page boundary, at the last boundary that an output reaches, and where a prompt
    leaves a prefix that has been seen before. Most are never used, so those that have been are
    evicted last, as long as they hold at most half of the slots.
    """

    def __init__(
        self,
        pool: PagePool,
        page_size: int,
        snapshot_slots: Iterable[int],
        replay: BoundedReplay | None = None,
    ) -> None:
        self._pool = pool
        self._page_size = page_size
        self._replay = replay
        self._spare_slots = list(snapshot_slots)
        self._needs_snapshots = bool(self._spare_slots)
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()
        self._reused: OrderedDict[bytes, None] = OrderedDict()
        self._max_reused = len(self._spare_slots) // 2
        self._due: dict[bytes, int] = {}
        self._on_the_way: set[bytes] = set()
        """The next page of each prompt that this step stops, and that has a snapshot to come."""

    def find(self, sequence: Sequence) -> Hit | None:
        """Return the longest hit, or None if waiting one step would give a longer one."""
        if (arrived := sequence.arrived) is None:
            return None
        keys = self.usable_keys(sequence)
        pages = self._pool.find(keys)
        more = [arrived[key] for key in takewhile(arrived.__contains__, keys[len(pages) :])]
        if not self._needs_snapshots:
            return Hit(pages, arrived_pages=more)

        usable = found = len(pages) + len(more)
        while usable and (key := keys[usable - 1]) not in self._snapshots:
            if SNAPSHOT + key in arrived or key in self._due:
                break
            usable -= 1
        if usable < len(keys) and keys[usable] in self._on_the_way:
            return None
        stops = [count * self._page_size for count in sorted({found, len(keys)}) if count > usable]
        end = found * self._page_size
        if self._replay and end - self._replay.lead > usable * self._page_size:
            later = [stop for stop in stops if stop > end]
            replayed = range(end - self._replay.lead, end)
            return Hit(pages, snapshot_lengths=later, replayed=replayed, arrived_pages=more)
        if not usable:
            return Hit(snapshot_lengths=stops)
        more = more[: max(0, usable - len(pages))]
        hit = Hit(pages[:usable], snapshot_lengths=stops, arrived_pages=more)
        if key not in self._snapshots and SNAPSHOT + key in arrived:
            return replace(hit, arrived_snapshot=arrived[SNAPSHOT + key])
        self._note_use(key)
        if key not in self._snapshots:
            return replace(hit, due_row=self._due[key])
        self._snapshots.move_to_end(key)
        return replace(hit, snapshot_slot=self._snapshots[key])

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
        return [SNAPSHOT + key for key in keys] if self._needs_snapshots else []

    def entries_of_hit(self, keys: list[bytes], available: Container[bytes]) -> list[bytes]:
        """Return all that a hit within an unbroken run of pages needs: those, and a snapshot."""
        return keys + [key for key in self.companions(keys) if key in available][-1:]

    def locate(self, sequence: Sequence) -> tuple[dict[bytes, int], dict[bytes, Any]]:
        """Return the pages and the snapshot slots that hold a sequence's beginning, by key."""
        keys = self._keys(sequence, len(sequence.tokens) // self._page_size)
        pages = dict(zip(keys, self._pool.find(keys), strict=False))
        slots = {SNAPSHOT + key: self._snapshots[key] for key in pages if key in self._snapshots}
        return pages, slots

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

        boundary = full * self._page_size
        in_output = self._needs_snapshots and length >= sequence.prefill_end
        if in_output and boundary >= sequence.prefill_end:
            # Nobody knows yet which boundary will be the output's last.
            if boundary - self._page_size >= sequence.prefill_end:
                self._drop_snapshot(keys[full - 2])
            self._due[keys[full - 1]] = sequence.row
        elif length in sequence.snapshot_lengths:
            self._due[keys[full - 1]] = sequence.row
            if length < sequence.snapshot_lengths[-1]:
                self._on_the_way.add(keys[full])

    def take_snapshots(self) -> list[tuple[int, int]]:
        """Return the rows to copy, and to which slots, before any more work is queued."""
        row_of_slot = {}
        for key, row in self._due.items():
            if key not in self._snapshots:
                if not self._spare_slots:
                    self._drop_snapshot(next(k for k in self._snapshots if k not in self._reused))
                self._snapshots[key] = slot = self._spare_slots.pop()
                row_of_slot[slot] = row
        self._due.clear()
        self._on_the_way.clear()
        return [(row, slot) for slot, row in row_of_slot.items()]

    def _note_use(self, key: bytes) -> None:
        self._reused[key] = None
        self._reused.move_to_end(key)
        if len(self._reused) > self._max_reused:
            self._reused.popitem(last=False)

    def _drop_snapshot(self, key: bytes) -> None:
        if key in self._snapshots:
            self._spare_slots.append(self._snapshots.pop(key))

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
