"""Products with weights, and the way to the experts. The backend owns the weights' layout."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

from deepinfer_core.api.errors import lacks

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Layer = Callable[["Tensor"], "Tensor"]
"""Maps [T, in] to [T, out], each row by itself. The input may be a slice of wider rows."""


@dataclass(frozen=True)
class Weight:
    """An [out, in] matrix, or a stack of them, as checkpoints store it. A backend may reuse it.

    Two formats come with the feature `quantized_weights`. Both tensors are then uint8, `in` is a
    multiple of 32, and a scale byte b multiplies its values by 2 ** (b - 127):

    - fp8: E4M3 data [out, in], and scales [ceil(out / 32), in / 32], one for each 32 x 32 tile.
    - fp4: E2M1 data [out, in / 2], the even column in the low nibble, and scales [out, in / 32].

    A product with either takes bfloat16, and first quantises it as `LayerOps.quantize(x, "fp8")`.
    """

    data: Tensor
    format: Literal["plain", "fp8", "fp4"] = "plain"
    scales: Tensor | None = None
    borrowed: bool = False
    """The model goes on using `data`, so a backend must not change it, and should not copy it."""


@dataclass(frozen=True)
class MlpWeights:
    """down(silu(gate x) * up x)

    With quantised weights rounding is part of the model: each of the three products is rounded to
    bfloat16, and so, once, is the float32 activation, after an expert's weight has multiplied it.
    """

    gate_up: Weight
    """The gate's rows, then the up projection's."""
    down: Weight
    limit: float | None = None
    """Before the activation, the gate is cut to at most this, and `up` to within plus or minus
    this. It comes with the feature `swiglu_limit`."""


class Experts(Protocol):
    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """Return [T, k, d]: the output of each of a token's k experts.

        `expert_ids` is [T, k] int32 and `weights` [T, k] float32. A weight multiplies the
        expert's activation, before the down projection. An id of -1 names no expert, and its row
        of the result may hold anything.
        """


@dataclass(frozen=True)
class MovableExperts:
    """`Experts` that can be replaced, one by one and in place, by those of another rank."""

    run: Experts
    tensors: Sequence[Tensor]
    """All that makes the experts what they are, scales too. Each has a row for each expert."""
    refresh: Callable[[], None] = lambda: None
    """Called after rows were overwritten. Captured graphs must stay valid."""

    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        return self.run(x, expert_ids, weights)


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

    def movable_experts(self, weights: MlpWeights) -> MovableExperts:
        """Like `experts`. Needed with `eplb_interval`."""
        raise lacks(self, "experts that can move")

    def block_diagonal(self, weight: Weight, groups: int) -> Layer:
        """Map [T, groups * in] to [T, out]: the g-th share of the rows takes the g-th of x.

        `weight` is plain or fp8, and `out / groups` is a multiple of 32. Needed for the feature
        `block_diagonal`.
        """
        raise lacks(self, "block-diagonal product")

    def attention_output(
        self, grouped: Weight, groups: int, joined: Weight, *, rounded: bool = False
    ) -> Layer:
        """`block_diagonal` and then `linear`. A `rounded` input is already quantised to FP8."""
        first, second = self.block_diagonal(grouped, groups), self.linear(joined)
        return lambda x: second(first(x))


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
