"""The way from tokens to their experts and back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from deepinfer_core.api.errors import lacks
from deepinfer_core.api.gemm import Experts, Gemm, Layer, MovableExperts
from deepinfer_core.api.weights import MlpWeights

if TYPE_CHECKING:
    from torch import Tensor


class Mixture(Protocol):
    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """Return [T, d]: a token's experts summed in float32 in slot order, then the shared one.

        T may be 0: a rank with no tokens still serves the others'.
        """


@dataclass(frozen=True)
class Placed:
    """One layer's experts, as the load balancer sees them. At first slot s holds s % experts."""

    slot_ranks: Sequence[int]
    """The rank of each slot, rising. A rank's slots are the rows of its `experts`."""
    load: Tensor
    """[experts] int64. This rank's tokens add their picks to it, and the balancer clears it."""
    experts: MovableExperts
    place: Callable[[Sequence[int]], None]
    """Told the expert of each slot, once the weights have moved."""


class Dispatch(ABC):
    """Takes tokens to their experts and back."""

    placed: Sequence[Placed] = ()
    """With `eplb_interval` and several ranks, one for each mixture that was made."""
    rounds_activation: bool = True
    """False if it runs quantised experts itself, and takes their activation from float32 straight
    to FP8. That moves some outputs by several percent, so it should be offered only by name."""

    def held(self, num_experts: int) -> Sequence[int]:
        """Return the experts that this process loads, of a layer with so many."""
        return range(num_experts)

    @abstractmethod
    def mixture(
        self,
        num_experts: int,
        load: Callable[[Sequence[int]], MlpWeights],
        *,
        gemm: Gemm,
        shared: Layer | None = None,
    ) -> Mixture:
        """Make one MoE layer. `load` reads the experts that this process is to hold."""

    def around(
        self, num_experts: int, experts: Experts, *, gemm: Gemm, shared: Layer | None = None
    ) -> Mixture:
        """Like `mixture`, given the `held` experts ready to run. Needed if some are offloaded."""
        raise lacks(self, "way to run experts that are not resident")
