"""Weights on their way from a checkpoint, through their format, to a backend."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Codes = Literal["plain", "fp8", "fp4", "e4m3", "e2m1", "int4"]
MatrixKind = Literal["linear", "router", "head", "stack"]
"""A stack holds all of a layer's experts in one tensor. Any other expert's matrix is `linear`."""


@dataclass(frozen=True)
class TensorPart:
    """The elements of a stored tensor from `start` on, such as one expert's in a stack of all."""

    name: str
    shape: tuple[int, ...]
    """That of the whole stored tensor."""
    start: int = 0


@dataclass(frozen=True)
class TensorSpec:
    """A tensor that the checkpoint must hold."""

    shape: tuple[int, ...]
    dtype: str | None = None
    """The safetensors type that it is stored and kept in. None: stored as any float type, and
    kept in the engine's."""
    on_host: bool = False
    """It stays out of the device's memory."""
    of_experts: int = field(default=0, compare=False)
    """If it belongs to routed experts, how many its layer has. A rank holds only some."""
    skipped: bool = field(default=False, compare=False)
    """It belongs to routed experts that most of a long prompt's tokens skip."""
    also: tuple[TensorPart, ...] = field(default=(), compare=False)
    """Where other ways of saving the model put it, if it is not under its own name."""
    tied_to: str | None = field(default=None, compare=False)
    """If the checkpoint holds only one of this tensor and that one, it serves as both."""
    transposed: bool = field(default=False, compare=False)
    """It is a matrix that is stored as [in, out], which an adapter's update must follow."""
    other_shapes: tuple[tuple[int, ...], ...] = field(default=(), compare=False)
    """Shapes that the same elements may be stored in."""
    bits: int | None = field(default=None, compare=False)
    """If it gives a packed matrix its values, the size of each on the device, but in float32."""
    dummy: float | tuple[int, ...] | None = field(default=None, compare=False)
    """What made-up weights have in every element, or in each, where random values would not do."""
    kept: float = field(default=1, compare=False)
    """The part of it that this rank keeps, under tensor parallelism."""


class Weights(Protocol):
    """The tensors that an architecture listed, already checked against the checkpoint."""

    def load(self, *names: str, dtype: torch.dtype | None = None) -> Tensor:
        """Read tensors into one new device tensor, joined along their first axis.

        `dtype` overrides the type that they are kept in. FP8 and E8M0 come as uint8.
        """

    def map(self, name: str) -> Tensor:
        """Return a read-only host tensor that is backed by the checkpoint's file."""


@dataclass(frozen=True)
class Weight:
    """An [out, in] matrix, or a stack of them, as checkpoints store it. A backend may reuse it.

    Two formats come with the feature `quantized_weights`. Both tensors are then uint8, `in` is a
    multiple of 32, and a scale byte b multiplies its values by 2 ** (b - 127):

    - fp8: E4M3 data [out, in], and scales [ceil(out / 32), in / 32], one for each 32 x 32 tile.
    - fp4: E2M1 data [out, in / 2], the even column in the low nibble, and scales [out, in / 32].

    A product with either takes bfloat16, and first quantises it as `LayerOps.quantize(x, "fp8")`.

    Three come with `packed_weights`. Their products take the input as it is, unless the weight
    says `may_round_input`. `data` is uint8: [out, in] for e4m3, and [out, in / 2], the even column
    in the low nibble, for e2m1 and int4. A value is its code, less its group's zero point if int4,
    times its group's scale, rounded to the input's type. `scales` is [out, ceil(in / group_size)]:
    floats, E4M3 as uint8, or None for 1. A backend may first round the scales of 4-bit codes to
    the input's type.
    """

    data: Tensor
    format: Codes = "plain"
    scales: Tensor | None = None
    borrowed: bool = False
    """The model goes on using `data`, so a backend must not change it, and should not copy it."""
    group_size: int = 0
    zeros: Tensor | None = None
    """uint8, in the shape of `scales`. None: 8."""
    row_scales: Tensor | None = None
    """[out] float32. Each multiplies its row's float32 sum, before any bias."""
    order: Tensor | None = None
    """[in] int32, for act-order. Column j of `data` takes column `order[j]` of the input."""
    may_round_input: bool = False
    """It is e4m3, and its checkpoint was made for FP8 activations. See `Gemm.rounds_inputs`."""

    @property
    def packed(self) -> bool:
        return self.format in ("e4m3", "e2m1", "int4")

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of one matrix."""
        rows, width = self.data.shape[-2:]
        return rows, 2 * width if self.format in ("fp4", "e2m1", "int4") else width

    def run_scales(self) -> Tensor:
        """Return the scales of fp8 or fp4 as [out, in / 32]: one for each run of a row."""
        assert self.scales is not None
        if self.format != "fp8":
            return self.scales
        return self.scales.repeat_interleave(32, -2)[..., : self.data.shape[-2], :]

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Those that it has, by field. In a stack, each has a row for each matrix."""
        names = "data", "scales", "zeros", "row_scales", "order"
        return {name: tensor for name in names if (tensor := getattr(self, name)) is not None}

    def with_tensors(self, tensors: Mapping[str, Any]) -> Weight:
        return replace(self, **tensors)

    def map(self, change: Callable[[Tensor], Tensor]) -> Weight:
        return self.with_tensors({name: change(tensor) for name, tensor in self.tensors.items()})


