"""Captured graphs, made when a shape comes up."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from deepinfer_core.api import Platform

T = TypeVar("T")


def padded_size(size: int) -> int:
    """Round up to 1, 2, 4 or 8, then to a multiple of 8, and from 128 on by at most an eighth."""
    if size <= 8:
        return 1 << (size - 1).bit_length()
    step = max(8, 1 << ((size - 1).bit_length() - 4))
    return -(-size // step) * step


class Graphs:
    """Work runs directly the first time that its key is seen, and is captured the second time.

    The first run compiles whatever the shape needs, so start-up runs no dummy steps, and a shape
    that never recurs is never captured. Work that takes another graph's result as its input must
    have that graph's key in its own: by its second run, that result has its final address.
    """

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._graphs: dict[Hashable, Callable[[], Any] | None] = {}
        self.replays = 0

    def run(self, key: Hashable, work: Callable[[], T]) -> T:
        if key not in self._graphs:
            result = work()
            self._graphs[key] = None
            return result
        graph: Callable[[], T] = self._graphs[key] or self._platform.capture(work)
        self._graphs[key] = graph
        self.replays += 1
        return graph()

    def clear(self) -> None:
        self._graphs.clear()
