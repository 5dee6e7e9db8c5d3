"""State outside the device: entries, and the stores that keep them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

Entries = Mapping[str, bytes]
"""Pages, snapshots and media vectors, each under a name of 64 hexadecimal digits.

A name stands for the content, the weights and the numerics. An entry carries a version and a
checksum, and an engine takes one that it cannot use for a miss.
"""


class CacheStore(ABC):
    """Keeps entries, and may lose any at any time. Several threads call it, never the step's.

    An exception is logged and counts as a miss.
    """

    @abstractmethod
    def has(self, names: Sequence[str]) -> Sequence[bool]:
        """Say which are there. To be asked for counts as a use."""

    @abstractmethod
    def get(self, names: Sequence[str]) -> Entries:
        """Return those that are there."""

    @abstractmethod
    def put(self, entries: Entries) -> None:
        """Add entries, replacing any of the same name. Each is useless without those before it."""

    def close(self) -> None:  # noqa: B027
        """Called once, after the last save."""
