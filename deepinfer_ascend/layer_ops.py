"""Norms and the router."""

from __future__ import annotations

import torch_npu
from torch import Tensor

from deepinfer_core.reference import ReferenceLayerOps


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    if not len(x):
        return x
    # The operator takes one type, and a float32 gain must not be rounded.
    if gain.dtype != x.dtype:
        return rms_norm(x.float(), gain.float(), eps).to(x.dtype)
    normed: Tensor = torch_npu.npu_rms_norm(x.contiguous(), gain, eps)[0]
    return normed


class NpuLayerOps(ReferenceLayerOps):
    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return rms_norm(x, gain, eps)

    def route(self, logits: Tensor, top_k: int, *, renormalize: bool) -> tuple[Tensor, Tensor]:
        # torch-npu's fused routers have no rule for ties.
        falling, ids = logits.float().sort(descending=True, stable=True)
        weights = (falling[:, :top_k] if renormalize else falling).softmax(dim=-1)
        return ids[:, :top_k].int(), weights[:, :top_k]
