"""One CUDA device."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from functools import cached_property
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
from torch import Tensor

from deepinfer_core.api import Memory, Platform, TokenPlaces, frozen_heap
from deepinfer_nvidia.link import CudaLink
from deepinfer_nvidia.plugin import AMPERE, triton_version

T = TypeVar("T")


class CudaPlatform(Platform):
    default_max_num_seqs = 1024
    default_max_num_batched_tokens = 16_384
    supports_graphs = True

    def __init__(self) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.description = torch.cuda.get_device_name(self.device)
        self.toolkit = f"CUDA {torch.version.cuda}, Triton {triton_version()}"
        has_triton = bool(find_spec("triton"))
        self.host_link = CudaLink() if has_triton else None
        self._runs_kernels = has_triton and torch.cuda.get_device_capability()[0] >= AMPERE
        # Graphs never run at the same time, so they can share their scratch memory.
        self._graph_pool = torch.cuda.graph_pool_handle()
        # No object of this engine exists yet, so all of those can still be collected.
        self._heap = ExitStack()
        self._heap.enter_context(frozen_heap())

    def memory(self) -> Memory:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        return Memory(total, free)

    def take_device(self, local_rank: int, local_size: int) -> bool:
        count = torch.cuda.device_count()
        self.device = torch.device("cuda", local_rank % count)
        self.description = torch.cuda.get_device_name(self.device)
        return local_size <= count

    def process_group(self, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
        nccl: Any = torch.distributed.ProcessGroupNCCL
        options = nccl.Options()
        # At its own deadline NCCL ends the process. The engine's comes first, and raises an error.
        options._timeout = 2 * timeout
        return nccl(store, rank, size, options)

    def peak_memory(self, work: Callable[[], object]) -> int:
        torch.cuda.reset_peak_memory_stats(self.device)
        before = torch.cuda.memory_allocated(self.device)
        work()
        return torch.cuda.max_memory_allocated(self.device) - before

    def reserved_memory(self) -> int:
        return torch.cuda.memory_reserved(self.device)

    def activate(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.device)

    def upload(self, tensor: Tensor) -> Tensor:
        # From pageable memory, the copy would make the host wait for the queue to drain.
        if isinstance(self.host_link, CudaLink) and self.host_link.busy:
            return self.host_link.upload(tensor.contiguous().pin_memory())
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        done = torch.cuda.current_stream().record_event()

        def wait() -> list[Tensor]:
            done.synchronize()
            return copies

        return wait

    def place_tokens(self, *args: Any, **options: Any) -> TokenPlaces:
        if not self._runs_kernels:
            return super().place_tokens(*args, **options)
        from deepinfer_nvidia.kernels.tokens import place_tokens

        return place_tokens(*args, **options)

    def capture(self, work: Callable[[], T]) -> Callable[[], T]:
        # Not `torch.cuda.graph`, which first waits for the device and empties the allocator.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._capture_streams[0]), _collector_paused():
            graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
            try:
                result = work()
            except BaseException:
                self._join_if_beside()  # Or the capture's end would raise an error of its own.
                raise
            finally:
                graph.capture_end()

        def replay() -> T:
            graph.replay()
            return result

        return replay

    def beside(self, work: Callable[[], T]) -> Callable[[], T] | None:
        # Outside a graph, the host would spend more on the streams than the device saves.
        if not torch.cuda.is_current_stream_capturing():
            return None
        stream = self._capture_streams[1]
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            result = work()

        def join() -> T:
            torch.cuda.current_stream().wait_stream(stream)
            return result

        return join

    def mark(self) -> torch.cuda.Event:
        event: torch.cuda.Event = torch.cuda.Event(enable_timing=True)
        torch.cuda.current_stream().record_event(event)
        return event

    def seconds(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        return float(start.elapsed_time(end)) / 1000

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def release_memory(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        # PyTorch cannot capture into a pool again once its last graph has gone.
        self._graph_pool = torch.cuda.graph_pool_handle()

    def close(self) -> None:
        self._heap.close()
        gc.collect()
        torch.cuda.empty_cache()

    def _join_if_beside(self) -> None:
        main, other = self._capture_streams
        with torch.cuda.stream(other):
            if torch.cuda.is_current_stream_capturing():
                main.wait_stream(other)

    @cached_property
    def _capture_streams(self) -> list[torch.cuda.Stream]:
        """A graph's own, and one for `beside`."""
        streams = [torch.cuda.Stream(self.device) for _ in range(2)]
        for stream in streams:
            with torch.cuda.stream(stream):
                # cuBLAS makes a workspace for each stream, which must not be the graphs' scratch.
                square = torch.zeros(16, 16, dtype=torch.bfloat16, device=self.device)
                torch.addmm(square[0], square, square @ square)
        return streams


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Garbage may hold an older graph, and destroying one is not allowed during a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
