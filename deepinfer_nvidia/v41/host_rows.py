"""Rows of tables that the GPU cannot reach, which threads gather and the copy engine sends."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deepinfer_nvidia.kernels.launch import cdiv

MAX_CORES, MIN_ROWS_EACH = 8, 1024


@cache
def _cores() -> int:
    """Return this GPU's share of them, less the one that launches kernels."""
    share = len(os.sched_getaffinity(0)) // torch.cuda.device_count()
    return min(max(share - 1, 1), MAX_CORES)


@cache
def _pools(device: torch.device) -> tuple[ThreadPoolExecutor, ThreadPoolExecutor]:
    """Return a thread that waits for the device, and those that gather.

    They are not PyTorch's threads, of which `torchrun` leaves one.
    """
    waiter = ThreadPoolExecutor(1, "deepinfer-rows", torch.cuda.set_device, (device,))
    return waiter, ThreadPoolExecutor(_cores(), "deepinfer-gather")


def gather_on_host(
    tables: Sequence[Tensor], rows: Tensor, stream: torch.cuda.Stream
) -> Callable[[], list[Tensor]]:
    """Begin to bring these rows of each table to the device that `rows` is on, through `stream`.

    The host waits in the call that gives them, while the device has all that was launched since.
    """
    count, (waiter, gatherers) = len(rows), _pools(rows.device)
    # Once the rows' numbers have arrived, no earlier kernel uses this memory.
    found = [rows.new_empty(count, table.shape[1], dtype=table.dtype) for table in tables]
    staged = [torch.empty_like(each, device="cpu", pin_memory=True) for each in found]
    wanted = rows.to("cpu", non_blocking=True).numpy()
    arrived = torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True))
    # The threads call nothing else, or the one that launches kernels would wait for the GIL.
    arrays = [(table.numpy(), out.numpy()) for table, out in zip(tables, staged, strict=True)]
    each = max(cdiv(count, _cores()), MIN_ROWS_EACH)

    def gather_part(first: int) -> None:
        for table, out in arrays:
            _take(table, wanted[first : first + each], out[first : first + each])

    def gather() -> None:
        arrived.synchronize()
        list(gatherers.map(gather_part, range(0, count, each)))

    gathering = waiter.submit(gather)

    def result() -> list[Tensor]:
        gathering.result()
        with torch.cuda.stream(stream):
            for on_device, on_host in zip(found, staged, strict=True):
                on_device.copy_(on_host, non_blocking=True)
        torch.cuda.current_stream().wait_stream(stream)
        return found

    return result


def _take(table: NDArray[np.uint8], rows: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
    if table.flags.c_contiguous:  # `take` would copy any other table whole.
        np.take(table, rows, axis=0, out=out, mode="clip")
    else:
        out[:] = table[rows]
