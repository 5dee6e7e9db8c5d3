"""The hooks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Literal

from pydantic import Field

from deepinfer_core.api import CacheStore, Offer, Options, Settings, hookimpl
from deepinfer_kvstore.directory import DirectoryStore
from deepinfer_kvstore.memory import MemoryStore
from deepinfer_kvstore.mooncake import MooncakeStore
from deepinfer_kvstore.tiers import Tiers

GB = 10**9
MAX_GB = MAX_HOURS = 10**9


class MemoryOptions(Options):
    max_gb: float = Field(gt=0, le=MAX_GB)


class DirectoryOptions(Options):
    path: Path
    max_gb: float = Field(100, gt=0, le=MAX_GB)
    ttl_hours: float = Field(72, gt=0, le=MAX_HOURS)
    """An entry that nobody has used for this long is removed."""
    group_access: bool = False
    """Share entries with the other users in the folder's group."""


class MooncakeOptions(Options):
    master: str = Field(pattern=r"^.+:[0-9]{1,5}$")
    """The host and port of mooncake_master."""
    host: str = "127.0.0.1"
    """The address at which the pool's other machines reach this one."""
    lend_gb: float = Field(4, ge=0, le=MAX_GB)
    """The memory that this engine adds to the pool. What lies there goes when the engine does."""
    protocol: Literal["tcp", "rdma"] = "tcp"
    rdma_devices: str = ""


class KvstoreOptions(Options):
    """Each table that is given is a tier. They are asked in this order."""

    memory: MemoryOptions | None = None
    directory: DirectoryOptions | None = None
    mooncake: MooncakeOptions | None = None


@hookimpl
def deepinfer_options() -> type[Options]:
    return KvstoreOptions


@hookimpl
def deepinfer_cache_store(settings: Settings) -> Iterator[Offer[CacheStore]]:
    options = settings.plugins.options("kvstore", KvstoreOptions)
    if names := [name for name, table in options if table]:
        yield Offer("+".join(names), lambda: _open_all(options))


def _open_all(options: KvstoreOptions) -> CacheStore:
    with ExitStack() as opened:  # If a tier cannot start, those before it are closed.
        tiers = [opened.enter_context(closing(tier)) for tier in _open(options)]
        opened.pop_all()
    return Tiers(tiers)


def _open(options: KvstoreOptions) -> Iterator[CacheStore]:
    if options.memory:
        yield MemoryStore(int(options.memory.max_gb * GB))
    if table := options.directory:
        max_bytes, ttl_seconds = int(table.max_gb * GB), table.ttl_hours * 3600
        yield DirectoryStore(table.path, max_bytes, ttl_seconds, group_access=table.group_access)
    if pool := options.mooncake:
        yield MooncakeStore(
            master=pool.master,
            host=pool.host,
            lent_bytes=int(pool.lend_gb * GB),
            protocol=pool.protocol,
            rdma_devices=pool.rdma_devices,
        )
