"""Layers with FP8 and FP4 weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deepinfer_core.api import Layer, MlpWeights, MovableExperts, Rewritable, Weight
from deepinfer_nvidia.hopper.matmul import HopperTile, hopper_matmul
from deepinfer_nvidia.kernels.experts import list_picks
from deepinfer_nvidia.kernels.launch import Tile
from deepinfer_nvidia.v41 import tiles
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

    return Rewritable(run, (packed.words, packed.scales, bias))


def attention_output(grouped: Weight, groups: int, joined: Weight, *, rounded: bool) -> Layer:
    """Whatever makes a product's input also quantises it, unless it has to be filled up."""
    first, second = pack(grouped, matrices=groups), pack(joined)
    hands_on = groups * first.outputs == second.columns

    def run(x: Tensor) -> Tensor:
        if not (rounded and x.shape[1] == groups * first.columns and x.is_contiguous()):
            x = round_to_fp8(x, first.columns, groups)
        x = _dense(x, first, rounds=hands_on)
        return _dense(x if hands_on else round_to_fp8(x, second.columns), second)

    return Rewritable(run, (first.words, first.scales, second.words, second.scales))


def mlp(weights: MlpWeights) -> Layer:
    gate_up, down, limit = _pack_mlp(weights, 1)

    def run(x: Tensor) -> Tensor:
        activation = _dense(round_to_fp8(x, gate_up.columns), gate_up, limit=limit, rounds=True)
        return _dense(activation, down)

    return Rewritable(run, (gate_up.words, gate_up.scales, down.words, down.scales))


def experts(
    weights: MlpWeights, expected_picks: Callable[[Tensor], int] = Tensor.numel
) -> MovableExperts:
    gate_up, down, limit = _pack_mlp(weights, len(weights.down.data))

    def run(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        picks, lists = expert_ids.numel(), list_picks(expert_ids, len(down.words))
        expected = expected_picks(expert_ids)
        activation = _product(
            round_to_fp8(x, gate_up.columns),
            gate_up,
            x.new_empty(picks, gate_up.outputs),
            tiles.for_experts(expected, gate_up),
            limit=limit,
            rounds=True,
            lists=lists,
            factors=weights.contiguous(),
        )
        out = x.new_empty(picks, down.outputs)
        _product(activation, down, out, tiles.for_experts(expected, down), lists=lists)
        return out.view(*expert_ids.shape, down.outputs)

    return MovableExperts(run, (gate_up.words, gate_up.scales, down.words, down.scales))


def _pack_mlp(weights: MlpWeights, matrices: int) -> tuple[Packed, Packed, float]:
    return (
        pack(weights.gate_up, matrices=matrices, gated=True),
        pack(weights.down, matrices=matrices),
        math.inf if weights.limit is None else float(weights.limit),
    )


def _dense(
    x: Tensor, weight: Packed, *, dtype: torch.dtype | None = None, **options: Any
) -> Tensor:
    out = x.new_empty(len(x), len(weight.words) * weight.outputs, dtype=dtype)
    tile = tiles.for_dense(len(x), weight, widens=out.dtype != x.dtype)
    return _product(x, weight, out, tile, **options)


def _product(
    x: Tensor, weight: Packed, out: Tensor, tile: Tile | HopperTile, **options: Any
) -> Tensor:
    if isinstance(tile, HopperTile):
        return hopper_matmul(x, weight, out, tile, **options)
    return packed_matmul(x, weight, out, tile, **options)
