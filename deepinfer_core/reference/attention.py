"""Paged causal attention."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from deepinfer_core.api import (
    AttentionBackend,
    Batch,
    DeltaRule,
    DeltaRuleSpec,
    DenseAttention,
    DenseAttentionSpec,
    LatentAttention,
    LatentAttentionSpec,
    Rotary,
    SparseAttention,
    SparseAttentionSpec,
    StateSpec,
    Target,
)
from deepinfer_core.reference.delta_rule import ReferenceDeltaRule
from deepinfer_core.reference.invariant import batched_matmul, normalize
from deepinfer_core.reference.latent_attention import ReferenceLatentAttention
from deepinfer_core.reference.v41.sparse_attention import ReferenceSparseAttention

# In invariant mode a tile has this many tokens, and takes this many keys at a time.
FIXED_TOKENS = 8
FIXED_KEYS = 64
# Otherwise a tile is as long as it can be, up to this.
MAX_TOKENS = 256
# Tiles are gathered in groups of about this many keys, which stay in the CPU's cache.
GROUP_KEYS = 2048


class _Tile(NamedTuple):
    """Consecutive tokens of one sequence."""

    num_tokens: int
    num_keys: int
    first_token: int
    row: int


@dataclass(frozen=True)
class _Group:
    """n tiles, padded to q tokens and k keys by repeating their last."""

    tokens: Tensor
    """[n, q]"""
    slots: Tensor
    """[n, k]"""
    mask: Tensor
    """[n, 1, q * heads in a group, k] 0 where the key is visible, else minus infinity."""


class ReferenceAttention(AttentionBackend):
    def __init__(self, target: Target) -> None:
        self.target = target

    def dense(self, spec: DenseAttentionSpec) -> DenseAttention:
        return ReferenceDenseAttention(spec, self.target)

    def delta_rule(self, spec: DeltaRuleSpec) -> DeltaRule:
        return ReferenceDeltaRule(spec, self.target.dtype)

    def latent(self, spec: LatentAttentionSpec) -> LatentAttention:
        entries = DenseAttentionSpec(spec.num_heads, 1, spec.latent_dim + spec.rope_dim, spec.scale)
        return ReferenceLatentAttention(
            spec, ReferenceDenseAttention(entries, self.target), self.target
        )

    def sparse(self, spec: SparseAttentionSpec) -> SparseAttention:
        return ReferenceSparseAttention(spec)


class ReferenceDenseAttention(DenseAttention):
    """A page is [slot, key or value, head, channel]."""

    page_size = 16

    def __init__(self, spec: DenseAttentionSpec, target: Target) -> None:
        self.spec = spec
        self.cache = StateSpec((self.page_size, 2, spec.num_kv_heads, spec.head_dim), target.dtype)
        self._invariant = target.invariant
        self._heads_in_group = spec.num_heads // spec.num_kv_heads

    def store(self, qkv: Tensor, rotary: Rotary, cache: Tensor, batch: Batch) -> Tensor:
        heads, kv_heads = self.spec.num_heads, self.spec.num_kv_heads
        turned = qkv[:, : heads + kv_heads].float()
        if rotary.query_gain is not None and rotary.key_gain is not None:
            gains = [rotary.query_gain.expand(heads, -1), rotary.key_gain.expand(kv_heads, -1)]
            turned = normalize(turned, torch.cat(gains), rotary.eps)
        cos, sin = rotary.table[batch.positions, None].chunk(2, dim=-1)
        half = cos.shape[-1]
        low, high, unturned = turned.tensor_split([half, 2 * half], dim=-1)
        parts = [low * cos - high * sin, high * cos + low * sin, unturned]
        qkv[:, : heads + kv_heads] = torch.cat(parts, dim=-1)
        cache.view(-1, 2 * kv_heads, self.spec.head_dim)[batch.slots] = qkv[:, heads:]
        return qkv[:, :heads]

    def plan(self, batch: Batch) -> list[_Group]:
        # Sorted, so that a group's tiles need little padding.
        groups: list[list[_Tile]] = []
        for tile in sorted(self._tiles(batch)):
            group = groups[-1] if groups else None
            alike = group and (self._invariant or group[0].num_tokens == tile.num_tokens)
            if group and alike and len(group) * tile.num_keys < GROUP_KEYS:
                group.append(tile)
            else:
                groups.append([tile])
        return [self._pad(group, batch) for group in groups]

    def attend(self, queries: Tensor, cache: Tensor, plan: Any) -> Tensor:
        out = torch.zeros_like(queries, memory_format=torch.contiguous_format)
        entries = cache.flatten(0, 1)
        for group in plan:
            n, q = group.tokens.shape
            # The heads that share a key head become further rows of its queries.
            tokens = group.tokens.flatten()
            picked = queries.index_select(0, tokens).float()
            by_head = picked.view(n, q, self.spec.num_kv_heads, -1, self.spec.head_dim)
            rows = by_head.transpose(1, 2).flatten(2, 3)
            gathered = entries.index_select(0, group.slots.flatten()).float().unflatten(0, (n, -1))
            keys, values = gathered.permute(2, 0, 3, 1, 4)
            if self._invariant:
                mixed = _fold_blocks(rows * self.spec.scale, keys, values, group.mask)
            else:
                mixed = scaled_dot_product_attention(
                    rows, keys, values, group.mask, scale=self.spec.scale
                )
            by_token = mixed.unflatten(2, (q, -1)).transpose(1, 2).reshape(picked.shape)
            out.index_copy_(0, tokens, by_token.to(out.dtype))
        return out

    def _tiles(self, batch: Batch) -> Iterator[_Tile]:
        size = FIXED_TOKENS if self._invariant else MAX_TOKENS
        # This waits for the device, which is why the reference cannot be captured.
        starts, rows, lengths = (
            t.tolist() for t in (batch.query_starts, batch.rows, batch.seq_lens)
        )
        for start, end, row, length in zip(starts, starts[1:], rows, lengths, strict=False):
            for first in range(start, end, size):
                last = min(first + size, end)
                yield _Tile(last - first, length - (end - last), first, row)

    def _pad(self, tiles: list[_Tile], batch: Batch) -> _Group:
        q, k = tiles[0].num_tokens, max(tile.num_keys for tile in tiles)
        if self._invariant:
            q, k = FIXED_TOKENS, -(-k // FIXED_KEYS) * FIXED_KEYS
        device = batch.rows.device
        num_tokens, num_keys, first_token, row = torch.tensor(tiles, device=device).T[..., None]
        tokens = first_token + torch.arange(q, device=device).minimum(num_tokens - 1)
        key_positions = torch.arange(k, device=device)
        # Padding repeats a real key, since an unwritten slot may hold NaN, which no mask cancels.
        read = key_positions.minimum(num_keys - 1)
        pages = batch.page_table[row, read // self.page_size].long()
        hidden = key_positions > batch.positions[tokens][..., None]
        mask = torch.where(hidden, -torch.inf, 0.0).repeat_interleave(self._heads_in_group, dim=1)
        return _Group(tokens, pages * self.page_size + read % self.page_size, mask[:, None])


def _fold_blocks(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Attend block by block from position 0. A hidden block leaves a row's bits as they are."""
    queries = queries.contiguous()
    peak = queries.new_full((*queries.shape[:-1], 1), -torch.inf)
    mass, mixed = torch.zeros_like(peak), torch.zeros_like(queries)
    for start in range(0, keys.shape[2], FIXED_KEYS):
        block = slice(start, start + FIXED_KEYS)
        scores = batched_matmul(queries, keys[:, :, block].contiguous().mT) + mask[..., block]
        new_peak = peak.maximum(scores.amax(dim=-1, keepdim=True))
        weights, decay = torch.exp(scores - new_peak), torch.exp(peak - new_peak)
        mass = mass * decay + weights.sum(dim=-1, keepdim=True)
        mixed = mixed * decay + batched_matmul(weights, values[:, :, block].contiguous())
        peak = new_peak
    return mixed / mass
