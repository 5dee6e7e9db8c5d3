"""Layers with packed weights whose input stays as it is. Each matrix gets the best kernel for it.

One half of an MLP may be plain, if its maker has skipped it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from deepinfer_core.api import Layer, MlpWeights, MovableExperts, Rewritable, Weight
from deepinfer_nvidia import tiles
from deepinfer_nvidia.csrc.four_bit import FourBitProduct
from deepinfer_nvidia.csrc.four_bit_weights import Layout
from deepinfer_nvidia.kernels.experts import Ending, PickLists, expert_matmul, list_picks
from deepinfer_nvidia.kernels.launch import Tile, is_hopper
from deepinfer_nvidia.kernels.matmul import Gate, interleave, matmul
from deepinfer_nvidia.kernels.weight_only import (
    gather_columns,
    weight_only_experts,
    weight_only_matmul,
)

# The Triton kernel's. They spill next to no registers, and have not been tuned.
FEW_ROWS = Tile(16, 32, 256, 4, 4)
SOME_ROWS = Tile(64, 64, 128, 4, 3)
MANY_ROWS = Tile(128, 128, 64, 8, 3)


class Product(Protocol):
    """A kernel with its own layout of a matrix, or of a stack of experts, and of any biases.

    The columns of x are in the weight's `order`. For experts it has a row for each token or each
    pick, and `factors` are those of `Ending`.
    """

    tensors: tuple[Tensor, ...]

    def dense(self, x: Tensor, out_dtype: torch.dtype | None) -> Tensor: ...

    def by_expert(self, x: Tensor, lists: PickLists, factors: Tensor, expected: int) -> Tensor: ...


def takes(weights: MlpWeights) -> bool:
    return weights.gate_up.packed or weights.down.packed


def linear(
    weight: Weight,
    dtype: torch.dtype,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Layer:
    return _layer(_product(weight, dtype, bias), weight, out_dtype)


def mlp_halves(weights: MlpWeights, dtype: torch.dtype) -> tuple[Layer, Layer]:
    gate_up = _product(weights.gate_up, dtype, gated=True, gate=Gate.of(weights))
    return _layer(gate_up, weights.gate_up), linear(weights.down, dtype)


def experts(
    weights: MlpWeights, dtype: torch.dtype, expected_picks: Callable[[Tensor], int]
) -> MovableExperts:
    first_biases, second_biases = weights.biases or (None, None)
    gate_up = _product(weights.gate_up, dtype, first_biases, gated=True, gate=Gate.of(weights))
    down, count = _product(weights.down, dtype, second_biases), len(weights.down.data)
    orders = weights.gate_up.order, weights.down.order

    def run(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        lists, factors = list_picks(expert_ids, count, few_in_place=True), weights.contiguous()
        for product, order in zip((gate_up, down), orders, strict=True):
            if order is not None:
                x = gather_columns(x, order, expert_ids)
            x = product.by_expert(x, lists, factors, expected_picks(expert_ids))
        return x.view(*expert_ids.shape, x.shape[1])

    ordered = (order for order in orders if order is not None)
    return MovableExperts(run, (*gate_up.tensors, *down.tensors, *ordered))


def _layer(product: Product, weight: Weight, out_dtype: torch.dtype | None = None) -> Layer:
    order = weight.order

    def run(x: Tensor) -> Tensor:
        return product.dense(x if order is None else gather_columns(x, order), out_dtype)

    return Rewritable(run, (*product.tensors, order), (weight.format, weight.group_size))


def _product(
    weight: Weight,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
    gate: Gate | None = None,
) -> Product:
    if dtype == torch.bfloat16 and is_hopper(weight.data.device) and (layout := Layout.of(weight)):
        return FourBitProduct(weight, layout, bias, gated=gated, gate=gate)
    return _TritonProduct(weight, bias, gated=gated, gate=gate)


class _TritonProduct:
    def __init__(
        self, weight: Weight, bias: Tensor | None, *, gated: bool, gate: Gate | None
    ) -> None:
        self._weight, self._bias, self._gated, self._gate = weight, bias, gated, gate
        by_row = weight.data, weight.scales, weight.zeros, weight.row_scales, bias
        self.tensors = tuple(tensor for tensor in by_row if tensor is not None)
        for tensor in self.tensors if gated else ():
            interleave(tensor if tensor.dim() == weight.data.dim() else tensor[..., None])

    def dense(self, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        weight, bias, gated, gate = self._weight, self._bias, self._gated, self._gate
        if not weight.packed:
            tile, _ = tiles.for_matmul(len(x), weight.data, can_stream=False)
            return matmul(x, weight.data, tile, gated=gated, gate=gate)
        tile = _tile(len(x), x.dtype)
        return weight_only_matmul(
            x, weight, tile, bias=bias, gated=gated, gate=gate, out_dtype=out_dtype
        )

    def by_expert(self, x: Tensor, lists: PickLists, factors: Tensor, expected: int) -> Tensor:
        weights, weighs = self._weight, self._gated or self._bias is not None
        ending = Ending(factors if weighs else None, self._bias, self._gated, self._gate)
        if not weights.packed:
            tile = tiles.for_experts(expected, weights.data)
            return expert_matmul(x, weights.data, lists, tile, ending)
        # Some experts get more than their share, and a second tile would read the weights again.
        tile = _tile(2 * expected // len(weights.data), x.dtype)
        return weight_only_experts(x, weights, lists, tile, ending)


def _tile(rows: int, dtype: torch.dtype) -> Tile:
    if dtype == torch.float32:
        return tiles.FLOAT32
    return FEW_ROWS if rows <= 16 else SOME_ROWS if rows <= 128 else MANY_ROWS
