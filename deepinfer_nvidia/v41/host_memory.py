"""Host tensors that kernels read directly, across the bus."""

from __future__ import annotations

import ctypes
import mmap
import weakref
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from deepinfer_core.api import HostLink, StartupError
from deepinfer_core.reference import host_memory
from deepinfer_nvidia.v41.shared_copy import shared_copy

# Locked pages cannot be given back, so some of the memory is left for everything else.
LOCKABLE_FRACTION = 0.85
_PORTABLE_AND_MAPPED, _READ_ONLY = 0x1 | 0x2, 0x8


@cache
def _driver() -> ctypes.CDLL:
    # Not the runtime's call, whose failure PyTorch would report at its next launch.
    return ctypes.CDLL("libcuda.so.1")


def _register(tensor: Tensor, flags: int, owner: object = None) -> bool:
    """Lock the pages of a tensor's storage for as long as `owner`, or this tensor object, lives."""
    storage = tensor.untyped_storage()
    address = ctypes.c_void_p(storage.data_ptr())
    if _driver().cuMemHostRegister_v2(address, ctypes.c_size_t(storage.nbytes()), flags):
        return False
    weakref.finalize(
        tensor if owner is None else owner, _unregister, address, storage
    ).atexit = False
    return True


def _unregister(address: ctypes.c_void_p, _keep_alive: object) -> None:
    torch.cuda.synchronize()
    _driver().cuMemHostUnregister(address)


def allocate_locked(nbytes: int) -> Tensor:
    """PyTorch's own page-locked memory is rounded up to a power of two, and never given back."""
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    # Huge pages lock sooner. A fork would copy every locked page that the child inherits.
    for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTFORK):
        with suppress(OSError):
            pages.madvise(advice)
    whole = torch.frombuffer(pages, dtype=torch.uint8)
    whole[:: mmap.PAGESIZE].zero_()  # On many threads, where the driver would use one.
    array = whole.numpy()  # It lives for as long as any view of the result does.
    if not _register(whole, _PORTABLE_AND_MAPPED, array):
        raise StartupError(f"the driver would not lock {nbytes / 1e9:,.1f} GB of host memory")
    return torch.from_numpy(array)


class HostMemory:
    """Locks tables so that all the processes of a machine share one copy of each."""

    def __init__(self, link: HostLink | None = None) -> None:
        """Experts come first: a table can stay in its file, and they cannot."""
        self._link = link
        # Locked pages of a file still count as free, so this keeps its own account of them.
        self._in_place = 0

    def lock(self, *tensors: Tensor) -> list[Tensor] | None:
        """Return byte tensors' values in page-locked memory, or None if that cannot be had."""
        locked = []
        for tensor in tensors:
            if (view := self._lock(tensor)) is None:
                return None
            locked.append(view)
        return locked

    def _lock(self, tensor: Tensor) -> Tensor | None:
        """A file's mapping is locked where it lies, in the page cache, unless that is refused.

        Some drivers cannot lock read-only pages, and some file systems' pages cannot be locked.
        """
        view, size = tensor.view(tensor.shape), tensor.untyped_storage().nbytes()
        if self._fits(size) and _register(view, _PORTABLE_AND_MAPPED | _READ_ONLY):
            self._count(size)
            weakref.finalize(view, self._count, -size)
            return view
        copy = shared_copy(tensor, self._fits)
        return copy if copy is not None and _register(copy, _PORTABLE_AND_MAPPED) else None

    def _count(self, size: int) -> None:
        self._in_place += size

    def _fits(self, size: int) -> bool:
        free = host_memory().free - (self._link.promised if self._link else 0)
        return self._in_place + size <= LOCKABLE_FRACTION * free
