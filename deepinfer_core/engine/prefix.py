"""The prefix cache: how much of a sequence has been computed before."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import takewhile

from deepinfer_core.api import BoundedReplay
from deepinfer_core.engine.pages import PagePool
from deepinfer_core.engine.sequence import Sequence

SNAPSHOT = b"snapshot"
"""Outside the device, this comes before the key of a snapshot."""


@dataclass(frozen=True)
class Hit:
    pages: list[int] = field(default_factory=list)
    snapshot_slot: int | None = None
    snapshot_lengths: list[int] = field(default_factory=list)
    """Where the rest of the prefill should stop to leave snapshots."""
    replayed: range = range(0)
    """The positions to run again, in place of a snapshot."""
    arrived_pages: list[memoryview] = field(default_factory=list)
    """The hit goes on with these, from outside the device."""
    arrived_snapshot: memoryview | None = None


class PrefixCache:
    """Finds pages by a hash chain over everything up to their end.

    If the model has per-sequence state, pages alone are not enough to go on from. A hit then ends
    at a snapshot of that state, kept under the key of the page that ends there. One is taken at a
    prompt's last page boundary, at the last boundary that an output reaches, and where a prompt
    leaves a prefix that has been seen before.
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
        self._due: dict[bytes, int] = {}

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
            if SNAPSHOT + key in arrived:
                break
            if key in self._due:
                return None
            usable -= 1
        stops = [count * self._page_size for count in sorted({found, len(keys)}) if count > usable]
        end = found * self._page_size
        if self._replay and end - self._replay.lead > usable * self._page_size:
            later = [stop for stop in stops if stop > end]
            return Hit(pages, None, later, range(end - self._replay.lead, end), more)
        if not usable:
            return Hit(snapshot_lengths=stops)
        hit = Hit(pages[:usable], None, stops, arrived_pages=more[: max(0, usable - len(pages))])
        if key not in self._snapshots:
            return replace(hit, arrived_snapshot=arrived[SNAPSHOT + key])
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

    def locate(self, sequence: Sequence) -> tuple[dict[bytes, int], dict[bytes, int]]:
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

    def take_snapshots(self) -> list[tuple[int, int]]:
        """Return the rows to copy, and to which slots, before any more work is queued."""
        row_of_slot = {}
        for key, row in self._due.items():
            if key not in self._snapshots:
                if not self._spare_slots:
                    self._drop_snapshot(next(iter(self._snapshots)))
                self._snapshots[key] = slot = self._spare_slots.pop()
                row_of_slot[slot] = row
        self._due.clear()
        return [(row, slot) for slot, row in row_of_slot.items()]

    def _drop_snapshot(self, key: bytes) -> None:
        if key in self._snapshots:
            self._spare_slots.append(self._snapshots.pop(key))

    def _keys(self, sequence: Sequence, count: int) -> list[bytes]:
        """Return the keys of at least the first `count` pages."""
        keys, size = sequence.page_keys, self._page_size
        for start in range(len(keys) * size, count * size, size):
            digest = hashlib.sha256(keys[-1] if keys else _root_key(sequence.cache_salt))
            digest.update(array("i", sequence.tokens[start : start + size]))
            for media in sequence.media:
                if start <= media.start < start + size:
                    digest.update(array("i", [media.start, media.length]).tobytes() + media.digest)
            keys.append(digest.digest())
        return keys


def _root_key(cache_salt: str) -> bytes:
    """What comes before a sequence's first page. Stored entries rely on the unsalted value."""
    return hashlib.sha256(b"salt" + cache_salt.encode()).digest() if cache_salt else bytes(32)
