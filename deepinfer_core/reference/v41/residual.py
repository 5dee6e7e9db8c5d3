"""Hyper-connections and Engram."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from deepinfer_core.api import (
    Batch,
    Engram,
    EngramSpec,
    HyperConnection,
    HyperConnectionSpec,
    LayerOps,
    Residual,
)
from deepinfer_core.reference.host import expect_random_reads
from deepinfer_core.reference.invariant import matmul, sigmoid
from deepinfer_core.reference.quantize import dequantize


def weighted_sum(streams: Tensor, weights: Tensor) -> Tensor:
    """Sum [T, n, ...] over n, in order and in float32. `weights` broadcasts against it."""
    first, *rest = (streams * weights).unbind(1)
    return sum(rest, first)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt((x * x).mean(dim=-1, keepdim=True) + eps)


class ReferenceHyperConnection(HyperConnection):
    def __init__(self, spec: HyperConnectionSpec, ops: LayerOps, *, invariant: bool) -> None:
        self.spec = spec
        self._ops = ops
        self._invariant = invariant

    def enter(self, streams: Tensor, pre: Tensor) -> tuple[Tensor, Residual]:
        spec, n = self.spec, streams.shape[1]
        x = streams.flatten(1).float()
        mixes = matmul(x, spec.projection, invariant=self._invariant)
        parts = (mixes * _inverse_rms(x, spec.norm_eps)).split([n, n, n * n], dim=1)
        next_pre, post, comb = (
            part * scale + base
            for part, scale, base in zip(
                parts, spec.scales, spec.base.split([n, n, n * n]), strict=True
            )
        )
        residual = Residual(
            streams,
            pre=sigmoid(next_pre) + spec.eps,
            post=2 * sigmoid(post),
            comb=self._sinkhorn(comb.unflatten(1, (n, n))),
        )
        collapsed = self._ops.collapse(streams, pre)
        return self._ops.rms_norm(collapsed, spec.gain, spec.norm_eps), residual

    def leave(self, output: Tensor, residual: Residual) -> Tensor:
        mixed = weighted_sum(residual.streams[:, :, None], residual.comb[..., None])
        return (residual.post[..., None] * output[:, None] + mixed).to(output.dtype)

    def _sinkhorn(self, logits: Tensor) -> Tensor:
        eps = self.spec.eps
        comb = torch.exp(logits - logits.amax(2, keepdim=True))
        comb = comb / comb.sum(2, keepdim=True) + eps
        for axis in [1] + [2, 1] * (self.spec.iterations - 1):
            comb /= comb.sum(axis, keepdim=True).add_(eps)
        return comb


class ReferenceEngram(Engram):
    def __init__(self, spec: EngramSpec) -> None:
        self.spec = spec
        device = spec.token_map.device
        self._primes = torch.tensor(spec.primes, device=device)
        sizes = self._primes.flatten()
        self._offsets = sizes.cumsum(0) - sizes
        expect_random_reads(spec.table, spec.scales)

    def hash(self, batch: Batch) -> Tensor:
        spec = self.spec
        hashed = torch.zeros_like(batch.positions)
        cut = torch.zeros_like(batch.positions, dtype=torch.bool)
        hashes = []
        for back, multiplier in enumerate(spec.multipliers):
            tokens = batch.history[batch.token_rows, (batch.positions - back).clamp(min=0)]
            cut = cut | (batch.positions < back) | (tokens < 0)
            values = torch.where(cut, spec.pad, spec.token_map[tokens.clamp(min=0)])
            hashed = hashed ^ (values * multiplier)
            hashes.append(hashed)
        return (torch.stack(hashes[1:], 1)[..., None] % self._primes).flatten(1) + self._offsets

    def fetch(self, rows: Tensor) -> Callable[[], Tensor]:
        # This waits for the device, which is why the reference cannot be captured.
        wanted = rows.cpu()
        codes, scales = (t[wanted].to(rows.device) for t in (self.spec.table, self.spec.scales))
        return lambda: dequantize(codes, scales, "fp8").flatten(1).to(self.spec.dtype)

    def gate(self, streams: Tensor, keys_value: Tensor, is_media: Tensor) -> Tensor:
        spec, x = self.spec, streams.float()
        keys, value = keys_value.float().split([x.shape[1], 1], dim=1)
        scale = _inverse_rms(x, spec.eps) * _inverse_rms(keys, spec.eps) * x.shape[2] ** -0.5
        match = (x * spec.gain * keys).sum(dim=-1, keepdim=True) * scale
        gate = sigmoid(match.abs().clamp(min=1e-6).sqrt().copysign(match))
        return torch.where(is_media[:, None, None], streams, (x + gate * value).to(streams.dtype))
