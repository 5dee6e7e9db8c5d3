"""Entries in Mooncake: memory that many machines pool, under one master that also evicts."""

from __future__ import annotations

import socket
from collections.abc import Iterator, Sequence

from deepinfer_core.api import CacheStore, Entries, StartupError

PREFIX = "deepinfer/"
CONNECT_SECONDS = 5
# Each batch passes through the buffer, and several threads may have one there.
BUFFER_BYTES = 512 << 20
BATCH_ENTRIES = 16


class MooncakeStore(CacheStore):
    def __init__(
        self, *, master: str, host: str, lent_bytes: int, protocol: str, rdma_devices: str
    ) -> None:
        try:
            from mooncake.store import MooncakeDistributedStore
        except ImportError as error:
            raise StartupError(
                f"Mooncake needs the package mooncake-transfer-engine and libibverbs: {error}"
            ) from None
        name, _, port = master.rpartition(":")
        try:
            # The client itself would go on trying for minutes.
            socket.create_connection((name.strip("[]"), int(port)), CONNECT_SECONDS).close()
        except OSError as error:
            raise StartupError(f"cannot reach Mooncake's master at {master}: {error}") from None
        self._client = MooncakeDistributedStore()
        if status := self._client.setup(
            host, "P2PHANDSHAKE", lent_bytes, BUFFER_BYTES, protocol, rdma_devices, master
        ):
            raise StartupError(f"Mooncake's client could not start: error {status}")

    def has(self, names: Sequence[str]) -> Sequence[bool]:
        return [status == 1 for status in self._client.batch_is_exist(_keys(names))]

    def get(self, names: Sequence[str]) -> Entries:
        return {
            name: entry
            for batch in _batches(names)
            for name, entry in zip(batch, self._client.get_batch(_keys(batch)), strict=False)
            if entry
        }

    def put(self, entries: Entries) -> None:
        statuses = {
            self._client.upsert_batch(_keys(batch), [entries[name] for name in batch])
            for batch in _batches([*entries])
        }
        if errors := statuses - {0}:
            raise OSError(f"Mooncake did not take some entries: error {min(errors)}")

    def close(self) -> None:
        self._client.close()


def _keys(names: Sequence[str]) -> list[str]:
    return [PREFIX + name for name in names]


def _batches(names: Sequence[str]) -> Iterator[Sequence[str]]:
    return (names[at : at + BATCH_ENTRIES] for at in range(0, len(names), BATCH_ENTRIES))
