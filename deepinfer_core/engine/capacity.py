"""How much an engine holds at once."""

from __future__ import annotations

from dataclasses import dataclass

from deepinfer_core.api import BoundedReplay


@dataclass(frozen=True)
class Capacity:
    max_num_seqs: int
    max_num_batched_tokens: int
    """At least `max_num_seqs`, so that every running sequence can decode in every step."""
    max_model_len: int
    page_size: int
    num_pages: int
    num_snapshots: int = 0
    max_drafts: int = 0
    lookahead: int = 0
    """See `Drafter`."""
    bounded_replay: BoundedReplay | None = None
    paces_streams: bool = False
    """Steps stay short while a stream decodes. Off if the user has chosen their size."""

    @property
    def max_length(self) -> int:
        """The longest that a sequence can grow. Its last token takes no place in the cache."""
        return min(self.max_model_len, self.num_pages * self.page_size + 1)

    @property
    def num_rows(self) -> int:
        """Row 0 belongs to padding."""
        return 1 + self.max_num_seqs

    @property
    def snapshot_slots(self) -> range:
        return range(self.num_rows, self.num_rows + self.num_snapshots)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
