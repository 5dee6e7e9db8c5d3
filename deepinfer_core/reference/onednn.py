"""Float32 products on the CPU, with weights packed once for oneDNN.

A BLAS repacks the weight in every call. With the few rows of a decode step, that costs about as
much as the product itself.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from deepinfer_core.api import Layer, Rewritable, Target, Weight
from deepinfer_core.reference.gemm import ReferenceGemm
from deepinfer_core.reference.invariant import TILE_ROWS, by_tiles

FEW_ROWS = 32


def why_unsupported(target: Target) -> str | None:
    if target.platform.device.type != "cpu":
        return "runs only on the CPU"
    if target.dtype != torch.float32:
        return "supports only float32"
    if not hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
        return "this build of PyTorch has no oneDNN"
    return None


class OneDnnGemm(ReferenceGemm):
    def linear(
        self, weight: Weight, *, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
    ) -> Layer:
        # `product` must not refer to `weight`, which would keep the unpacked copy in memory.
        packed, borrowed = weight.data, weight.borrowed
        if weight.format != "plain":
            return super().linear(weight, bias=bias, out_dtype=out_dtype)
        if not borrowed:
            packed = torch.ops.mkldnn._reorder_linear_weight(packed, TILE_ROWS)

        def product(x: Tensor) -> Tensor:
            if borrowed and bias is None and 1 < len(x) <= FEW_ROWS:
                # oneDNN packs its second operand for each call, so that should be the small one.
                return _linear(packed, x, None).T.contiguous()
            return _linear(x, packed, bias)

        run = partial(by_tiles, product) if self.invariant else product
        return Rewritable(run, (packed, bias))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return y
