"""One writable copy of a mapped tensor for all of a user's processes on a machine.

The copy is an anonymous file, which the others open through /proc. Unlike a file in /dev/shm, it is
not bound by the size of that folder, which is 64 MB in a container, and it goes with the last
process that has it, however that ends.
"""

from __future__ import annotations

import fcntl
import hashlib
import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

# It belongs to the machine, which a cluster's temporary folder may not.
NOTES = Path("/dev/shm")


def shared_copy(tensor: Tensor, fits: Callable[[int], bool]) -> Tensor | None:
    """Return a copy of a byte tensor. None if there is none yet, and a new one does not fit."""
    source = tensor.as_strided((tensor.untyped_storage().nbytes(),), (1,), 0)
    name = _name(source)
    with _holders() as holders, ExitStack() as on_failure:
        found = _open_existing(name, holders)
        if found is None and not fits(len(source)):
            return None
        descriptor = os.memfd_create(name) if found is None else found
        on_failure.callback(os.close, descriptor)
        os.ftruncate(descriptor, len(source))
        pages = mmap.mmap(descriptor, len(source))
        copy = torch.frombuffer(pages, dtype=torch.uint8)
        if found is None:
            copy.copy_(source)
        holders[f"/proc/{os.getpid()}/fd/{descriptor}"] = name
        weakref.finalize(pages, on_failure.pop_all().close)
    return copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _name(source: Tensor) -> str:
    """Name the bytes by the file that backs them, as it is now. Other bytes get a unique name."""
    address, origin = source.data_ptr(), os.urandom(16)
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, access, offset, device, inode, *path = line.split(maxsplit=5)
        start, end = (int(bound, 16) for bound in span.split(b"-"))
        if start <= address < end and access == b"r--s":
            with suppress(OSError):  # The file has been deleted or replaced.
                changed = Path(os.fsdecode(path[0])).stat().st_ctime_ns
                first = int(offset, 16) + address - start
                origin = repr((device, inode, changed, first, len(source))).encode()
    return f"deepinfer-{hashlib.sha256(origin).hexdigest()}"


@contextmanager
def _holders() -> Iterator[dict[str, str]]:
    """Yield the complete copies' names by the paths that open them, to one process at a time."""
    path, flags = NOTES / f"deepinfer-{os.getuid()}-tables", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    with ExitStack() as stack:
        note = None
        with suppress(OSError):
            note = stack.enter_context(os.fdopen(os.open(path, flags, 0o600), "r+"))
        # Another user's note could name any bytes. Without one, each process has its own copy.
        if note is None or os.fstat(note.fileno()).st_uid != os.getuid():
            yield {}
            return
        fcntl.flock(note, fcntl.LOCK_EX)
        lines = (line.partition(" ") for line in note.read().splitlines())
        holders = {holder: name for holder, _, name in lines if _holds(holder, name)}
        yield holders
        note.seek(0)
        note.writelines(f"{holder} {name}\n" for holder, name in holders.items())
        note.truncate()


def _holds(holder: str, name: str) -> bool:
    with suppress(OSError):
        link = Path(holder)
        is_ours = link.lstat().st_uid == os.getuid()
        return is_ours and str(link.readlink()) == f"/memfd:{name} (deleted)"
    return False


def _open_existing(name: str, holders: dict[str, str]) -> int | None:
    for holder in (holder for holder, held in holders.items() if held == name):
        with suppress(OSError):  # It has just ended.
            descriptor = os.open(holder, os.O_RDWR)
            if _holds(f"/proc/self/fd/{descriptor}", name):
                return descriptor
            os.close(descriptor)
    return None
