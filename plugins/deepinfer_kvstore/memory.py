"""Entries in this process's memory."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Sequence

from deepinfer_core.api import CacheStore, Entries


class MemoryStore(CacheStore):
    """Drops the least recently used, and of a prompt its end first."""

    def __init__(self, max_bytes: int) -> None:
        self._room = max_bytes
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def has(self, names: Sequence[str]) -> Sequence[bool]:
        with self._lock:
            for name in filter(self._entries.__contains__, reversed(names)):
                self._entries.move_to_end(name)
            return [name in self._entries for name in names]

    def get(self, names: Sequence[str]) -> Entries:
        with self._lock:
            return {name: self._entries[name] for name in names if name in self._entries}

    def put(self, entries: Entries) -> None:
        with self._lock:
            for name, entry in reversed([*entries.items()]):
                self._room += len(self._entries.pop(name, b"")) - len(entry)
                self._entries[name] = entry
            while self._room < 0:
                self._room += len(self._entries.popitem(last=False)[1])

    def close(self) -> None:
        with self._lock:
            self._entries.clear()
