"""Dense feed-forward layers: down(activation(gate x, up x))."""

from __future__ import annotations

import torch
from torch import Tensor

from deepinfer_core.api import (
    GELU,
    SWIGLU,
    Activation,
    BuildContext,
    Layer,
    MlpWeights,
    Rewritable,
    TensorGroup,
)
from deepinfer_core.layers.linear import Linear
from deepinfer_core.layers.matrix import Matrix
from deepinfer_core.layers.module import Module, Operation
from deepinfer_core.layers.share import Share

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class MLP(Operation):
    """The backend fuses the activation with the products. The options are those of `MlpWeights`."""

    _shares: tuple[Share, Share] | None = None

    def __init__(
        self,
        gate_up: Matrix,
        down: Matrix,
        *,
        limit: float | None = None,
        activation: Activation = SWIGLU,
    ) -> None:
        self.gate_up, self.down, self.limit, self.activation = gate_up, down, limit, activation
        self.features = activation.features(limit)

    def split(self, group: TensorGroup) -> None:
        if self.gate_up.splits and self.down.splits:
            inner, outer = self._shares = (
                Share(group, self.down.columns),
                Share(group, self.down.rows),
            )
            gate = inner.rows
            self.gate_up.keep(gate, range(inner.total + gate.start, inner.total + gate.stop))
            self.down.keep(outer.rows)

    def make(self, context: BuildContext) -> Layer:
        gate_up, down = self.gate_up.read_kept(context), self.down.read_kept(context)
        weights = MlpWeights(gate_up, down, self.limit, self.activation)
        if not self._shares:
            return context.backends.gemm.mlp(weights)
        halves = context.backends.gemm.mlp_halves(weights)
        return Rewritable.chain(*map(Share.gathering, self._shares, halves))

    def __call__(self, x: Tensor) -> Tensor:
        return self.run(x)


class UnfusedMLP(Module):
    """Two linear layers, which may have biases, and the activation between them."""

    def __init__(self, gate_up: Linear, down: Linear) -> None:
        self.gate_up, self.down = gate_up, down

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).float().chunk(2, dim=1)
        # On the CPU, the bits of PyTorch's own silu depend on where in a tensor an element lies.
        return self.down((gate / (1 + torch.exp(-gate)) * up).to(x.dtype))


def gated_mlp(
    name: str, width: int, inner: int, *, bias: bool = False, activation: Activation = SWIGLU
) -> MLP | UnfusedMLP:
    """Return the MLP whose matrices are `gate_proj`, `up_proj` and `down_proj` under `name`."""
    gate, up, down = (f"{name}.{projection}" for projection in PROJECTIONS)
    first, second = (width, {gate: inner, up: inner}), (inner, {down: width})
    if bias:
        assert activation == SWIGLU
        return UnfusedMLP(Linear(*first, bias=True), Linear(*second, bias=True))
    return MLP(Matrix(*first), Matrix(*second), activation=activation)


def gelu(x: Tensor) -> Tensor:
    """By the approximation with tanh. Unlike PyTorch's, it is batch-invariant on the CPU."""
    return x / (1 + torch.exp(-GELU.alpha * (x + GELU.cubic * x * x * x)))
