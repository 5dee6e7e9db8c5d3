"""The host's memory: how much this process can have, and how files are read into it."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from torch import Tensor

from deepinfer_core.api import Memory

MEMBERSHIPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


class _Layout(NamedTuple):
    folder: str
    limit: str
    usage: str
    page_cache: tuple[str, str]


# By the controllers that a line of /proc/self/cgroup names. Version 2 names none.
_LAYOUTS = {
    "": _Layout("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": _Layout(
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def host_memory() -> Memory:
    """Return the machine's figures, or lower ones under a container's or a batch job's limit."""
    system = psutil.virtual_memory()
    limits = [Memory(system.total, system.available), *_cgroup_limits()]
    return Memory(min(each.total for each in limits), max(0, min(each.free for each in limits)))


def expect_random_reads(*tables: Tensor) -> None:
    """Have a row of a mapped file cost one page. The system would read a hundred around it."""
    for storage in (table.untyped_storage() for table in tables if os.name == "posix"):
        before = storage.data_ptr() % mmap.PAGESIZE
        start, size = storage.data_ptr() - before, before + storage.nbytes()
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_RANDOM)


def _cgroup_limits() -> Iterator[Memory]:
    """A process is bound by its own control group, and by every one above it."""
    lines = MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if layout := _LAYOUTS.get(controllers):
            own = Path(group.lstrip("/"))
            for level in (own, *own.parents):
                # A container sees only some levels, and one without a limit says "max".
                with suppress(OSError, ValueError):
                    yield _limit_of(CGROUPS / layout.folder / level, layout)


def _limit_of(folder: Path, layout: _Layout) -> Memory:
    limit, usage = (int((folder / name).read_text()) for name in (layout.limit, layout.usage))
    counters = {}
    with suppress(FileNotFoundError):  # Some sandboxes keep none.
        counters = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
    reclaimable = sum(int(counters.get(name, 0)) for name in layout.page_cache)
    return Memory(limit, limit - usage + reclaimable)
