"""The points at which an engine must decide as its twins on other ranks do."""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import TypeVar

from torch import Tensor

T = TypeVar("T")


class Peers:
    """The ranks of a tensor group each run an engine, with the same requests and the same steps.

    So whatever depends on a clock, a thread or free memory goes through one of these methods, which
    all must call in the same order. This class is for an engine that has no peer.
    """

    rank, size = 0, 1

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, which is JSON data."""
        return [value]

    def first(self, value: T) -> T:
        """Return the first rank's value, which is JSON data or an array."""
        return value

    def first_on_device(self, tensor: Tensor) -> Tensor:
        """The same for a tensor. It does not wait, and may be captured."""
        return tensor

    def common(self, sets: Mapping[int, Set[bytes]]) -> Mapping[int, Set[bytes]]:
        """Return the sets that every rank has, each with the items that every rank has in it."""
        return sets
