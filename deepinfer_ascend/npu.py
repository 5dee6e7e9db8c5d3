"""One Ascend NPU."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from datetime import timedelta
from typing import Any, TypeVar

from torch import Tensor

from deepinfer_core.api import Memory, Platform

T = TypeVar("T")


class NpuPlatform(Platform):
    supports_graphs = True

    def __init__(self) -> None:
        # The offers import this module on any machine, to see whose platform they are on.
        from torch_npu import npu

        self._npu = npu
        self._use(npu.current_device())
        self.toolkit = f"CANN {npu.utils.get_cann_version()}"
        # Graphs never run at the same time, so they can share their scratch memory.
        self._graph_pool = npu.graph_pool_handle()
        self._capture_stream = None
        self._group_numbers = itertools.count()

    def _use(self, index: int) -> None:
        self.device = self._npu.default_stream(index).device
        self.description = self._npu.get_device_name(index)
        self._index = index

    def memory(self) -> Memory:
        self._npu.empty_cache()
        free, total = self._npu.mem_get_info(self._index)
        return Memory(total, free)

    def take_device(self, local_rank: int, local_size: int) -> bool:
        count: int = self._npu.device_count()
        self._use(local_rank % count)
        return local_size <= count

    def process_group(self, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
        # torch-npu has no other name for it, and `new_group` would need the user's default group.
        from torch_npu._C._distributed_c10d import ProcessGroupHCCL

        options = ProcessGroupHCCL.Options()
        # At its own deadline HCCL ends the process. The engine's comes first, and raises an error.
        options._timeout = 2 * timeout
        # A group that lists no ranks takes itself for the default one.
        options.global_ranks_in_group = list(range(size))
        options.group_id = f"deepinfer_{next(self._group_numbers)}"
        return ProcessGroupHCCL(store, rank, size, options)

    def peak_memory(self, work: Callable[[], object]) -> int:
        self._npu.reset_peak_memory_stats(self._index)
        before = self._npu.memory_allocated(self._index)
        work()
        return int(self._npu.max_memory_allocated(self._index) - before)

    def reserved_memory(self) -> int:
        return int(self._npu.memory_reserved(self._index))

    def activate(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = self._npu.device(self._index)
        return context

    def upload(self, tensor: Tensor) -> Tensor:
        # From pageable memory, the copy would make the host wait for the queue to drain.
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        done = self._npu.current_stream().record_event()

        def wait() -> list[Tensor]:
            done.synchronize()
            return copies

        return wait

    def capture(self, work: Callable[[], T]) -> Callable[[], T]:
        graph = self._npu.NPUGraph()
        self._capture_stream = stream = self._capture_stream or self._npu.Stream(self._index)
        # Not `npu.graph`, which first waits for the device and empties the allocator.
        with self._npu.stream(stream), ExitStack() as cleanup:
            if gc.isenabled():  # Garbage may hold a graph, which must not die during a capture.
                gc.disable()
                cleanup.callback(gc.enable)
            graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
            cleanup.callback(graph.capture_end)
            result = work()

        def replay() -> T:
            graph.replay()
            return result

        return replay

    def mark(self) -> Any:
        return self._npu.current_stream().record_event(self._npu.Event(enable_timing=True))

    def seconds(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end)) / 1000

    def synchronize(self) -> None:
        self._npu.synchronize(self._index)

    def release_memory(self) -> None:
        self.close()
        self._graph_pool = self._npu.graph_pool_handle()

    def close(self) -> None:
        gc.collect()
        self._npu.empty_cache()
