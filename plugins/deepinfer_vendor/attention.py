"""FlashMLA: attention to the 528-byte window entries and the 288-byte global ones."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from deepinfer_core.api import (
    AttentionBackend,
    Batch,
    DenseAttention,
    DenseAttentionSpec,
    GlobalCache,
    Selection,
    SparseAttention,
    SparseAttentionSpec,
    StateSpec,
    Target,
    WindowLayer,
)
from deepinfer_core.reference import ReferenceLayerOps, dequantize
from deepinfer_vendor import indexer, top_k
from deepinfer_vendor.formats import aligned, cast_to_bytes, norm
from deepinfer_vendor.probe import Chip

logger = logging.getLogger("deepinfer")

HEAD_DIM = 512
WINDOW_BYTES, ENTRY_BYTES = 528, 288
PAGE_SIZE = 128
"""At ratios 1 and 2 that is 128 or 64 keys, which are the pages that both chips' indexers take."""
INDEX_STEP = 64
ENTRIES_PER_TOKEN = 2
"""The prefill kernel reads bfloat16. It is used if no more entries than this need widening."""


class FlashMla(AttentionBackend):
    top_k = staticmethod(top_k.by_torch)

    def __init__(self, target: Target, chip: Chip, base: AttentionBackend) -> None:
        self._target, self._chip, self._base = target, chip, base

    def dense(self, spec: DenseAttentionSpec) -> DenseAttention:
        return self._base.dense(spec)

    def sparse(self, spec: SparseAttentionSpec) -> SparseAttention:
        base = self._base.sparse(spec)
        if misfits := _misfits(spec):
            logger.warning(
                "FlashMLA is not used: it has no kernels for this %s", ", ".join(misfits)
            )
            return base
        invariant = self._target.invariant
        selector = indexer.Indexer(spec, self._chip, self.top_k, invariant)
        return _Sparse(spec, self._target, base, selector)


class FlashMlaWithDeepSelect(FlashMla):
    top_k = staticmethod(top_k.by_deep_select)


def _misfits(spec: SparseAttentionSpec) -> list[str]:
    fits = {
        "num_heads": spec.num_heads == 64,
        "head_dim": spec.head_dim == HEAD_DIM,
        "rope_dim": spec.rope_dim in (64, 128),
        "ratios": set(spec.ratios) <= {1, 2},
        "index_heads": spec.index_heads in (32, 64),
        "index_dim": spec.index_dim == indexer.KEY_WIDTH,
        "top_k": spec.top_k <= 4096,
        "candidate_blocks": spec.candidate_blocks <= 4096,
        "candidate_block_size": 64 % max(spec.candidate_block_size, 1) == 0,
    }
    return [name for name, fit in fits.items() if not fit]


