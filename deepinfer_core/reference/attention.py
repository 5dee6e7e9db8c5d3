"""Paged causal attention."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from deepinfer_core.api import (
    DENSE_FEATURES,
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

ATTENTION_FEATURES = DENSE_FEATURES.union(
    {"dense_attention", "latent_attention", "sparse_attention", "delta_rule"}
)
# In invariant mode a tile has this many tokens, and takes this many keys at a time.
FIXED_TOKENS = 8
FIXED_KEYS = 64
# Otherwise a tile is as long as it can be, up to this.
MAX_TOKENS = 256
# Tiles are gathered in groups of about this many keys, which stay in the CPU's cache.
GROUP_KEYS = 2048
# Finite, so that a row that has seen no key yet does not compute infinity minus infinity.
NO_PEAK = -1e30
E4M3_MAX = 448


class _Tile(NamedTuple):
    """Consecutive tokens of one sequence."""

    num_tokens: int
    num_keys: int
    """From `first_key`, which is where its block of keys begins, to its last token."""
    first_key: int
    first_token: int
    row: int


@dataclass(frozen=True)
class _Group:
    """n tiles, padded to q tokens and k keys by repeating their last."""

    tokens: Tensor
    """[n, q]"""
    pages: Tensor
    """[n, k]"""
    slots: Tensor
    """[n, k] Within the page."""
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
        self.cache = StateSpec(
            (self.page_size, 2, spec.num_kv_heads, spec.head_dim), target.kv_cache_dtype
        )
        self._invariant = target.invariant
        self._heads_in_group = spec.num_heads // spec.num_kv_heads

    def store(self, qkv: Tensor, rotary: Rotary, cache: Tensor, batch: Batch) -> Tensor:
        heads, kv_heads = self.spec.num_heads, self.spec.num_kv_heads
        turned, values = qkv[:, : heads + kv_heads], qkv[:, heads + kv_heads :]
        gains = None
        if rotary.query_gain is not None and rotary.key_gain is not None:
            each = [rotary.query_gain.expand(heads, -1), rotary.key_gain.expand(kv_heads, -1)]
            gains = torch.cat(each)
        turned.copy_(_rotate(turned, gains, rotary, batch))
        if self.spec.value_norm:
            values.copy_(normalize(values, values.new_ones(()), rotary.eps))
        pages, slots = batch.slots // self.page_size, batch.slots % self.page_size
        entries = qkv[:, heads:].unflatten(1, (2, kv_heads))
        if cache.dtype == torch.uint8:
            entries = entries.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
        cache[pages, slots] = entries
        return qkv[:, :heads]

    def rotate(self, queries: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        return _rotate(queries, rotary.query_gain, rotary, batch).to(queries.dtype)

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
        return self.attend_with_sinks(queries, cache, plan, None)

    def attend_with_sinks(
        self, queries: Tensor, cache: Tensor, plan: Any, sinks: Tensor | None
    ) -> Tensor:
        spec, out = self.spec, torch.zeros_like(queries, memory_format=torch.contiguous_format)
        for group in plan:
            n, q = group.tokens.shape
            # The heads that share a key head become further rows of its queries.
            tokens = group.tokens.flatten()
            picked = queries.index_select(0, tokens).float()
            by_head = picked.view(n, q, self.spec.num_kv_heads, -1, self.spec.head_dim)
            rows = by_head.transpose(1, 2).flatten(2, 3)
            keys, values = _gather(cache, group).float().permute(2, 0, 3, 1, 4)
            if self._invariant or spec.sinks or spec.softcap:
                by_row = None if sinks is None else sinks.view(len(keys[0]), -1, 1).repeat(1, q, 1)
                scaled = rows * spec.scale
                mixed = _fold_blocks(scaled, keys, values, group.mask, by_row, spec.softcap)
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
                first_key = self._first_seen(length - (end - first)) // FIXED_KEYS * FIXED_KEYS
                yield _Tile(last - first, length - (end - last) - first_key, first_key, first, row)

    def _first_seen(self, position: int) -> int:
        return max(0, position + 1 - self.spec.window) if self.spec.window else 0

    def _pad(self, tiles: list[_Tile], batch: Batch) -> _Group:
        q, k = tiles[0].num_tokens, max(tile.num_keys for tile in tiles)
        if self._invariant:
            q, k = FIXED_TOKENS, -(-k // FIXED_KEYS) * FIXED_KEYS
        device = batch.rows.device
        fields = torch.tensor(tiles, device=device).T[..., None]
        num_tokens, num_keys, first_key, first_token, row = fields
        tokens = first_token + torch.arange(q, device=device).minimum(num_tokens - 1)
        positions = batch.positions[tokens]
        key_positions = first_key + torch.arange(k, device=device)
        # Padding repeats a real key, since an unwritten slot may hold NaN, which no mask cancels.
        read = key_positions.minimum(first_key + num_keys - 1)
        ages = positions[..., None] - key_positions[:, None]
        hidden = ages < 0
        if window := self.spec.window:
            read = read.maximum(positions[:, :1] + 1 - window)
            hidden |= ages >= window
        pages = batch.page_table[row, read // self.page_size].long()
        mask = torch.where(hidden, -torch.inf, 0.0).repeat_interleave(self._heads_in_group, dim=1)
        return _Group(tokens, pages, read % self.page_size, mask[:, None])


def _rotate(heads: Tensor, gains: Tensor | None, rotary: Rotary, batch: Batch) -> Tensor:
    heads = heads.float() if gains is None else normalize(heads, gains, rotary.eps)
    cos, sin = rotary.table[batch.positions, None].chunk(2, dim=-1)
    low, high, unturned = heads.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, unturned], dim=-1)


def _gather(cache: Tensor, group: _Group) -> Tensor:
    """Return `cache[pages, slots]`, by `index_select`, which is several times as fast."""
    entry = cache.shape[2:]
    # The pages may lie apart, so an entry is taken to begin at any multiple of this.
    unit = math.gcd(cache.stride(0), cache.stride(1))
    page, slot = cache.stride(0) // unit, cache.stride(1) // unit
    count = (len(cache) - 1) * page + (cache.shape[1] - 1) * slot + 1
    entries = cache.as_strided((count, *entry), (unit, *cache.stride()[2:]))
    at = group.pages * page + group.slots * slot
    gathered = entries.index_select(0, at.flatten()).view(*at.shape, *entry)
    return gathered.view(torch.float8_e4m3fn) if cache.dtype == torch.uint8 else gathered


def _fold_blocks(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    sinks: Tensor | None,
    softcap: float | None,
) -> Tensor:
    """Attend block by block, in order. A hidden block leaves a row's bits as they are."""
    queries = queries.contiguous()
    peak = queries.new_full((*queries.shape[:-1], 1), NO_PEAK)
    mass, mixed = torch.zeros_like(peak), torch.zeros_like(queries)
    if sinks is not None:
        peak, mass = sinks.expand_as(peak), torch.ones_like(peak)
    for start in range(0, keys.shape[2], FIXED_KEYS):
        block = slice(start, start + FIXED_KEYS)
        scores = batched_matmul(queries, keys[:, :, block].contiguous().mT)
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        scores = scores + mask[..., block]
        new_peak = peak.maximum(scores.amax(dim=-1, keepdim=True))
        weights, decay = torch.exp(scores - new_peak), torch.exp(peak - new_peak)
        mass = mass * decay + weights.sum(dim=-1, keepdim=True)
        mixed = mixed * decay + batched_matmul(weights, values[:, :, block].contiguous())
        peak = new_peak
    return mixed / mass
