"""The limits of an engine whose experts stream: a step then takes about as long at any size."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

from deepinfer_core.api import Settings
from deepinfer_core.engine.capacity import Capacity
from deepinfer_core.engine.device.coordinator import Coordinator

# Where memory is short of these, the two keep their ratio.
MAX_SEQUENCES, MAX_TOKENS = 9216, 131_072
# With more, the host queues a step sooner than the link delivers it, and a graph only takes memory.
MAX_GRAPH_SEQUENCES = 256
SNAPSHOTS_PER_SEQUENCE, MIN_SNAPSHOTS = 0.25, 16
TOKENS_PER_SEQUENCE = 2048
# The scratch may take the first share of the room even where the pages would take all. It takes
# more than the second only once every sequence has pages for its whole context.
LEAST_SCRATCH, MOST_SCRATCH = 0.1, 0.5
# A step that has grown by less is not measured again, since that takes seconds.
MEASURED_GROWTH = 1.25


@dataclass(frozen=True)
class LargeSteps:
    """Raises the limits that the user left open, for as long as measured steps leave room.

    No cost grows faster than the limit that causes it, so each larger step is sure to fit.
    """

    settings: Settings
    coordinator: Coordinator
    required_pages: Callable[[Capacity], int]
    page_bytes: int
    fixed_bytes: Callable[[Capacity], int]
    step_bytes: Callable[[Capacity], int]

    def grow(self, usual: Capacity, scratch: int, room: float) -> tuple[Capacity, int, int]:
        """Return the limits, and the scratch of eager steps and of graphs, which only decode.

        `scratch` is that of the `usual` limits. `room` is for the cache, the sequences' own state
        and all scratch.
        """
        seqs = min(usual.max_num_seqs, MAX_GRAPH_SEQUENCES)
        rows = min(seqs * (1 + usual.max_drafts), usual.max_num_batched_tokens)
        graphs = self.step_bytes(replace(usual, max_num_seqs=seqs, max_num_batched_tokens=rows))
        # A smaller step would be hardly any shorter.
        measured = replace(usual, max_graph_seqs=seqs, paces_streams=False)
        while True:
            capacity = self._largest(measured, scratch, room - graphs)
            if (growth := _growth(measured, capacity)) < MEASURED_GROWTH:
                return capacity, math.ceil(growth * scratch), graphs
            measured, scratch = capacity, self.step_bytes(capacity)

    def _largest(self, measured: Capacity, scratch: int, room: float) -> Capacity:
        def holds_sequences(seqs: int) -> bool:
            larger = self._with_sequences(measured, seqs)
            return self._held(larger) + scratch * _growth(measured, larger) <= room

        def holds_tokens(tokens: int) -> bool:
            larger = replace(capacity, max_num_batched_tokens=tokens)
            needed = scratch * _growth(measured, larger) + self._window_bytes(larger)
            return needed <= self._scratch_room(capacity, room)

        given_tokens, seqs = self.settings.max_num_batched_tokens, measured.max_num_seqs
        if not self.settings.max_num_seqs:
            most = min(MAX_SEQUENCES, given_tokens or MAX_SEQUENCES)
            seqs = self._most(seqs, most, 64, holds_sequences)
        capacity = self._with_sequences(measured, seqs)
        if given_tokens:
            return capacity
        tokens = self._most(capacity.max_num_batched_tokens, MAX_TOKENS, 256, holds_tokens)
        return replace(capacity, max_num_batched_tokens=tokens)

    def _scratch_room(self, capacity: Capacity, room: float) -> float:
        lengths = 0, TOKENS_PER_SEQUENCE, capacity.max_model_len
        empty, typical, full = (room - self._held(capacity, tokens) for tokens in lengths)
        least, most = min(LEAST_SCRATCH * room, empty), max(MOST_SCRATCH * room, full)
        return max(least, min(typical, most))

    def _most(self, least: int, most: int, unit: int, fits: Callable[[int], bool]) -> int:
        """Return the largest multiple of `unit` that fits on every rank, or else `least`."""
        sizes = range(least // unit * unit + unit, most + 1, unit)
        fitting = bisect_left(sizes, True, key=lambda size: not fits(size))
        return -self.coordinator.most(-(sizes[fitting - 1] if fitting else least))[0]

    def _with_sequences(self, capacity: Capacity, seqs: int) -> Capacity:
        tokens = capacity.max_num_batched_tokens
        if seqs > capacity.max_num_seqs:
            tokens = max(tokens, seqs * MAX_TOKENS // MAX_SEQUENCES)
        each = min(SNAPSHOTS_PER_SEQUENCE, capacity.num_snapshots / capacity.max_num_seqs)
        return replace(
            capacity,
            max_num_seqs=seqs,
            max_num_batched_tokens=self.settings.max_num_batched_tokens or tokens,
            num_snapshots=max(int(each * seqs), min(capacity.num_snapshots, MIN_SNAPSHOTS)),
        )

    def _window_bytes(self, capacity: Capacity) -> int:
        """A prompt holds the window pages of a whole step, so they grow as its scratch does."""
        groups = len(capacity.windows.groups) if capacity.windows else 0
        return groups * capacity.pages_for(capacity.max_num_batched_tokens) * self.page_bytes

    def _held(self, capacity: Capacity, tokens: int = TOKENS_PER_SEQUENCE) -> int:
        """Return the bytes of the sequences' own state, with pages for so many tokens each."""
        each = 0 if self.settings.kv_cache_tokens else min(tokens, capacity.max_model_len)
        useful = capacity.max_num_seqs * capacity.most_pages_held(each)
        pages = max(useful, self.required_pages(capacity))
        return self.fixed_bytes(capacity) + pages * self.page_bytes


def _growth(old: Capacity, new: Capacity) -> float:
    tokens = new.max_num_batched_tokens / old.max_num_batched_tokens
    return max(tokens, new.max_num_seqs / old.max_num_seqs)
