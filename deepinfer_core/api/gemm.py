"""Products with weights, and the way to the experts. The backend owns the weights' layout."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Layer = Callable[["Tensor"], "Tensor"]
"""Maps [T, in] to [T, out], each row by itself."""


@dataclass(frozen=True)
class Weight:
    """An [out, in] matrix, or a stack of them, as checkpoints store it. A backend may reuse it."""

    data: Tensor
    format: Literal["plain", "fp8", "fp4"] = "plain"
    scales: Tensor | None = None


@dataclass(frozen=True)
class MlpWeights:
    """down(silu(gate x) * up x)"""

    gate_up: Weight
    """The gate's rows, then the up projection's."""
    down: Weight


class Experts(Protocol):
    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """Return [T, k, d]: the output of each of a token's k experts.

        `expert_ids` is [T, k] int32 and `weights` [T, k] float32. A weight multiplies the
        expert's activation, before the down projection.
        """


class Gemm(ABC):
    @abstractmethod
    def linear(
        self, weight: Weight, *, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
    ) -> Layer:
        """The product accumulates in float32, and is rounded to `out_dtype` (default: as x)."""

    @abstractmethod
    def mlp(self, weights: MlpWeights) -> Layer: ...

    @abstractmethod
    def experts(self, weights: MlpWeights) -> Experts:
        """`weights` are stacks, one matrix for each expert."""


class Mixture(Protocol):
    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """Return [T, d]: a token's experts summed in float32 in slot order, then the shared one."""


class Dispatch(ABC):
    """Takes tokens to their experts and back."""

    @abstractmethod
    def mixture(
        self,
        num_experts: int,
        load: Callable[[range], MlpWeights],
        *,
        gemm: Gemm,
        shared: Layer | None = None,
    ) -> Mixture:
        """Make one MoE layer. `load` reads the experts that this process is to hold."""
