"""The GPU's link to the host: page-locked memory, a copy stream, and a kernel that reads across."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from deepinfer_core.api import HostLink


class CudaLink(HostLink):
    """Its imports are late, since the platform also runs where Triton is absent."""

    def __init__(self) -> None:
        self._unawaited: torch.cuda.Event | None = None
        self._uploads: deque[tuple[torch.cuda.Event, Tensor]] = deque()

    def prepare(self) -> None:
        """A step's tensors take gigabytes each. In fixed segments, the gaps between them would
        take more than the engine leaves free. The user's own settings come last, and so win."""
        given = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF")
        settings = filter(None, ["expandable_segments:True", given])
        torch._C._accelerator_setAllocatorSettings(",".join(settings))

    @property
    def busy(self) -> bool:
        """Whether the engine's next work may run beside a copy."""
        return self._unawaited is not None

    def upload(self, pinned: Tensor) -> Tensor:
        """Have a kernel read it, since the copy engine would first end all that it was given."""
        from deepinfer_nvidia.kernels.gather import copy_bytes

        out = torch.empty_like(pinned, device="cuda")
        copy_bytes(out, pinned)
        while self._uploads and self._uploads[0][0].query():
            self._uploads.popleft()
        self._uploads.append((self.mark(), pinned))
        return out

    def allocate(self, nbytes: int) -> Tensor:
        from deepinfer_nvidia.v41.host_memory import allocate_locked

        return allocate_locked(nbytes)

    def mark(self) -> torch.cuda.Event:
        event: torch.cuda.Event = torch.cuda.current_stream().record_event()
        return event

    def copy(
        self, pairs: Sequence[tuple[Tensor, Tensor]], *, after: torch.cuda.Event
    ) -> torch.cuda.Event:
        self._stream.wait_event(after)
        with torch.cuda.stream(self._stream):
            for out, source in pairs:
                out.copy_(source, non_blocking=True)
            self._unawaited = self.mark()
        return self._unawaited

    def wait(self, event: torch.cuda.Event) -> None:
        torch.cuda.current_stream().wait_event(event)
        if event is self._unawaited:
            self._unawaited = None

    def gather(self, out: Tensor, source: Tensor, wanted: Tensor) -> None:
        from deepinfer_nvidia.kernels.gather import gather_rows

        gather_rows(out, source, wanted)

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """A rank takes its device after the platform is made."""
        return torch.cuda.Stream()
