"""Layers with FP8 and FP4 weights. Plain weights go to the kernels that all chips share."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from deepinfer_core.api import Layer, MlpWeights, MovableExperts, Rewritable, Weight
from deepinfer_nvidia.gemm import TritonGemm
from deepinfer_nvidia.kernels.experts import list_picks
from deepinfer_nvidia.sm100.matmul import Fp8, activation, product
from deepinfer_nvidia.sm100.weights import Tiled, to_tiles
from deepinfer_nvidia.v41.quantize import to_codes


class BlockScaledGemm(TritonGemm):
    def encoder(self) -> None:
        """Even on Hopper, where it can be tried by name, its experts take only bfloat16."""

    def linear(
        self, weight: Weight, *, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
    ) -> Layer:
        if weight.format == "plain":
            return super().linear(weight, bias=bias, out_dtype=out_dtype)
        tiled, dtype = to_tiles(weight), out_dtype or torch.bfloat16

        def run(x: Tensor) -> Tensor:
            if bias is None:
                return product(_to_fp8(x), tiled, dtype=dtype)
            return (product(_to_fp8(x), tiled, dtype=torch.float32) + bias).to(dtype)

        return Rewritable(run, (tiled.codes, tiled.scales, bias))

    def block_diagonal(self, weight: Weight, groups: int) -> Layer:
        if weight.format == "plain":
            return super().block_diagonal(weight, groups)
        tiled = to_tiles(weight, matrices=groups)
        return Rewritable(lambda x: product(_to_fp8(x), tiled), (tiled.codes, tiled.scales))

    def mlp(self, weights: MlpWeights) -> Layer:
        if weights.down.format == "plain":
            return super().mlp(weights)
        gate_up, down, limit = _tile_mlp(weights, 1)
        tensors = gate_up.codes, gate_up.scales, down.codes, down.scales
        return Rewritable(lambda x: product(activation(_to_fp8(x), gate_up, limit), down), tensors)

    def movable_experts(self, weights: MlpWeights) -> MovableExperts:
        if weights.down.format == "plain":
            return super().movable_experts(weights)
        gate_up, down, limit = _tile_mlp(weights, len(weights.down.data))

        def run(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
            lists, factors = list_picks(expert_ids, len(down.codes)), weights.contiguous()
            picks = self.expected_picks(expert_ids)
            hidden = activation(
                _to_fp8(x), gate_up, limit, lists=lists, expected_picks=picks, factors=factors
            )
            out = product(hidden, down, lists=lists, expected_picks=picks)
            return out.view(*expert_ids.shape, down.outputs)

        return MovableExperts(run, (gate_up.codes, gate_up.scales, down.codes, down.scales))


def _to_fp8(x: Tensor) -> Fp8:
    return Fp8(*to_codes(x, "fp8"))


def _tile_mlp(weights: MlpWeights, matrices: int) -> tuple[Tiled, Tiled, float]:
    return (
        to_tiles(weights.gate_up, matrices=matrices, gated=True),
        to_tiles(weights.down, matrices=matrices),
        math.inf if weights.limit is None else float(weights.limit),
    )
