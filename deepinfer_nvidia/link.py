"""The GPU's link to the host: page-locked memory, a copy stream, and a kernel that reads across."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from deepinfer_core.api import HostLink


class CudaLink(HostLink):
    """Its imports are late, since the platform also runs where Triton is absent."""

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
            return self.mark()

    def wait(self, event: torch.cuda.Event) -> None:
        torch.cuda.current_stream().wait_event(event)

    def gather(self, out: Tensor, source: Tensor, wanted: Tensor) -> None:
        from deepinfer_nvidia.kernels.gather import gather_rows

        gather_rows(out, source, wanted)

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """A rank takes its device after the platform is made."""
        return torch.cuda.Stream()
