"""A kind of device: everything that the engine would otherwise ask of `torch.cuda`."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from deepinfer_core.api.link import HostLink

if TYPE_CHECKING:
    import torch
    from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Memory:
    total: int
    free: int


class TokenPlaces(NamedTuple):
    """The fields of `Batch` with these names. `slots` has a row for each page table."""

    query_starts: Tensor
    token_rows: Tensor
    positions: Tensor
    slots: Tensor
    token_ids: Tensor


class Platform(ABC):
    """The defaults suit a device that runs each operation as it is called."""

    device: torch.device
    description: str
    """The chip, as a benchmark report would name it."""
    toolkit: str | None = None
    """The vendor's software under PyTorch and its version. Like the chip, it may change bits."""

    default_dtype: Literal["float32", "bfloat16"] = "bfloat16"
    default_max_num_seqs: int = 256
    """The engine halves it until the sequences fit the memory that the model has left."""
    default_max_num_batched_tokens: int = 8192
    default_kv_cache_tokens: int | None = None
    """None: the device's memory is the engine's to fill."""
    supports_graphs: bool = False
    has_own_memory: bool = True
    """False if to move a tensor to the host would free nothing."""
    host_link: HostLink | None = None
    """Without one, experts that do not fit are read from their files, and the host waits."""

    @abstractmethod
    def memory(self) -> Memory:
        """Hand back what the allocator has cached, so that it counts as free."""

    def take_device(self, local_rank: int, local_size: int) -> bool:
        """Before any other use, become one of a machine's ranks. False if they share devices."""
        return True

    def process_group(self, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
        """Return a torch.distributed backend, such as NCCL's. None: gloo, by way of the host."""
        return None

    def peak_memory(self, work: Callable[[], object]) -> int:
        """Run `work`, and return the most bytes that it held at once."""
        work()
        return 0

    def reserved_memory(self) -> int:
        """Return the bytes that the allocator has taken, in use or not. It must not wait."""
        return 0

    def activate(self) -> AbstractContextManager[object]:
        """Return the context in which all device work runs. It may be entered many times."""
        return nullcontext()

    def upload(self, tensor: Tensor) -> Tensor:
        """Queue a copy of a host tensor to the device, without waiting for earlier work."""
        return tensor.to(self.device)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Queue copies to the host. The function returned waits for them, and no later work."""
        copies = [tensor.to("cpu", copy=True) for tensor in tensors]
        return lambda: copies

    def place_tokens(
        self,
        rows: Tensor,
        counts: Tensor,
        firsts: Tensor,
        total: int,
        page_tables: Tensor,
        page_size: int,
        history: Tensor,
    ) -> TokenPlaces:
        """Lay out `total` tokens, of which each of `rows` has `counts`, from position `firsts` on.

        The last row is 0, and takes the padding. Every step needs this, so a device may
        do it in one launch.
        """
        import torch

        starts, tokens = counts.cumsum(0) - counts, torch.arange(total, device=rows.device)
        owners = torch.searchsorted(starts[1:], tokens, right=True)
        token_rows = rows[owners]
        positions = ((firsts - starts)[owners] + tokens) * (token_rows > 0)
        pages = page_tables[:, token_rows, positions // page_size]
        slots = (positions % page_size).add(pages, alpha=page_size)
        token_ids = history[token_rows, positions].long()
        return TokenPlaces(starts, token_rows, positions, slots, token_ids)

    def capture(self, work: Callable[[], T]) -> Callable[[], T]:
        """Record the device work of `work` without running it, and return what replays it.

        `work` has run before with the same shapes. Each replay may overwrite the last one's result.
        Graphs share their scratch memory: what one capture has freed, the next may use.
        """
        return work

    def beside(self, work: Callable[[], T]) -> Callable[[], T] | None:
        """Start `work` beside what is queued next, and return what waits for its result.

        The caller must call that, and keep the inputs until then. None: it was not started.
        """
        return None

    def mark(self) -> Any:
        """Queue a reading of the device's clock."""
        return time.perf_counter()

    def seconds(self, start: Any, end: Any) -> float:
        """Return the time between two marks that the device has passed."""
        return float(end - start)

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all queued work."""

    def release_memory(self) -> None:  # noqa: B027
        """Hand cached memory back to the system, once every graph has been dropped."""

    def close(self) -> None:  # noqa: B027
        """Hand cached memory back to the system."""
