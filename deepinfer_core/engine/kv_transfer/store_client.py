"""A cache store as one engine sees it: by prefix keys, and without exceptions."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping

from deepinfer_core.api import CacheStore, Entries

logger = logging.getLogger("deepinfer")

MAX_KNOWN_KEYS = 1 << 18


class StoreClient:
    """A store that fails only costs work, so a failure is logged and counts as a miss."""

    def __init__(self, store: CacheStore) -> None:
        self.known_keys: set[bytes] = set()
        """What the store is believed to hold, and is not saved again. Only the step uses it."""
        self._store = store
        self._reported: set[type] = set()

    def has(self, names: Mapping[bytes, str]) -> dict[bytes, bool]:
        """Say for each key whether the entry of that name is there. Empty if the store fails."""
        try:
            return dict(zip(names, self._store.has([*names.values()]), strict=True))
        except Exception as error:
            self.report(error)
            return {}

    def get(self, names: list[str]) -> Entries:
        try:
            return self._store.get(names)
        except Exception as error:
            self.report(error)
            return {}

    def put(self, collect: Callable[[], Entries]) -> int:
        """Return how many entries were saved."""
        try:
            self._store.put(entries := collect())
        except Exception as error:
            self.report(error)
            return 0
        return len(entries)

    def learn(self, present: Iterable[bytes], absent: Iterable[bytes] = ()) -> None:
        if len(self.known_keys) > MAX_KNOWN_KEYS:
            self.known_keys.clear()
        self.known_keys.update(present)
        self.known_keys.difference_update(absent)

    def report(self, error: Exception) -> None:
        """Each kind of failure is logged once: a store that is down fails for every request."""
        if type(error) not in self._reported:
            self._reported.add(type(error))
            logger.warning("the cache store failed, and its entries are recomputed: %r", error)

    def close(self) -> None:
        self._store.close()
