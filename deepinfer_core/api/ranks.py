"""The processes that make up one engine, as a dispatch backend and as a layer see them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


class Ranks(ABC):
    """One process to a device. All call each `Mixture` in the same order, with tokens or none."""

    rank: int
    size: int

    on_one_machine: bool = True
    direct: bool = False
    """Tensors go from device to device. Otherwise they go by way of the host."""
    backend: Any = None
    """The torch.distributed backend of `exchange`, for a library that has its own transport."""
    store: Any = None
    """A torch.distributed store for such a library's rendezvous. None if the backend is gloo."""

    same_shapes: bool = False
    """Set during a pass that may be captured. Every rank then brings equally many tokens."""
    live_tokens: Tensor | None = None
    """During a pass, an int64 scalar: the tokens from this one on are padding. None: unknown."""

    @abstractmethod
    def exchange(
        self, rows: Tensor, sent: Sequence[int] = (), received: Sequence[int] = ()
    ) -> Callable[[], Tensor]:
        """Start an all-to-all. Work that is queued before the result is called runs beside it.

        `sent` and `received` count the rows for and from each rank. Omitted: equal shares.
        """

    def at_close(self, release: Callable[[], object]) -> None:  # noqa: B027
        """Have each rank call `release` on its device when the engine closes.

        If a rank has failed it is not called, so it may wait for the others.
        """


@dataclass(frozen=True)
class TensorGroup:
    """The ranks that share every weight. All run the same tokens through the same layers."""

    rank: int
    size: int
    gather: Callable[[Tensor], Tensor]
    """Returns every rank's tensor, as [size, *shape]. It may be captured in a graph."""

    def join(self, columns: Tensor) -> Tensor:
        """From each rank's [T, n] to [T, size * n]."""
        return self.gather(columns).transpose(0, 1).flatten(1)
