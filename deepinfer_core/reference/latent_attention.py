"""Latent attention in its absorbed form: dense attention with one key head, the cache's entry."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from deepinfer_core.api import (
    Batch,
    DenseAttention,
    LatentAttention,
    LatentAttentionSpec,
    LatentLayer,
    StateSpec,
    Target,
)
from deepinfer_core.reference.invariant import batched_matmul, normalize


class ReferenceLatentAttention(LatentAttention):
    """A page is [slot, channel]. `dense` has one key head, as wide as an entry."""

    def __init__(self, spec: LatentAttentionSpec, dense: DenseAttention, target: Target) -> None:
        self.spec, self._dense, self._invariant = spec, dense, target.invariant
        self.page_size, self.captures_prompts = dense.page_size, dense.captures_prompts
        self.cache = StateSpec((self.page_size, spec.latent_dim + spec.rope_dim), target.dtype)

    def plan(self, batch: Batch) -> tuple[Tensor, Any]:
        return batch.positions, self._dense.plan(batch)

    def store(self, kv: Tensor, layer: LatentLayer, cache: Tensor, batch: Batch) -> None:
        latents, keys = kv.split([self.spec.latent_dim, self.spec.rope_dim], dim=1)
        turned = self._rotate(keys, layer.table[batch.positions])
        entries = torch.cat([normalize(latents, layer.gain, layer.eps), turned], dim=1)
        cache.flatten(0, 1)[batch.slots] = entries.to(cache.dtype)

    def attend(self, queries: Tensor, layer: LatentLayer, cache: Tensor, plan: Any) -> Tensor:
        spec, (positions, dense_plan) = self.spec, plan
        plain, rotary = queries.split([spec.nope_dim, spec.rope_dim], dim=2)
        key_up, value_up = layer.up.float().split([spec.nope_dim, spec.value_dim], dim=1)
        turned = self._rotate(rotary, layer.table[positions, None])
        absorbed = torch.cat([self._by_head(plain, key_up), turned], dim=2).to(queries.dtype)
        keys_and_values = cache[:, :, None, None].expand(-1, -1, 2, 1, -1)
        mixed = self._dense.attend(absorbed, keys_and_values, dense_plan)
        return self._by_head(mixed[..., : spec.latent_dim], value_up.mT).to(queries.dtype)

    def _rotate(self, x: Tensor, angles: Tensor) -> Tensor:
        """Pairs come out in halves, whichever way they came in: queries and keys alike."""
        low, high = (x[..., 0::2], x[..., 1::2]) if self.spec.interleaved else x.chunk(2, dim=-1)
        cos, sin = angles.chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    def _by_head(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Return [T, heads, in] times [heads, in, out], in float32."""
        rows = x.transpose(0, 1).float().contiguous()
        product = batched_matmul(rows, matrices) if self._invariant else rows @ matrices
        return product.transpose(0, 1)