class _Plan:
    """Where each token finds its window entries and leaves its own. Layers share what is cached."""

    def __init__(
        self,
        batch: Batch,
        floors: Tensor | None,
        spec: SparseAttentionSpec,
        base: Callable[[], Any],
    ) -> None:
        self.batch, self._make_base = batch, base
        starts, ring = batch.query_starts, spec.window + spec.rollback
        tokens = torch.arange(len(batch.positions), device=starts.device)
        self.sequences = sequences = torch.searchsorted(starts[1:-1], tokens, right=True)
        # What the ring has no room for goes to row 0, which no request owns.
        newest = starts[sequences + 1] - tokens <= ring
        self.writes = (batch.token_rows * ring + batch.positions % ring) * newest

        back = torch.arange(spec.window - 1, -1, -1, device=starts.device)
        positions = batch.positions[:, None] - back
        if batch.chunks:  # See `_Sparse.attend` for the table that these are places in.
            in_ring = len(tokens) + sequences[:, None] * ring + positions % ring
            in_batch = tokens[:, None] - back
            places = torch.where(in_batch >= starts[sequences, None], in_batch, in_ring)
        else:
            places = batch.token_rows[:, None] * ring + positions % ring
        lowest = 0 if floors is None else floors[sequences, None]
        self.reads = _as_indices(places.masked_fill(positions < lowest, -1))
        self._selected: tuple[Tensor, Tensor] | None = None

    @cached_property
    def base(self) -> Any:
        return self._make_base()

    def slots(self, rows: Tensor, numbers: Tensor, ratio: int) -> Tensor:
        size = PAGE_SIZE // ratio
        return self.batch.page_table[rows, numbers // size] * size + numbers % size

    def selected(self, selection: Selection) -> Tensor:
        entries, rows = selection.entries, self.batch.token_rows[:, None]
        if self._selected is None or self._selected[0] is not entries:
            slots = self.slots(rows, entries.clamp(min=0), selection.cache.ratio)
            self._selected = entries, _as_indices(slots.masked_fill(entries < 0, -1))
        return self._selected[1]


def _as_indices(places: Tensor, step: int = INDEX_STEP) -> Tensor:
    """Return [T, 1, a multiple of `step`] int32. The kernels take only -1 for padding."""
    return pad(places.int(), (0, -places.shape[1] % step), value=-1)[:, None]


class _Sparse(SparseAttention):
    """The libraries have nothing for `pool`, which stays with the other backend."""

    page_size = PAGE_SIZE

    def __init__(
        self,
        spec: SparseAttentionSpec,
        target: Target,
        base: SparseAttention,
        selector: indexer.Indexer,
    ) -> None:
        self._spec, self._base, self._selector = spec, base, selector
        self._invariant, self._plain = target.invariant, ReferenceLayerOps(target)
        self._library = import_module("flash_mla")
        self._apply_rotary = import_module("tile_kernels").transform.apply_rotary
        ring = spec.window + spec.rollback
        self.window = StateSpec((ring, WINDOW_BYTES), torch.uint8, paged=False)

    def entries(self, ratio: int) -> StateSpec:
        return StateSpec((PAGE_SIZE // ratio, ENTRY_BYTES), torch.uint8)

    def index_keys(self, ratio: int) -> StateSpec:
        return StateSpec(
            (PAGE_SIZE // ratio, indexer.CODE_BYTES + indexer.SCALE_BYTES), torch.uint8
        )

    def pending(self, ratio: int) -> StateSpec:
        return self._base.pending(ratio)

    def plan(self, batch: Batch, floors: Tensor | None = None) -> _Plan:
        return _Plan(batch, floors, self._spec, lambda: self._base.plan(batch, floors))

    def pool(
        self, projected: Tensor, gain: Tensor, ratio: int, pending: Tensor, plan: Any
    ) -> Tensor:
        return self._base.pool(projected, gain, ratio, pending, plan.base)

    def store_global(
        self,
        latents: Tensor,
        keys: Tensor,
        key_gain: Tensor,
        rotary: Tensor,
        cache: GlobalCache,
        plan: Any,
    ) -> None:
        batch, ratio = plan.batch, cache.ratio
        firsts = batch.positions // ratio * ratio
        # A token that ends no group writes to page 0, which no request owns.
        slots = batch.slots // ratio * ((batch.positions + 1) % ratio == 0)
        # TileKernels has E4M3 scales only on NVIDIA, and rounds ties otherwise there.
        entries = self._plain.quantize(self._rotate(latents, rotary, firsts), "fp4_e4m3")
        cache.entries.flatten(0, 1)[slots] = torch.cat(entries, dim=1)
        keys = self._rotate(norm(keys, key_gain, self._spec.eps), rotary, firsts)
        indexer.store_keys(keys, cache.index_keys, slots)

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
        queries = self._rotate(queries, rotary, plan.batch.positions)
        return self._selector.select(queries, weights, cache, plan.batch, within, pick_blocks)

    def attend(
        self,
        queries: Tensor,
        kv: Tensor,
        layer: WindowLayer,
        window: Tensor,
        plan: Any,
        selection: Selection | None = None,
    ) -> Tensor:
        batch, rings = plan.batch, window.flatten(0, 1)
        fresh = self._window_entries(kv, layer, batch.positions)
        # A chunk may overwrite entries that it still needs, so it reads a copy of them.
        table = _paged(fresh, window[batch.rows].flatten(0, 1)) if batch.chunks else window
        rings[plan.writes] = fresh
        queries = self._rotate(queries, layer.rotary, batch.positions)
        if self._widens(batch, selection):
            out = self._prefill(queries, layer, table.flatten(0, 1), plan, selection)
        elif selection is None:
            out = self._decode(queries, layer, table, plan.reads)
        else:
            extra = selection.cache.entries[:, :, None], plan.selected(selection)
            out = self._decode(queries, layer, table, plan.reads, *extra)
        return self._rotate(out, layer.rotary, batch.positions, inverse=True)

    def store_window(self, kv: Tensor, layer: WindowLayer, window: Tensor, plan: Any) -> None:
        window.flatten(0, 1)[plan.writes] = self._window_entries(kv, layer, plan.batch.positions)

    def attend_block(
        self,
        queries: Tensor,
        kv: Tensor,
        layer: WindowLayer,
        window: Tensor,
        rows: Tensor,
        starts: Tensor,
    ) -> Tensor:
        span, size = self._spec.window, len(queries) // len(rows)
        positions = starts[:, None] + torch.arange(-span, size, device=starts.device)
        own = positions[:, span:].flatten().contiguous()
        context = window[rows[:, None], positions[:, :span] % window.shape[1]]
        fresh = self._window_entries(kv, layer, own).unflatten(0, (-1, size))
        table = torch.cat([context, fresh], dim=1)
        places = torch.arange(positions.numel(), device=starts.device).view_as(positions)
        reads = _as_indices(places.masked_fill(positions < 0, -1).repeat_interleave(size, dim=0))
        out = self._decode(self._rotate(queries, layer.rotary, own), layer, table, reads)
        return self._rotate(out, layer.rotary, own, inverse=True)

    def _decode(
        self,
        queries: Tensor,
        layer: WindowLayer,
        table: Tensor,
        reads: Tensor,
        entries: Tensor | None = None,
        selected: Tensor | None = None,
    ) -> Tensor:
        """Each token is a sequence of its own to the kernel, as Ascend's demands."""
        out: Tensor = self._library.flash_mla_with_kvcache(
            *(queries[:, None], table[:, :, None], None, None, HEAD_DIM),
            self._library.get_mla_metadata()[0],
            softmax_scale=HEAD_DIM**-0.5,
            indices=reads,
            attn_sink=layer.sinks,
            extra_k_cache=entries,
            extra_indices_in_kvcache=selected,
            enable_batch_invariant=self._invariant,
        )[0]
        return out[:, 0]

    def _widens(self, batch: Batch, selection: Selection | None) -> bool:
        # The two kernels do not give the same bits, and only the device knows a decode's length.
        if self._invariant or batch.num_decodes or not batch.chunks:
            return False
        count = sum(_visible(batch, selection)) if selection else 0
        return count <= ENTRIES_PER_TOKEN * len(batch.positions)

    def _prefill(
        self,
        queries: Tensor,
        layer: WindowLayer,
        table: Tensor,
        plan: _Plan,
        selection: Selection | None,
    ) -> Tensor:
        batch, places = plan.batch, plan.reads[:, 0]
        kv = dequantize(table[:, :HEAD_DIM], table[:, HEAD_DIM:], "fp8")
        if selection is not None:
            ratio, chosen = selection.cache.ratio, selection.entries
            counts = batch.seq_lens // ratio
            ends = counts.cumsum(0)
            numbers = torch.arange(sum(_visible(batch, selection)), device=kv.device)
            owners = torch.searchsorted(ends, numbers, right=True)
            slots = plan.slots(batch.rows[owners], numbers - (ends - counts)[owners], ratio)
            codes, scales = selection.cache.entries.flatten(0, 1)[slots].split(HEAD_DIM // 2, dim=1)
            firsts = len(kv) + (ends - counts)[plan.sequences, None]
            places = torch.cat([places, torch.where(chosen < 0, -1, firsts + chosen)], dim=1)
            kv = torch.cat([kv, dequantize(codes, scales, "fp4_e4m3")])
        out: Tensor = self._library.flash_mla_sparse_fwd(
            queries,
            kv.bfloat16()[:, None],
            _as_indices(places, 2 * INDEX_STEP),
            HEAD_DIM**-0.5,
            attn_sink=layer.sinks,
        )[0]
        return out

    def _window_entries(self, kv: Tensor, layer: WindowLayer, positions: Tensor) -> Tensor:
        turned = self._rotate(norm(kv, layer.gain, self._spec.eps), layer.rotary, positions)
        return torch.cat(cast_to_bytes(turned, "fp8"), dim=1)

    def _rotate(
        self, x: Tensor, rotary: Tensor, positions: Tensor, *, inverse: bool = False
    ) -> Tensor:
        """Turn the last channels of [T, d] or [T, heads, d], as a rule in place."""
        x = aligned(x)
        tail = (x if x.dim() == 3 else x[:, None])[..., -rotary.shape[1] :]
        self._apply_rotary(tail, rotary, positions=positions, interleaved=True, conjugate=inverse)
        return x


def _visible(batch: Batch, selection: Selection) -> list[int]:
    return [(chunk.start + chunk.length) // selection.cache.ratio for chunk in batch.chunks]


def _paged(*parts: Tensor) -> Tensor:
    """Join rows of entries into pages of two, since Ascend's kernel refuses pages of one."""
    odd = sum(map(len, parts)) % 2
    return torch.cat([*parts, parts[0][:odd]]).view(-1, 2, WINDOW_BYTES)
