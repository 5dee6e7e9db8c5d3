"""Latent attention over the paged cache, in the absorbed form for prefill and decode alike."""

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
from deepinfer_nvidia.kernels.latent_attention import (
    attend_to_latents,
    cache_latents,
    matmul_by_head,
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


class TritonLatentAttention(LatentAttention):
    """Its tiles never change, so only splitting a context could change a token's bits."""

    page_size = PAGE_SIZE
    captures_prompts = True

    def __init__(self, spec: LatentAttentionSpec, target: Target) -> None:
        self.cache = StateSpec((PAGE_SIZE, spec.latent_dim + spec.rope_dim), target.dtype)
        self._spec, self._invariant = spec, target.invariant
        self._tile, self._by_head = WIDE if is_hopper(target.platform.device) else NARROW, BY_HEAD
        if target.dtype == torch.float32:
            self._tile, self._by_head = NARROW_FLOAT32, FLOAT32

    def plan(self, batch: Batch) -> Work:
        return cut_into_tiles(batch, self._spec.num_heads, Shape(self._tile, self._splits(batch)))

    def store(self, kv: Tensor, layer: LatentLayer, cache: Tensor, batch: Batch) -> None:
        cache_latents(kv, layer, cache, batch, self._spec)

    def attend(self, queries: Tensor, layer: LatentLayer, cache: Tensor, plan: Any) -> Tensor:
        spec, queries = self._spec, queries.contiguous()
        absorbed = matmul_by_head(queries, layer.up[:, : spec.nope_dim], self._by_head)
        mixed = attend_to_latents(absorbed, queries, layer.table, cache, plan, spec)
        return matmul_by_head(mixed, layer.up[:, spec.nope_dim :].mT, self._by_head)

    def _splits(self, batch: Batch) -> int:
        """Share out each context until a small batch fills the GPU."""
        if self._invariant:
            return 1
        lines = len(batch.positions) * self._spec.num_heads
        programs = max(cdiv(lines, self._tile.m), len(batch.rows))
        wanted = multiprocessors(batch.rows.device) // programs
        return power_of_two(min(wanted, cdiv(batch.max_seq_len, KEYS_IN_A_SPLIT), MAX_SPLITS))
