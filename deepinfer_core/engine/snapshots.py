"""The books of a prefix cache for a model that also has per-sequence state.

Pages alone are then not enough to go on from. A hit ends at a *snapshot* of that state, which is
kept under the key of the page that ends there.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Container
from dataclasses import replace

from deepinfer_core.engine.capacity import Capacity
from deepinfer_core.engine.kv_cache_manager import KVCacheManager
from deepinfer_core.engine.pages import PagePool
from deepinfer_core.engine.prefix import Hit, PrefixCache
from deepinfer_core.engine.sequence import SchedulerOutput, Sequence

SNAPSHOT = b"snapshot"
"""Outside the device, this comes before the key of a snapshot."""


class SnapshotPrefixCache(PrefixCache):
    """A snapshot is taken at a prompt's last page boundary, at the last boundary that an output
    reaches, and where a prompt leaves a prefix that has been seen before. Most are never used, so
    those that have been are evicted last, as long as they hold at most half of the slots.
    """

    def __init__(self, pool: PagePool, capacity: Capacity) -> None:
        super().__init__(pool, capacity)
        self._spare_slots = list(capacity.snapshot_slots)
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()
        self._reused: OrderedDict[bytes, None] = OrderedDict()
        self._max_reused = len(self._spare_slots) // 2
        self._due: dict[bytes, int] = {}
        self._on_the_way: set[bytes] = set()
        """The next page of each prompt that this step stops, and that has a snapshot to come."""

    def find(self, sequence: Sequence) -> Hit | None:
        if (hit := super().find(sequence)) is None:
            return None
        keys, arrived = self.usable_keys(sequence), sequence.arrived or {}
        pages, more = hit.pages, hit.arrived_pages
        usable = found = hit.num_pages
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
            return replace(hit, snapshot_lengths=later, replayed=replayed)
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

    def companions(self, keys: list[bytes]) -> list[bytes]:
        return [SNAPSHOT + key for key in keys]

    def entries_of_hit(self, keys: list[bytes], available: Container[bytes]) -> list[bytes]:
        return keys + [key for key in self.companions(keys) if key in available][-1:]

    def locate(self, sequence: Sequence) -> tuple[dict[bytes, int], dict[bytes, int]]:
        pages, _ = super().locate(sequence)
        slots = {SNAPSHOT + key: self._snapshots[key] for key in pages if key in self._snapshots}
        return pages, slots

    def share(self, sequence: Sequence, length: int) -> None:
        full, keys = length // self._page_size, sequence.page_keys
        if full <= sequence.shared_pages:
            return
        super().share(sequence, length)
        boundary = full * self._page_size
        if boundary >= sequence.prefill_end:
            # Nobody knows yet which boundary will be the output's last.
            if boundary - self._page_size >= sequence.prefill_end:
                self._drop_snapshot(keys[full - 2])
            self._due[keys[full - 1]] = sequence.row
        elif length in sequence.snapshot_lengths:
            self._due[keys[full - 1]] = sequence.row
            if length < sequence.snapshot_lengths[-1]:
                self._on_the_way.add(keys[full])

    def take_snapshots(self) -> list[tuple[int, int]]:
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


class SnapshotManager(KVCacheManager):
    def __init__(self, capacity: Capacity, counts: Counter[str], *, prefix_caching: bool) -> None:
        super().__init__(capacity, counts, prefix_caching=False)
        self.prefixes = SnapshotPrefixCache(self.pool, capacity) if prefix_caching else None
        self._row_copies: dict[int, int] = {}
        """The row from which each row will get its per-sequence state."""

    def allocate(self, sequence: Sequence, hit: Hit, output: SchedulerOutput) -> None:
        super().allocate(sequence, hit, output)
        row = sequence.row
        if hit.snapshot_slot is not None:
            output.restores.append((hit.snapshot_slot, row))
        if hit.due_row is not None:
            self._row_copies[row] = hit.due_row
        if hit.arrived_snapshot is not None:
            output.arrived_rows.append((hit.arrived_snapshot, row))
        restored = hit.snapshot_slot or hit.due_row or hit.arrived_snapshot
        self._counts["restored_snapshots"] += bool(restored)

    def copy_common_tokens(self, sequence: Sequence, leader: Sequence) -> int:
        return 0  # Per-sequence state exists only at snapshots.

    def awaits_state(self, sequence: Sequence) -> bool:
        return sequence.row in self._row_copies

    def begin_step(self) -> SchedulerOutput:
        output = super().begin_step()
        output.saves = [(source, row) for row, source in self._row_copies.items()]
        self._row_copies.clear()
        output.saves += self.prefixes.take_snapshots() if self.prefixes else []
        return output
