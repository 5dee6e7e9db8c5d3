"""Attention over the paged cache."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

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
    StartupError,
    StateSpec,
    Target,
)
from deepinfer_nvidia.csrc import attention as hopper
from deepinfer_nvidia.csrc import attention_few
from deepinfer_nvidia.csrc import rotary as hopper_rotary
from deepinfer_nvidia.delta_rule import HopperDeltaRule, TritonDeltaRule
from deepinfer_nvidia.kernels.attention import Shape, Work, attend, cut_into_tiles
from deepinfer_nvidia.kernels.launch import (
    cdiv,
    has_small_tiles,
    is_hopper,
    multiprocessors,
    power_of_two,
)
from deepinfer_nvidia.kernels.rotary import rotate_and_cache
from deepinfer_nvidia.latent_attention import TritonLatentAttention
from deepinfer_nvidia.tiles import PAGE_SIZE, for_attention
from deepinfer_nvidia.v41.sparse_attention import TritonSparseAttention

MAX_SPLITS = 32
# Invariant mode can split only into single pages, whose results must all be kept for the merge.
MAX_KEPT_PAGES = 4096
# Registers cannot hold a page's result beside the running one for a wider head. In invariant mode
# its pages are folded in one run, and never split.
WIDEST_MERGED_HEAD = 128


class TritonAttention(AttentionBackend):
    def __init__(self, target: Target) -> None:
        self.target = target

    def dense(self, spec: DenseAttentionSpec) -> DenseAttention:
        fits = hopper.fits(spec, self.target.dtype)
        if fits and is_hopper(self.target.platform.device):
            return HopperDenseAttention(spec, self.target)
        return TritonDenseAttention(spec, self.target)

    def delta_rule(self, spec: DeltaRuleSpec) -> DeltaRule:
        dtype, device = self.target.dtype, self.target.platform.device
        fits = is_hopper(device) and HopperDeltaRule.fits(spec, dtype)
        return (HopperDeltaRule if fits else TritonDeltaRule)(spec, dtype)

    def latent(self, spec: LatentAttentionSpec) -> LatentAttention:
        return TritonLatentAttention(spec, self.target)

    def sparse(self, spec: SparseAttentionSpec) -> SparseAttention:
        if not spec.quantized:
            raise StartupError("Triton's sparse attention needs quantised caches")
        return TritonSparseAttention(spec)


class _PagedAttention(DenseAttention):
    """The cache's layout and its writes, which all chips share."""

    page_size = PAGE_SIZE
    captures_prompts = True

    def __init__(self, spec: DenseAttentionSpec, target: Target) -> None:
        self.cache = StateSpec(
            (2, spec.num_kv_heads, PAGE_SIZE, spec.head_dim), target.kv_cache_dtype
        )
        self._spec = spec

    def store(self, qkv: Tensor, rotary: Rotary, cache: Tensor, batch: Batch) -> Tensor:
        return rotate_and_cache(qkv, rotary, cache, batch, value_norm=self._spec.value_norm)

    def rotate(self, queries: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        return rotate_and_cache(queries, rotary, None, batch)


class HopperDenseAttention(_PagedAttention):
    """It reads a prefix once for the neighbours that share it, and is invariant in either mode."""

    def __init__(self, spec: DenseAttentionSpec, target: Target) -> None:
        super().__init__(spec, target)
        self._fp8 = self.cache.dtype == torch.uint8
        hopper.compile_ahead(spec, fp8=self._fp8)

    def store(self, qkv: Tensor, rotary: Rotary, cache: Tensor, batch: Batch) -> Tensor:
        if hopper_rotary.takes(self._spec, rotary, cache):
            return hopper_rotary.hopper_rotary(self._spec, qkv, rotary, cache, batch)
        return super().store(qkv, rotary, cache, batch)

    def plan(self, batch: Batch) -> hopper.Work:
        return hopper.plan(batch, self._spec, fp8=self._fp8)

    def attend(self, queries: Tensor, cache: Tensor, plan: Any) -> Tensor:
        return hopper.attend(queries, cache, plan)

    def attend_with_sinks(self, queries: Tensor, cache: Tensor, plan: Any, sinks: Tensor) -> Tensor:
        return hopper.attend(queries, cache, plan, sinks)

    def store_and_attend(
        self,
        qkv: Tensor,
        rotary: Rotary,
        cache: Tensor,
        batch: Batch,
        plan: Any,
        sinks: Tensor | None = None,
    ) -> Tensor:
        spec = self._spec
        if attention_few.takes(spec, batch) and hopper_rotary.takes(spec, rotary, cache):
            return attention_few.store_and_attend(spec, qkv, rotary, cache, batch, sinks)
        return super().store_and_attend(qkv, rotary, cache, batch, plan, sinks)


class TritonDenseAttention(_PagedAttention):
    def __init__(self, spec: DenseAttentionSpec, target: Target) -> None:
        super().__init__(spec, target)
        if has_small_tiles() and spec.head_dim > 128 and target.kv_cache_dtype != torch.bfloat16:
            raise StartupError(
                f"with heads of {spec.head_dim} channels, this chip has enough shared memory only"
                " in bfloat16; leave out dtype and kv_cache_dtype, or set"
                ' backends.attention = "reference"'
            )
        self._invariant = target.invariant
        self._dtype = target.dtype

    def plan(self, batch: Batch) -> Work:
        spec, invariant = self._spec, self._invariant
        decoding = not (batch.chunks or batch.unlisted_prompts)
        decodes = batch.num_decodes * spec.num_kv_heads if decoding else 0
        seen = batch.max_seq_len
        if spec.window:  # A tile has at most a page of tokens, and may begin anywhere in a page.
            seen = min(seen, spec.window + 2 * PAGE_SIZE)
        pages = power_of_two(cdiv(seen, PAGE_SIZE))
        by_page = invariant and spec.head_dim <= WIDEST_MERGED_HEAD
        splits = self._splits(batch, decodes, pages) if decodes and by_page == invariant else 1
        tile = for_attention(
            spec.head_dim,
            self._dtype,
            batch.rows.device,
            decodes=decodes,
            splits=splits,
            pages=pages,
            invariant=invariant,
        )
        shape = Shape(tile, splits, decoding, by_page)
        return cut_into_tiles(batch, spec.num_heads // spec.num_kv_heads, shape)

    def attend(self, queries: Tensor, cache: Tensor, plan: Any) -> Tensor:
        return attend(queries, cache, plan, self._spec)

    def attend_with_sinks(self, queries: Tensor, cache: Tensor, plan: Any, sinks: Tensor) -> Tensor:
        return attend(queries, cache, plan, self._spec, sinks)

    def _splits(self, batch: Batch, programs: int, pages: int) -> int:
        """Share out each context until there are programs enough to keep memory busy."""
        wanted = 2 * multiprocessors(batch.rows.device) // programs
        if not self._invariant:
            return power_of_two(min(wanted, pages, MAX_SPLITS))
        kept = len(batch.positions) * self._spec.num_kv_heads * pages
        return pages if wanted >= 4 and kept <= MAX_KEPT_PAGES else 1
