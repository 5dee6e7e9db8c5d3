"""Norms and routers."""

from __future__ import annotations

import torch
from torch import Tensor

from deepinfer_core.api import (
    Engram,
    EngramSpec,
    GroupedRouting,
    HyperConnection,
    HyperConnectionSpec,
    LayerOps,
    Target,
)
from deepinfer_core.reference.invariant import normalize, sigmoid, softplus, top_indices
from deepinfer_core.reference.quantize import Format, quantize
from deepinfer_core.reference.v41.residual import (
    ReferenceEngram,
    ReferenceHyperConnection,
    weighted_sum,
)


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

    def route_grouped(
        self, logits: Tensor, top_k: int, bias: Tensor, rule: GroupedRouting
    ) -> tuple[Tensor, Tensor]:
        scores = sigmoid(logits)
        ranked = (scores + bias).unflatten(1, (rule.groups, -1))
        if rule.top_groups < rule.groups:
            best = top_indices(ranked.topk(2).values.sum(dim=-1), rule.top_groups)
            floor = torch.full_like(ranked[..., 0], -torch.inf).scatter(1, best, 0.0)
            ranked = ranked + floor[..., None]
        ids = top_indices(ranked.flatten(1), top_k)
        chosen = scores.gather(1, ids)
        if rule.renormalize:
            chosen = chosen / (chosen.sum(dim=-1, keepdim=True) + 1e-20)
        return ids.int(), chosen * rule.scale

    def route_biased(
        self, logits: Tensor, top_k: int, biases: Tensor, is_media: Tensor | None, *, scale: float
    ) -> tuple[Tensor, Tensor]:
        scores = softplus(logits).sqrt()
        ids = top_indices(scores + biases[0 if is_media is None else is_media.long()], top_k)
        chosen = scores.gather(1, ids)
        return ids.int(), chosen / (chosen.sum(dim=-1, keepdim=True) + 1e-20) * scale

    def quantize(self, x: Tensor, format: Format) -> tuple[Tensor, Tensor]:
        return quantize(x, format)

    def hyper_connection(self, spec: HyperConnectionSpec) -> HyperConnection:
        return ReferenceHyperConnection(spec, self, invariant=self.target.invariant)

    def collapse(self, streams: Tensor, weights: Tensor) -> Tensor:
        return weighted_sum(streams, weights[..., None]).to(streams.dtype)

    def engram(self, spec: EngramSpec) -> Engram:
        return ReferenceEngram(spec)
