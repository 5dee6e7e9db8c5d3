"""Layers with packed weights. One half of an MLP may be plain, if its maker has skipped it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from deepinfer_core.api import Layer, MlpWeights, MovableExperts, Rewritable, Weight
from deepinfer_nvidia import tiles
from deepinfer_nvidia.kernels.experts import Ending, Endings, PickLists, expert_matmul, list_picks
from deepinfer_nvidia.kernels.launch import Tile
from deepinfer_nvidia.kernels.matmul import Gate, interleave, matmul
from deepinfer_nvidia.kernels.weight_only import weight_only_experts, weight_only_matmul

# These spill next to no registers. They have not been timed.
FEW_ROWS = Tile(16, 32, 256, 4, 4)
SOME_ROWS = Tile(64, 64, 128, 4, 3)
MANY_ROWS = Tile(128, 128, 64, 8, 3)


def takes(weights: MlpWeights) -> bool:
    return weights.gate_up.packed or weights.down.packed


def linear(
    weight: Weight, *, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Layer:
    run = partial(_product, weight, bias=bias, out_dtype=out_dtype)
    return Rewritable(run, (*weight.tensors.values(), bias), (weight.format, weight.group_size))


def mlp_halves(weights: MlpWeights) -> tuple[Layer, Layer]:
    gate_up = _interleave(weights.gate_up)
    activate = Rewritable.of(
        partial(_product, gate_up, gated=True, gate=Gate.of(weights)), linear(gate_up)
    )
    return activate, linear(weights.down)


def experts(weights: MlpWeights, expected_picks: Callable[[Tensor], int]) -> MovableExperts:
    gate_up, down, endings = _interleave(weights.gate_up), weights.down, Endings(weights)

    def run(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        lists = list_picks(expert_ids, len(down.data), few_in_place=True)
        by_expert = partial(_by_expert, expert_ids, lists, expected_picks(expert_ids))
        first, second = endings(weights)
        return by_expert(by_expert(x, gate_up, first), down, second).view(
            *expert_ids.shape, x.shape[1]
        )

    return MovableExperts(run, (*gate_up.tensors.values(), *down.tensors.values(), *endings.biases))


def _interleave(gate_up: Weight) -> Weight:
    for name, tensor in gate_up.tensors.items():
        if name != "order":
            interleave(tensor[..., None] if name == "row_scales" else tensor)
    return gate_up


def _product(
    weight: Weight,
    x: Tensor,
    *,
    bias: Tensor | None = None,
    gated: bool = False,
    gate: Gate | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    if not weight.packed:
        tile, _ = tiles.for_matmul(len(x), weight.data, can_stream=False)
        return matmul(x, weight.data, tile, gated=gated, gate=gate)
    if weight.order is not None:
        x = x.index_select(1, weight.order)
    tile = _tile(len(x), x.dtype)
    return weight_only_matmul(
        x, weight, tile, bias=bias, gated=gated, gate=gate, out_dtype=out_dtype
    )


def _by_expert(
    expert_ids: Tensor,
    lists: PickLists,
    picks: int,
    x: Tensor,
    weights: Weight,
    ending: Ending,
) -> Tensor:
    """x has a row for each token, or for each pick."""
    if not weights.packed:
        tile = tiles.for_experts(picks, weights.data)
        return expert_matmul(x, weights.data, lists, tile, ending)
    if weights.order is not None and len(x):
        # Each expert has its own order, so each pick needs its own row.
        orders = weights.order.index_select(0, expert_ids.flatten().clamp(min=0))
        x = x.gather(1, orders.view(len(x), -1).long()).view(-1, x.shape[1])
    # Some experts get more than their share, and a second tile would read the weights again.
    tile = _tile(2 * picks // len(weights.data), x.dtype)
    return weight_only_experts(x, weights, lists, tile, ending)


def _tile(rows: int, dtype: torch.dtype) -> Tile:
    if dtype == torch.float32:
        return tiles.FLOAT32
    return FEW_ROWS if rows <= 16 else SOME_ROWS if rows <= 128 else MANY_ROWS
