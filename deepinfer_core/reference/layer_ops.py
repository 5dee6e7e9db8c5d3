"""Norms and the router."""

from __future__ import annotations

import torch
from torch import Tensor

from deepinfer_core.api import LayerOps, Target
from deepinfer_core.reference.invariant import top_indices


def normalize(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Return the RMS norm over the last axis, in float32."""
    x = x.float()
    return x * torch.rsqrt((x * x).mean(dim=-1, keepdim=True) + eps) * gain


class ReferenceLayerOps(LayerOps):
    def __init__(self, target: Target) -> None:
        self.target = target

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return normalize(x, gain, eps).to(x.dtype)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, gain: Tensor, eps: float, *, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        total = (residual + (x if scale == 1 else x.float() * scale)).to(x.dtype)
        return self.rms_norm(total, gain, eps), total

    def route(self, logits: Tensor, top_k: int, *, renormalize: bool) -> tuple[Tensor, Tensor]:
        ids = top_indices(logits, top_k)
        masses = torch.exp(logits - logits.amax(dim=-1, keepdim=True))
        chosen = masses.gather(1, ids)
        return ids.int(), chosen / (chosen if renormalize else masses).sum(dim=-1, keepdim=True)
