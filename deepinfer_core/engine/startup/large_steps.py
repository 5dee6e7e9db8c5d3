"""The limits of an engine whose experts stream: a step then takes about as long at any size."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from deepinfer_core.api import Settings
from deepinfer_core.engine.capacity import Capacity
from deepinfer_core.engine.device.coordinator import Coordinator

MAX_SEQUENCES, MAX_TOKENS = 8192, 49_152
SNAPSHOTS_PER_SEQUENCE, MIN_SNAPSHOTS = 0.25, 16
TOKENS_PER_SEQUENCE = 2048
# The sequences may take this share of the room, with their pages and their scratch. Larger steps of
# prompts may take the rest.
SEQUENCE_SHARE = 0.85
# A smaller gain is not worth another measured step.
LEAST_GROWTH = 1.1


@dataclass(frozen=True)
class LargeSteps:
    """Raises the limits that the user left open, for as long as measured steps leave room.

    No cost grows faster than the limit that causes it, so each larger step is sure to fit.
    """

    settings: Settings
    coordinator: Coordinator
    room: float
    """For the cache, the sequences' own state and all scratch."""
    required_pages: Callable[[Capacity], int]
    page_bytes: int
    fixed_bytes: Callable[[Capacity], int]
    step_bytes: Callable[[Capacity], int]

    def grow(self, usual: Capacity, scratch: int) -> tuple[Capacity, int, int]:
        """Return the limits, and the scratch of eager steps and of graphs, which only decode.

        `scratch` is that of the `usual` limits.
        """
        settings, capacity = self.settings, self._with_sequences(usual, usual.max_num_seqs)
        same = capacity.max_num_batched_tokens == usual.max_num_batched_tokens
        eager, graphs = scratch if same else self.step_bytes(capacity), self._decode_bytes(capacity)
        most = min(MAX_SEQUENCES, settings.max_num_batched_tokens or MAX_SEQUENCES)
        while not settings.max_num_seqs:
            share = (self._held(capacity) + eager + graphs) / max(SEQUENCE_SHARE * self.room, 1)
            if not (seqs := self._larger(capacity.max_num_seqs, share, most, unit=64)):
                break
            capacity = self._with_sequences(capacity, seqs)
            eager, graphs = self.step_bytes(capacity), self._decode_bytes(capacity)
        while not settings.max_num_batched_tokens:
            spare, most_spare = (
                self.room - self._held(capacity, n) - graphs for n in (TOKENS_PER_SEQUENCE, 0)
            )
            # Where the pages would take all, the scratch still gets a tenth.
            allowed = max(spare, min(self.room / 10, most_spare), 1)
            # The step that is measured gives equally many tokens to each sequence.
            unit = capacity.max_num_seqs * -(-1024 // capacity.max_num_seqs)
            share = (eager + self._window_bytes(capacity)) / allowed
            tokens = self._larger(capacity.max_num_batched_tokens, share, MAX_TOKENS, unit)
            if not tokens:
                break
            capacity = replace(capacity, max_num_batched_tokens=tokens)
            eager = self.step_bytes(capacity)
        return capacity, eager, graphs

    def _larger(self, limit: int, share: float, most: int, unit: int) -> int | None:
        """Scale a limit that now takes this share of its room. All ranks get one answer."""
        scaled = int(limit / max(share, limit / most)) // unit * unit
        agreed = -self.coordinator.most(-scaled)[0]
        return agreed if agreed >= LEAST_GROWTH * limit else None

    def _with_sequences(self, capacity: Capacity, seqs: int) -> Capacity:
        """Every sequence gets room in a step for all its drafts."""
        wanted = max(capacity.max_num_batched_tokens, seqs * (1 + capacity.max_drafts))
        each = min(SNAPSHOTS_PER_SEQUENCE, capacity.num_snapshots / capacity.max_num_seqs)
        return replace(
            capacity,
            max_num_seqs=seqs,
            max_num_batched_tokens=self.settings.max_num_batched_tokens or wanted,
            num_snapshots=max(int(each * seqs), min(capacity.num_snapshots, MIN_SNAPSHOTS)),
            paces_streams=False,  # A smaller step would be hardly any shorter.
        )

    def _decode_bytes(self, capacity: Capacity) -> int:
        rows = capacity.max_num_seqs * (1 + capacity.max_drafts)
        tokens = min(rows, capacity.max_num_batched_tokens)
        return self.step_bytes(replace(capacity, max_num_batched_tokens=tokens))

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
