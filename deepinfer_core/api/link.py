"""The link over which a device reads the host's memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


class HostLink(ABC):
    """Nothing but `allocate` waits for the device, and all the rest may be captured.

    The device has two queues: the engine's own, and a *copy stream* that runs beside it.
    """

    promised: float = 0
    """The bytes that this machine's ranks have yet to `allocate`. Others must leave them free."""

    def prepare(self) -> None:  # noqa: B027
        """Called before the weights of an engine that streams are loaded. Its steps are large."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Tensor:
        """Return page-locked uint8 host memory, whose storage cannot be resized."""

    @abstractmethod
    def mark(self) -> Any:
        """Return an event that passes when the engine's work so far is done."""

    @abstractmethod
    def copy(self, pairs: Sequence[tuple[Tensor, Tensor]], *, after: Any) -> Any:
        """On the copy stream, once an event has passed, fill each first tensor from the second.

        Return an event for `wait`. A capture must have waited for it before it ends.
        """

    @abstractmethod
    def wait(self, event: Any) -> None:
        """Hold the engine's later work back until an event has passed."""

    @abstractmethod
    def gather(self, out: Tensor, source: Tensor, wanted: Tensor) -> None:
        """On the engine's queue, copy the rows that `wanted` marks, and read no others.

        Both are [rows, bytes] uint8, and `source` lies on the device or came from `allocate`.
        `wanted` is [rows] int32 on the device, of ones and zeros.
        """
