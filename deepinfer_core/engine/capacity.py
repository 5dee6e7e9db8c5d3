"""How much an engine holds at once."""

from __future__ import annotations

from dataclasses import dataclass

from deepinfer_core.api import BoundedReplay


@dataclass(frozen=True)
class WindowLayout:
    """How the state that is freed behind a sliding window shares the pages with the rest."""

    size: int
    """The longest window, in tokens."""
    groups: tuple[tuple[str, ...], ...]
    """The names of the state that shares a page. Each group has a page table of its own."""
    page_bytes: int
    beside_full_attention: bool
    """There is other paged state, which takes a page by itself."""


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
    windows: WindowLayout | None = None
    paces_streams: bool = False
    """Steps stay short while a stream decodes. Off if the user has chosen their size."""
    max_graph_seqs: int | None = None
    """A step with more sequences runs without graphs."""

    @property
    def max_length(self) -> int:
        """The longest that a sequence can grow. Its last token takes no place in the cache."""
        return min(self.max_model_len, self.max_cached_tokens + 1)

    @property
    def max_cached_tokens(self) -> int:
        """The most tokens of one sequence that the KV cache has room for."""
        if not self.windows or self.num_pages < self.num_tables * self._most_window_pages:
            return self.kv_cache_tokens
        if not self.windows.beside_full_attention:
            return self.max_model_len
        spare = self.num_pages - len(self.windows.groups) * self._most_window_pages
        return spare * self.page_size

    @property
    def kv_cache_tokens(self) -> int:
        """How many tokens the KV cache holds, if none lies behind a window."""
        return self.num_pages // self.num_tables * self.page_size

    @property
    def num_tables(self) -> int:
        """How many pages a token has a part of, until a window has passed it."""
        return len(self.windows.groups) + self.windows.beside_full_attention if self.windows else 1

    @property
    def num_rows(self) -> int:
        """Row 0 belongs to padding."""
        return 1 + self.max_num_seqs

    @property
    def snapshot_slots(self) -> range:
        return range(self.num_rows, self.num_rows + self.num_snapshots)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def most_pages_held(self, tokens: int) -> int:
        """Return the most pages, of all tables, that a sequence of so many tokens holds at once."""
        pages, groups = self.pages_for(tokens), len(self.windows.groups) if self.windows else 0
        return self.num_tables * pages - groups * max(0, pages - self._most_window_pages)

    def first_window_page(self, position: int) -> int:
        """Return the index of the first window page that a token at some position may see."""
        assert self.windows
        return max(0, position - self.windows.size) // self.page_size

    @property
    def _most_window_pages(self) -> int:
        """A window and a step, which may begin anywhere in a page, with drafts still in doubt."""
        ahead = self.max_num_batched_tokens + 2 * (1 + self.max_drafts)
        return 1 + self.pages_for((self.windows.size if self.windows else 0) + ahead)
