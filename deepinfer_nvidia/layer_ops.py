"""Norms and the router."""

from __future__ import annotations

from torch import Tensor

from deepinfer_core.api import LayerOps, Target
from deepinfer_nvidia.kernels.experts import route
from deepinfer_nvidia.kernels.norm import rms_norm


class TritonLayerOps(LayerOps):
    def __init__(self, target: Target) -> None:
        self.target = target

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return rms_norm(x, gain, eps)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, gain: Tensor, eps: float, *, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        residual = residual.contiguous()
        return rms_norm(x, gain, eps, residual=residual, scale=scale), residual

    def route(self, logits: Tensor, top_k: int, *, renormalize: bool) -> tuple[Tensor, Tensor]:
        return route(logits, top_k, renormalize=renormalize)
