"""Sparse attention over packed caches: for the released model, 890 bytes a token."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepinfer_core.api import (
    Batch,
    GlobalCache,
    Selection,
    SparseAttention,
    SparseAttentionSpec,
    StateSpec,
    WindowLayer,
)
from deepinfer_nvidia import fp8
from deepinfer_nvidia.csrc import sparse_attention as hopper
from deepinfer_nvidia.kernels.launch import cdiv, is_hopper, launch, power_of_two
from deepinfer_nvidia.v41 import stores, tiles
from deepinfer_nvidia.v41.attend import Reach, Sources, attend
from deepinfer_nvidia.v41.entries import entry_words, key_words, padded_width, window_words
from deepinfer_nvidia.v41.places import place_blocks, place_tokens
from deepinfer_nvidia.v41.selector import Selector


class Plan(NamedTuple):
    batch: Batch
    places: Tensor


class TritonSparseAttention(SparseAttention):
    def __init__(self, spec: SparseAttentionSpec) -> None:
        self.spec = spec
        # With a multiple of four keys, every page of them starts on 16 bytes.
        self.page_size = math.lcm(64, *(4 * ratio for ratio in spec.ratios))
        self._padded, self._key_padded = padded_width(spec.head_dim), padded_width(spec.index_dim)
        shape = spec.window + spec.rollback, window_words(self._padded)
        self.window = StateSpec(shape, torch.int32, paged=False)

    def entries(self, ratio: int) -> StateSpec:
        return StateSpec((self.page_size // ratio, entry_words(self._padded)), torch.int32)

    def index_keys(self, ratio: int) -> StateSpec:
        return StateSpec((self.page_size // ratio, key_words(self._key_padded)), torch.int32)

    def pending(self, ratio: int) -> StateSpec:
        shape = ratio + self.spec.rollback, 2 * self.spec.head_dim
        return StateSpec(shape, torch.float32, paged=False)

    def plan(self, batch: Batch, floors: Tensor | None = None) -> Plan:
        return Plan(batch, place_tokens(batch, floors))

    def pool(
        self, projected: Tensor, gain: Tensor, ratio: int, pending: Tensor, plan: Any
    ) -> Tensor:
        spec, grid, stride = self.spec, (len(projected),), projected.stride(0)
        _, ring, width = pending.shape
        out = projected.new_empty(len(projected), spec.head_dim, dtype=spec.dtype)
        launch(
            stores.pool_groups,
            grid,
            *(projected, pending, gain, plan.places, out, stride, spec.eps),
            *(spec.head_dim, ratio, ring),
        )
        launch(stores.keep_pending, grid, projected, pending, plan.places, stride, width, ring)
        return out

    def store_global(
        self,
        latents: Tensor,
        keys: Tensor,
        key_gain: Tensor,
        rotary: Tensor,
        cache: GlobalCache,
        plan: Any,
    ) -> None:
        spec = self.spec
        launch(
            stores.make_global_entry,
            (len(latents),),
            *(latents, keys, key_gain, rotary, plan.places, cache.entries, cache.index_keys),
            *(latents.stride(0), keys.stride(0), spec.eps, spec.head_dim, self._padded),
            *(spec.index_dim, self._key_padded, spec.rope_dim, cache.ratio),
            cache.entries.shape[1],
            num_warps=1,
            enable_fp_fusion=False,
        )

    def select(
        self,
        queries: Tensor,
        weights: Tensor,
        rotary: Tensor,
        cache: GlobalCache,
        plan: Any,
        *,
        within: Tensor | None = None,
        pick_blocks: bool = False,
    ) -> Selection:
        selector = Selector(self.spec, cache, plan.batch, plan.places)
        return selector.select(queries, weights, rotary, within, pick_blocks)

    def attend(
        self,
        queries: Tensor,
        kv: Tensor,
        layer: WindowLayer,
        window: Tensor,
        plan: Any,
        selection: Selection | None = None,
    ) -> Tensor:
        batch, places = plan
        # Tokens that decode fit the ring's spare entries. A prompt's may displace what others need.
        fresh = window.new_empty(len(kv), window.shape[2]) if batch.chunks else None
        out = self._attend(queries, kv, layer, places, window, fresh, selection, batch.page_table)
        if fresh is not None:
            self._make_entries(kv, layer, places, window)
        return out

    def store_window(self, kv: Tensor, layer: WindowLayer, window: Tensor, plan: Any) -> None:
        self._make_entries(kv, layer, plan.places, window)

    def attend_block(
        self,
        queries: Tensor,
        kv: Tensor,
        layer: WindowLayer,
        window: Tensor,
        rows: Tensor,
        starts: Tensor,
    ) -> Tensor:
        size = len(queries) // len(rows)
        places, fresh = place_blocks(rows, starts, size), window.new_empty(len(kv), window.shape[2])
        return self._attend(queries, kv, layer, places, window, fresh, block=size)

    def _make_entries(
        self,
        kv: Tensor,
        layer: WindowLayer,
        places: Tensor,
        window: Tensor,
        fresh: Tensor | None = None,
        queries: Tensor | None = None,
    ) -> None:
        spec = self.spec
        launch(
            stores.make_window_entry,
            (len(kv),),
            *(kv, layer.gain, layer.rotary, places, window, fresh, queries, kv.stride(0)),
            *(0 if queries is None else queries.stride(0), spec.eps, spec.num_heads),
            *(spec.head_dim, self._padded, spec.rope_dim, window.shape[1]),
            enable_fp_fusion=False,
        )

    def _attend(
        self,
        queries: Tensor,
        kv: Tensor,
        layer: WindowLayer,
        places: Tensor,
        window: Tensor,
        fresh: Tensor | None,
        selection: Selection | None = None,
        page_table: Tensor | None = None,
        *,
        block: int = 0,
    ) -> Tensor:
        spec = self.spec
        chosen: tuple[Tensor | None, ...] = None, None, None
        table_stride, top_k, ratio = 0, 0, 1
        if selection is not None and page_table is not None:
            chosen = selection.entries.contiguous(), selection.cache.entries, page_table
            table_stride, top_k, ratio = page_table.stride(0), spec.top_k, selection.cache.ratio
        sources = Sources(queries, queries.stride(0), window, fresh, *chosen)
        per_page = self.page_size // ratio
        reach = Reach(window.shape[1], spec.window + block, not block, top_k, ratio, per_page)
        shape = spec.num_heads, spec.head_dim, spec.rope_dim
        if is_hopper(queries.device) and shape == hopper.SHAPE:
            self._make_entries(kv, layer, places, window, fresh)
            rounds = spec.output_encoder is fp8.encode and spec.output_groups == hopper.GROUPS
            return hopper.attend(sources, layer, places, reach, rounds=rounds)
        self._make_entries(kv, layer, places, window, fresh, queries)
        out = queries.new_empty(queries.shape)
        arguments = sources, table_stride, out, layer.rotary, layer.sinks, places, reach
        tile = tiles.for_attention(power_of_two(spec.num_heads), self._padded)
        launch(
            attend,
            (len(out), cdiv(spec.num_heads, tile.m)),
            *(*arguments, spec.num_heads, spec.head_dim, self._padded, spec.rope_dim),
            *(tile.m, tile.n, tile.stages - 1),
            num_warps=tile.warps,
            enable_fp_fusion=False,
        )
        return out
