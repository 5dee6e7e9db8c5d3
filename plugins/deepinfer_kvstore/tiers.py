"""Several stores as one."""

from __future__ import annotations

from collections.abc import Sequence

from deepinfer_core.api import CacheStore, Entries


class Tiers(CacheStore):
    """Writes to all, and reads from the first that has an entry, which those before then keep."""

    def __init__(self, tiers: Sequence[CacheStore]) -> None:
        self._tiers = tiers

    def has(self, names: Sequence[str]) -> Sequence[bool]:
        # Every tier is asked, or a lower one would drop what a higher one is using the most.
        return [any(found) for found in zip(*(t.has(names) for t in self._tiers), strict=True)]

    def get(self, names: Sequence[str]) -> Entries:
        entries: dict[str, bytes] = {}
        for depth, tier in enumerate(self._tiers):
            if missing := [name for name in names if name not in entries]:
                entries.update(found := tier.get(missing))
                for higher in self._tiers[:depth]:
                    higher.put(found)
        return entries

    def put(self, entries: Entries) -> None:
        for tier in self._tiers:
            tier.put(entries)

    def close(self) -> None:
        for tier in self._tiers:
            tier.close()
