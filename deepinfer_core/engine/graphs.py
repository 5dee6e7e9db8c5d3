"""Captured graphs, made when a shape comes up."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from deepinfer_core.api import Platform

T = TypeVar("T")

# A graph serves contexts up to a power of two, and at least this long.
MIN_CONTEXT = 1024
# Beyond this many tokens, padding costs a step more than the host's launches do.
MAX_PADDED_PROMPTS = 2048


def padded_size(size: int) -> int:
    """Round up to 1, 2, 4 or 8, then to a multiple of 8, and from 128 on by at most an eighth."""
    if size <= 8:
        return 1 << (size - 1).bit_length()
    step = max(8, 1 << ((size - 1).bit_length() - 4))
    return -(-size // step) * step


def padded_prompts(tokens: int, budget: int) -> int | None:
    """Return the size of the graph for a step that reads prompts, if it should have one."""
    if tokens <= MAX_PADDED_PROMPTS:
        return min(padded_size(-(-tokens // 32) * 32), budget)
    return budget if tokens == budget else None


def padded_context(length: int, limit: int) -> int:
    return min(max(1 << (length - 1).bit_length(), MIN_CONTEXT), limit)


class Graphs:
    """Work runs directly the first time that its key is seen, and is captured the second time.

    The first run compiles whatever the shape needs, so start-up need not run it, and a shape
    that never recurs is never captured. Work that takes another graph's result as its input must
    have that graph's key in its own: by its second run, that result has its final address.
    """

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._graphs: dict[Hashable, Callable[[], Any] | None] = {}
        self.replays = 0
        self.misses = 0
        """How often work was run directly or captured."""

    def run(self, key: Hashable, work: Callable[[], T]) -> T:
        if graph := self._graphs.get(key):
            self.replays += 1
            replayed: T = graph()
            return replayed
        self.misses += 1
        if key not in self._graphs:
            result = work()
            self._graphs[key] = None
            return result
        self._graphs[key] = self._platform.capture(work)
        return self.run(key, work)

    def clear(self) -> None:
        self._graphs.clear()
