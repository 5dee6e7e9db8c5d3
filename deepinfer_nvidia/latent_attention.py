"""Latent attention over the paged cache, absorbed but for the chunks of prompts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from deepinfer_core.api import (
    Batch,
    LatentAttention,
    LatentAttentionSpec,
    LatentLayer,
    StateSpec,
    Target,
)
from deepinfer_nvidia.kernels.attention import Shape, Work, cut_into_tiles
from deepinfer_nvidia.kernels.expanded_attention import Chunks, attend_expanded, find_chunks
from deepinfer_nvidia.kernels.latent_attention import (
    attend_to_latents,
    cache_latents,
    matmul_by_head,
    padded,
)
from deepinfer_nvidia.kernels.launch import Tile, cdiv, is_hopper, multiprocessors, power_of_two
from deepinfer_nvidia.tiles import FLOAT32, PAGE_SIZE

MAX_SPLITS = 32
# A split writes and reads a float32 latent for each line, which fewer keys would not repay.
KEYS_IN_A_SPLIT = 128
# The sums of 64 lines take half of a multiprocessor's registers. The narrow tile needs 74 KiB.
WIDE, NARROW = Tile(64, 64, 0, warps=8, stages=3), Tile(32, 32, 0, warps=8, stages=3)
NARROW_FLOAT32 = Tile(16, 16, 0, warps=8, stages=1)
BY_HEAD = Tile(64, 128, 64, warps=4, stages=3)
# On Hopper, by the most channels that a head's key and value have together.
EXPANDED = {320: Tile(128, 64, 0, warps=8, stages=3), 576: Tile(128, 64, 0, warps=8, stages=2)}


class TritonLatentAttention(LatentAttention):
    """Its tiles never change. In invariant mode it neither splits a context nor expands a chunk."""

    page_size = PAGE_SIZE
    captures_prompts = True

    def __init__(self, spec: LatentAttentionSpec, target: Target) -> None:
        self.cache = StateSpec((PAGE_SIZE, spec.latent_dim + spec.rope_dim), target.dtype)
        self._spec, self._invariant = spec, target.invariant
        self._tile, self._by_head = WIDE if is_hopper(target.platform.device) else NARROW, BY_HEAD
        channels = sum(map(padded, (spec.nope_dim, spec.rope_dim, spec.value_dim)))
        fitting = (EXPANDED[most] for most in EXPANDED if channels <= most and self._tile == WIDE)
        self._expanded_tile = next(fitting, None)
        if target.dtype == torch.float32:
            self._tile, self._by_head = NARROW_FLOAT32, FLOAT32
            self._expanded_tile = NARROW_FLOAT32

    def plan(self, batch: Batch) -> tuple[Work, Chunks | None]:
        splits, tile = self._splits(batch), self._expanded_tile
        work = cut_into_tiles(batch, self._spec.num_heads, Shape(self._tile, splits))
        if tile is None or self._invariant or splits > 1 or len(batch.positions) < tile.m:
            return work, None
        return work, find_chunks(batch, tile) if batch.chunks or batch.unlisted_prompts else None

    def store(self, kv: Tensor, layer: LatentLayer, cache: Tensor, batch: Batch) -> None:
        cache_latents(kv, layer, cache, batch, self._spec)

    def attend(self, queries: Tensor, layer: LatentLayer, cache: Tensor, plan: Any) -> Tensor:
        spec, queries, (work, chunks) = self._spec, queries.contiguous(), plan
        if chunks is None:
            return self._absorb(queries, layer, cache, work)
        log_masses = queries.new_empty(queries.shape[:2], dtype=torch.float32)
        out = self._absorb(queries, layer, cache, work, chunks, log_masses)
        entries = cache.flatten(0, 1)[chunks.batch.slots]
        latents = entries[:, None].expand(-1, spec.num_heads, -1)
        expanded = matmul_by_head(latents, layer.up.mT, self._by_head, chunks.expands)
        attend_expanded(queries, layer.table, expanded, entries, log_masses, out, chunks, spec)
        return out

    def _absorb(
        self,
        queries: Tensor,
        layer: LatentLayer,
        cache: Tensor,
        work: Work,
        chunks: Chunks | None = None,
        log_masses: Tensor | None = None,
    ) -> Tensor:
        spec, tile = self._spec, self._by_head
        wanted, expands = (chunks.absorbs, chunks.expands) if chunks else (None, None)
        absorbed = matmul_by_head(queries, layer.up[:, : spec.nope_dim], tile, wanted)
        attend_to_latents(absorbed, queries, layer.table, cache, work, spec, expands, log_masses)
        return matmul_by_head(absorbed, layer.up[:, spec.nope_dim :].mT, tile, wanted)

    def _splits(self, batch: Batch) -> int:
        """Share out each context until a small batch fills the GPU."""
        if self._invariant:
            return 1
        lines = len(batch.positions) * self._spec.num_heads
        programs = max(cdiv(lines, self._tile.m), len(batch.rows))
        wanted = multiprocessors(batch.rows.device) // programs
        return power_of_two(min(wanted, cdiv(batch.max_seq_len, KEYS_IN_A_SPLIT), MAX_SPLITS))
