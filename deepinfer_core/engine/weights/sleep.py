"""Takes the memory from under tensors, and gives it back.

Only a tensor's storage is resized, so every view of it and every closure that holds it stays right.
Its address changes, though, so no graph may outlive the move.

Locking as many host pages as a model has would take longer than the copies, and so would copying
on one thread to pages that were never touched. So the bytes pass through a few small locked
buffers, which the platform's own transfers use, to ordinary memory.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

from deepinfer_core.api import Platform

PIECE_BYTES = 16 << 20
THREADS = 8


class SleepingTensors:
    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._freed: list[tuple[UntypedStorage, int]] = []
        # It is kept while the engine is awake, since the first write to each page is the slow one.
        self._host: NDArray[np.uint8] | None = None

    def save(self, tensors: Iterable[Tensor]) -> None:
        """Free the tensors' memory, and keep their values on the host."""
        if self._freed:
            return
        storages = _storages(tensors)
        total = sum(size for _, size in storages)
        if self._host is None or len(self._host) != total:
            self._host = np.empty(total, np.uint8)
        copies: deque[Future[None]] = deque()
        with ThreadPoolExecutor(THREADS, "deepinfer-sleep") as threads:
            for piece, host in self._pieces(storages):
                if len(copies) == THREADS:
                    copies.popleft().result()
                copies.append(threads.submit(_receive, self._platform.download([piece]), host))
        for copy in copies:
            copy.result()
        self._freed = storages
        self._free()

    def discard(self, tensors: Iterable[Tensor]) -> None:
        """Free the tensors' memory. After `restore` they hold anything."""
        self._freed, self._host = self._freed or _storages(tensors), None
        self._free()

    def restore(self) -> None:
        """If the device has no room, nothing changes."""
        try:
            for storage, size in self._freed:
                storage.resize_(size)
            if self._host is not None:
                for piece, host in self._pieces(self._freed):
                    piece.copy_(self._platform.upload(torch.from_numpy(host)))
        except BaseException:
            self._free()
            raise
        self._freed = []

    def _free(self) -> None:
        self._platform.synchronize()
        for storage, _ in self._freed:
            storage.resize_(0)

    def _pieces(
        self, storages: list[tuple[UntypedStorage, int]]
    ) -> Iterator[tuple[Tensor, NDArray[np.uint8]]]:
        """Yield each run of the device's bytes with its place on the host."""
        assert self._host is not None
        start = 0
        for storage, _ in storages:
            whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            for piece in whole.split(PIECE_BYTES):
                yield piece, self._host[start : start + len(piece)]
                start += len(piece)


def _storages(tensors: Iterable[Tensor]) -> list[tuple[UntypedStorage, int]]:
    """Return each storage once, with its size. One that another library has packed must stay."""
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided)
    distinct = {each.data_ptr(): each for each in storages if each.resizable() and each.nbytes()}
    return [(storage, storage.nbytes()) for storage in distinct.values()]


def _receive(wait: Callable[[], list[Tensor]], host: NDArray[np.uint8]) -> None:
    np.copyto(host, wait()[0].numpy())
