"""Host tensors that kernels read directly, across the bus."""

from __future__ import annotations

import ctypes
import mmap
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch
from torch import Tensor

# Locked pages cannot be given back, so some of the memory is left for everything else.
LOCKABLE_FRACTION = 0.85
_PORTABLE_AND_MAPPED, _READ_ONLY = 0x1 | 0x2, 0x8


@cache
def _driver() -> ctypes.CDLL:
    # Not the runtime's call, whose failure PyTorch would report at its next launch.
    return ctypes.CDLL("libcuda.so.1")


def available_bytes() -> int:
    available = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):  # There is no control group, or it has no limit.
        return min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return available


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
    """Locked pages of a file still count as available, so this keeps its own account."""

    def __init__(self) -> None:
        self.room = int(LOCKABLE_FRACTION * available_bytes())

    def lock(self, *tensors: Tensor) -> list[Tensor] | None:
        """Return byte tensors' values in page-locked memory, or None if that cannot be had.

        A file's mapping is locked in place, so that all processes share the one copy in the page
        cache. Where the driver or the file system refuses that, the values are copied.
        """
        size = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
        if size > self.room:
            return None
        locked = []
        for tensor in tensors:
            view = tensor.view(tensor.shape)
            if not _register(view, _PORTABLE_AND_MAPPED | _READ_ONLY):
                view = _copy(tensor)
                if not _register(view, _PORTABLE_AND_MAPPED):
                    return None
            locked.append(view)
        self.room -= size
        return locked


def _copy(tensor: Tensor) -> Tensor:
    """PyTorch's own page-locked memory would round the size up to a power of two."""
    source = tensor.as_strided((tensor.untyped_storage().nbytes(),), (1,), 0)
    pages = mmap.mmap(-1, len(source), flags=mmap.MAP_PRIVATE)
    copy = torch.frombuffer(pages, dtype=torch.uint8).copy_(source)
    return copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