class Activation(NamedTuple):
    """g * sigmoid(alpha * (g + cubic * g ** 3)) * (u + up_offset), of a gate g and its `up` u.

    The default is SwiGLU. Any other comes with the feature `activations`.
    """

    alpha: float = 1.0
    cubic: float = 0.0
    up_offset: float = 0.0

    def features(self, limit: float | None) -> frozenset[str]:
        """Return what a backend needs for it, with the `limit` of `MlpWeights`."""
        needs = {"swiglu_limit": limit is not None, "activations": self != SWIGLU}
        return frozenset(name for name, needed in needs.items() if needed)


SWIGLU = Activation()
GELU = Activation(alpha=2 * math.sqrt(2 / math.pi), cubic=0.044715)
"""With the approximation by tanh, which is such a sigmoid."""


@dataclass(frozen=True)
class MlpWeights:
    """down(activation(gate x, up x))

    With quantised weights rounding is part of the model: each of the three products is rounded to
    bfloat16, and so, once, is the float32 activation, after an expert's weight has multiplied it.
    """

    gate_up: Weight
    """The gate's rows, then the up projection's."""
    down: Weight
    limit: float | None = None
    """Before the activation, the gate is cut to at most this, and `up` to within plus or minus
    this. It comes with the feature `swiglu_limit`."""
    activation: Activation = SWIGLU
    biases: tuple[Tensor, Tensor] | None = None
    """Only experts have them: [experts, rows], for `gate_up` and for `down`. An expert's weight
    multiplies the second too. They come with the feature `expert_biases`."""
    skipped: bool = False
    """As in `TensorSpec`. It may decide where experts lie, and changes no result."""

    def map(self, change: Callable[[Tensor], Tensor]) -> MlpWeights:
        biases = self.biases and (change(self.biases[0]), change(self.biases[1]))
        gate_up, down = self.gate_up.map(change), self.down.map(change)
        return replace(self, gate_up=gate_up, down=down, biases=biases)

    @property
    def features(self) -> frozenset[str]:
        """What it needs beyond the formats of its matrices."""
        return self.activation.features(self.limit).union(["expert_biases"] if self.biases else [])


class WeightFormat(ABC):
    """How a checkpoint stores a matrix. A name here is a module's, such as `mlp.up_proj`."""

    features: frozenset[str] = frozenset()
    """What the backends must provide for the weights that `load` returns."""

    @abstractmethod
    def tensors(self, name: str, shape: tuple[int, ...]) -> Mapping[str, TensorSpec]:
        """Return the tensors that hold an [out, in] matrix, or an [experts, out, in] stack."""

    @abstractmethod
    def load(self, names: Sequence[str], weights: Weights, dtype: torch.dtype) -> Weight:
        """Read matrices, joined along their first axis, for an engine that computes in `dtype`."""

    def load_stack(
        self, experts: Sequence[Sequence[str]], weights: Weights, dtype: torch.dtype
    ) -> Weight:
        """Like `load`, for the matrices of each of several experts."""
        joined = self.load([name for names in experts for name in names], weights, dtype)
        return joined.map(lambda tensor: tensor.unflatten(0, (len(experts), -1)))

    def ignores(self, tensor: str) -> bool:
        """As `Architecture.ignores`, for what this format's writers store beside the weights."""
        return False

    @abstractmethod
    def nbytes(self, rows: int, columns: int, element_bytes: int) -> float:
        """Return the size of a loaded matrix, given that of an element of the engine's dtype."""


class Quantization(Protocol):
    def __call__(self, name: str, kind: MatrixKind) -> WeightFormat | None:
        """Return the format of one of a checkpoint's matrices. None: it is not quantised."""
