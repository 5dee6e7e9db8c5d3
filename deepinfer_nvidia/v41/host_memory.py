"""Host tensors that kernels read directly, across the bus."""

from __future__ import annotations

import ctypes
import weakref
from functools import cache

import torch
from torch import Tensor

from deepinfer_core.reference import host_memory
from deepinfer_nvidia.v41.shared_copy import shared_copy

# Locked pages cannot be given back, so some of the memory is left for everything else.
LOCKABLE_FRACTION = 0.85
_PORTABLE_AND_MAPPED, _READ_ONLY = 0x1 | 0x2, 0x8


@cache
def _driver() -> ctypes.CDLL:
    # Not the runtime's call, whose failure PyTorch would report at its next launch.
    return ctypes.CDLL("libcuda.so.1")


def _register(tensor: Tensor, flags: int) -> bool:
    """Lock the pages of a tensor's storage for as long as this tensor object lives."""
    storage = tensor.untyped_storage()
    address = ctypes.c_void_p(storage.data_ptr())
    if _driver().cuMemHostRegister_v2(address, ctypes.c_size_t(storage.nbytes()), flags):
        return False
    weakref.finalize(tensor, _unregister, address, storage).atexit = False
    return True


def _unregister(address: ctypes.c_void_p, _keep_alive: object) -> None:
    torch.cuda.synchronize()
    _driver().cuMemHostUnregister(address)


class HostMemory:
    """Locks tables so that all the processes of a machine share one copy of each."""

    def __init__(self) -> None:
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
        return self._in_place + size <= LOCKABLE_FRACTION * host_memory().free
