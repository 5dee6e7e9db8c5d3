"""The hooks."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from pydantic import Field

from deepinfer_core.api import CacheStore, Offer, Options, Settings, hookimpl
from deepinfer_kvstore.directory import DirectoryStore
from deepinfer_kvstore.memory import MemoryStore
from deepinfer_kvstore.tiers import Tiers

GB = 10**9


class MemoryOptions(Options):
    max_gb: float = Field(gt=0)


class DirectoryOptions(Options):
    path: Path
    max_gb: float = Field(100, gt=0)
    ttl_hours: float = Field(72, gt=0)
    """An entry that nobody has used for this long is removed."""


class KvstoreOptions(Options):
    """Each table that is given is a tier. They are asked in this order."""

    memory: MemoryOptions | None = None
    directory: DirectoryOptions | None = None


@hookimpl
def deepinfer_options() -> type[Options]:
    return KvstoreOptions


@hookimpl
def deepinfer_cache_store(settings: Settings) -> Iterator[Offer[CacheStore]]:
    options = settings.plugins.options("kvstore", KvstoreOptions)
    if names := [name for name, table in options if table]:
        yield Offer("+".join(names), lambda: Tiers(list(_open(options))))


def _open(options: KvstoreOptions) -> Iterator[CacheStore]:
    if options.memory:
        yield MemoryStore(int(options.memory.max_gb * GB))
    if table := options.directory:
        yield DirectoryStore(
            table.path.expanduser(), int(table.max_gb * GB), table.ttl_hours * 3600
        )
