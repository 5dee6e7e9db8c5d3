"""What the formats share: they read one matrix each, and are joined and stacked alike."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from deepinfer_core.api import StartupError, TensorSpec, Weight, WeightFormat, Weights
from deepinfer_core.reference import weight_values

# Activations are scaled token by token or not at all, and the KV cache is not scaled.
_ACTIVATION_SCALES = frozenset(
    f"{what}_{parameter}"
    for what in ("input", "activation", "output", "q", "k", "v", "kv")
    for parameter in ("scale", "global_scale", "zero_point")
)


class PackedFormat(WeightFormat):
    """In float32 it gives a plain matrix of the values that the codes stand for."""

    features = frozenset({"packed_weights"})
    bits: ClassVar[int]
    redundant: ClassVar[frozenset[str]] = frozenset()
    """Tensors that a matrix may have beside those that are read, by the ends of their names."""

    @abstractmethod
    def read(self, name: str, weights: Weights) -> Weight:
        """Return one packed matrix, or one stack."""

    @abstractmethod
    def scale_bytes(self, columns: int) -> float:
        """Return the size of a loaded row's scales and zero points."""

    def load(self, names: Sequence[str], weights: Weights, dtype: torch.dtype) -> Weight:
        parts = [self.read(name, weights) for name in names]
        first, orders = parts[0], [part.order for part in parts]
        for name, order in zip(names, orders, strict=True):
            if order is not None and first.order is not None and not order.equal(first.order):
                raise StartupError(
                    f"{names[0]} and {name} are loaded as one, but differ in their act-order"
                )
        joined = {
            field: torch.cat([part.tensors[field] for part in parts]) if parts[1:] else tensor
            for field, tensor in first.tensors.items()
            if field != "order"
        }
        weight = first.with_tensors(joined).map(Tensor.contiguous)
        return Weight(weight_values(weight)) if dtype == torch.float32 else weight

    def load_stack(
        self, experts: Sequence[Sequence[str]], weights: Weights, dtype: torch.dtype
    ) -> Weight:
        """One expert at a time, since each has its own act-order and needs room to be repacked."""
        stack = None
        for index, names in enumerate(experts):
            one = self.load(names, weights, dtype)
            stack = stack or one.map(lambda tensor: tensor.new_empty(len(experts), *tensor.shape))
            for field, tensor in one.tensors.items():
                stack.tensors[field][index] = tensor
        assert stack
        return stack

    def nbytes(self, rows: int, columns: int, element_bytes: int) -> float:
        if element_bytes == 4:
            return 4 * rows * columns
        return rows * (columns * self.bits / 8 + self.scale_bytes(columns))

    def ignores(self, tensor: str) -> bool:
        end = tensor.rpartition(".")[2]
        return end in _ACTIVATION_SCALES or end in self.redundant


def scales_spec(*shapes: tuple[int, ...]) -> TensorSpec:
    """Scales of any float type. Writers differ in which axes of length 1 they keep."""
    return TensorSpec(shapes[0], other_shapes=shapes[1:], dummy=2**-10)


def tensor_scale_spec(stack: Sequence[int]) -> TensorSpec:
    """One scale for a matrix, or for each matrix of a stack."""
    return scales_spec((*stack, 1), (*stack,), (*stack, 1, 1))


def read_floats(name: str, weights: Weights) -> Tensor:
    return weights.load(name, dtype=torch.float32)


def with_row_scales(weight: Weight, scales: Tensor) -> Weight:
    """Give each row a scale, from one for each row or one for each matrix."""
    *stack, rows, _ = weight.data.shape
    return replace(weight, row_scales=scales.reshape(*stack, -1).expand(*stack, rows))


def count_groups(size: int, group: int | None) -> int:
    """The last group may be short. None: one group takes all."""
    return -(-size // (group or size))


def require_multiple(name: str, what: str, size: int, step: int) -> None:
    if size % step:
        raise StartupError(f"{name} has {size} {what}, and its format needs a multiple of {step}")
