"""Layers with FP8 and FP4 weights, for chips without Hopper's tensor cores."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from deepinfer_core.api import Layer, MlpWeights, MovableExperts, Rewritable, Weight
from deepinfer_nvidia.kernels.experts import list_picks
from deepinfer_nvidia.v41.matmul import PackedProduct


def linear(
    weight: Weight,
    *,
    groups: int = 1,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Layer:
    """With several `groups`, the matrix is block-diagonal."""
    product = PackedProduct(weight, groups)

    def run(x: Tensor) -> Tensor:
        if bias is None:
            return product(x, dtype=out_dtype)
        return (product(x, dtype=torch.float32) + bias).to(out_dtype or x.dtype)

    return Rewritable(run, (*product.tensors, bias))


def mlp(weights: MlpWeights) -> Layer:
    gate_up, down = _mlp_products(weights, 1)
    return Rewritable(lambda x: down(gate_up(x)), (*gate_up.tensors, *down.tensors))


def experts(
    weights: MlpWeights, expected_picks: Callable[[Tensor], int] = Tensor.numel
) -> MovableExperts:
    gate_up, down = _mlp_products(weights, len(weights.down.data))

    def run(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        lists, expected = list_picks(expert_ids, len(down.tensors[0])), expected_picks(expert_ids)
        activation = gate_up(x, lists=lists, expected_picks=expected, factors=weights.contiguous())
        outputs: Tensor = down(activation, lists=lists, expected_picks=expected)
        return outputs.view(*expert_ids.shape, outputs.shape[-1])

    return MovableExperts(run, (*gate_up.tensors, *down.tensors))


def _mlp_products(weights: MlpWeights, matrices: int) -> tuple[PackedProduct, PackedProduct]:
    limit = math.inf if weights.limit is None else float(weights.limit)
    return PackedProduct(weights.gate_up, matrices, limit), PackedProduct(weights.down, matrices)
