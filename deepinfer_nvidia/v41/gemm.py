"""Layers with FP8 and FP4 weights."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from deepinfer_core.api import Layer, MlpWeights, MovableExperts, Weight
from deepinfer_nvidia.kernels.experts import list_picks
from deepinfer_nvidia.kernels.launch import Tile
from deepinfer_nvidia.v41 import tiles
from deepinfer_nvidia.v41.hopper_matmul import hopper_matmul
from deepinfer_nvidia.v41.matmul import packed_matmul
from deepinfer_nvidia.v41.quantize import round_to_fp8
from deepinfer_nvidia.v41.weights import Packed, pack


def linear(
    weight: Weight,
    *,
    groups: int = 1,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Layer:
    """With several `groups`, the matrix is block-diagonal."""
    packed = pack(weight, matrices=groups)

    def run(x: Tensor) -> Tensor:
        rounded = round_to_fp8(x, packed.columns, groups)
        if bias is None:
            return _dense(rounded, packed, dtype=out_dtype)
        return (_dense(rounded, packed, dtype=torch.float32) + bias).to(out_dtype or x.dtype)

    return run


def mlp(weights: MlpWeights) -> Layer:
    gate_up, down, limit = _pack_mlp(weights, 1)
    return lambda x: _dense(_dense(round_to_fp8(x, gate_up.columns), gate_up, limit=limit), down)


def experts(weights: MlpWeights) -> MovableExperts:
    gate_up, down, limit = _pack_mlp(weights, len(weights.down.data))

    def run(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        picks, lists = expert_ids.numel(), list_picks(expert_ids, len(down.words))
        activation = _product(
            round_to_fp8(x, gate_up.columns),
            gate_up,
            x.new_empty(picks, gate_up.outputs),
            tiles.for_experts(picks, gate_up),
            limit=limit,
            lists=lists,
            factors=weights.contiguous(),
        )
        out = x.new_empty(picks, down.outputs)
        _product(activation, down, out, tiles.for_experts(picks, down), lists=lists)
        return out.view(*expert_ids.shape, down.outputs)

    return MovableExperts(run, (gate_up.words, gate_up.scales, down.words, down.scales))


def _pack_mlp(weights: MlpWeights, matrices: int) -> tuple[Packed, Packed, float]:
    return (
        pack(weights.gate_up, matrices=matrices, gated=True),
        pack(weights.down, matrices=matrices),
        math.inf if weights.limit is None else float(weights.limit),
    )


def _dense(
    x: Tensor, weight: Packed, *, limit: float | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    out = x.new_empty(len(x), len(weight.words) * weight.outputs, dtype=dtype)
    tile = tiles.for_dense(len(x), weight, widens=out.dtype != x.dtype)
    return _product(x, weight, out, tile, limit=limit)


def _product(x: Tensor, weight: Packed, out: Tensor, tile: Tile, **options: Any) -> Tensor:
    kernel = hopper_matmul if tile.warps == tiles.THREE_GROUPS else packed_matmul
    return kernel(x, weight, out, tile, **options)
