"""Attention to a window and to selected entries. Every product has a fixed shape."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from deepinfer_core.api import (
    Batch,
    GlobalCache,
    Selection,
    SparseAttention,
    SparseAttentionSpec,
    StateSpec,
    WindowLayer,
)
from deepinfer_core.reference.invariant import normalize, top_indices
from deepinfer_core.reference.quantize import RUN, Format, dequantize, quantize
from deepinfer_core.reference.v41.residual import weighted_sum

TILE_TOKENS = 8
TILE_KEYS = 128


def rotate(x: Tensor, rotary: Tensor, positions: Tensor, *, inverse: bool = False) -> Tensor:
    """Turn the last channels of [T, d] or [T, heads, d] as adjacent pairs."""
    turns = rotary[positions]
    cos, sin = (turns[:, None] if x.dim() == 3 else turns).chunk(2, dim=-1)
    sin = -sin if inverse else sin
    kept, tail = x.split([x.shape[-1] - rotary.shape[1], rotary.shape[1]], dim=-1)
    u, v = tail[..., 0::2], tail[..., 1::2]
    turned = torch.stack([u * cos - v * sin, u * sin + v * cos], dim=-1).flatten(-2)
    return torch.cat([kept, turned.to(x.dtype)], dim=-1)


@dataclass(frozen=True)
class _Layout:
    """How a vector is stored: as it is, or as its codes followed by its scales."""

    width: int
    dtype: torch.dtype
    format: Format | None

    @property
    def _code_bytes(self) -> int:
        return self.width if self.format == "fp8" else self.width // 2

    def state(self, count: int, *, paged: bool) -> StateSpec:
        if self.format is None:
            return StateSpec((count, self.width), self.dtype, paged)
        size = self._code_bytes + self.width // RUN[self.format]
        return StateSpec((count, size), torch.uint8, paged)

    def pack(self, x: Tensor) -> Tensor:
        return x if self.format is None else torch.cat(quantize(x, self.format), dim=-1)

    def unpack(self, stored: Tensor) -> Tensor:
        if self.format is None:
            return stored.float()
        codes, scales = stored.tensor_split([self._code_bytes], dim=-1)
        return dequantize(codes, scales, self.format)


@dataclass(frozen=True)
class _Plan:
    """The tensors have one item for each token."""

    batch: Batch
    spans: list[tuple[int, int]]
    """Where each sequence's tokens begin and end."""
    sequences: Tensor
    floors: Tensor
    before: Tensor
    """How many tokens of its sequence come before it in the batch."""
    after: Tensor
    """How many come after it. Negative for padding."""

    def look_back(self, ring: Tensor, fresh: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return a table of the rings' and the batch's items, and where in it, [T, count], each
        token finds those of its last positions, oldest first. -1 marks one below the floor."""
        batch, size = self.batch, ring.shape[1]
        back = torch.arange(count - 1, -1, -1, device=ring.device)
        positions = batch.positions[:, None] - back
        in_batch = torch.arange(len(fresh), device=ring.device)[:, None] - back
        in_ring = len(fresh) + self.sequences[:, None] * size + positions % size
        indices = torch.where(back <= self.before[:, None], in_batch, in_ring)
        table = torch.cat([fresh, ring[batch.rows].flatten(0, 1)])
        return table, indices.masked_fill(positions < self.floors[:, None], -1)

    def keep_newest(self, ring: Tensor, fresh: Tensor) -> None:
        batch, size = self.batch, ring.shape[1]
        newest = (self.after >= 0) & (self.after < size)
        ring[batch.token_rows[newest], batch.positions[newest] % size] = fresh[newest]


class ReferenceSparseAttention(SparseAttention):
    """Its methods wait for the device, so it cannot be captured."""

    def __init__(self, spec: SparseAttentionSpec) -> None:
        self.spec = spec
        self.page_size = math.lcm(16, *spec.ratios)

        def layout(width: int, format: Format) -> _Layout:
            return _Layout(width, spec.dtype, format if spec.quantized else None)

        self._window = layout(spec.head_dim, "fp8")
        self._entries = layout(spec.head_dim, "fp4_e4m3")
        self._keys = layout(spec.index_dim, "fp4")
        self.window = self._window.state(spec.window + spec.rollback, paged=False)

    def entries(self, ratio: int) -> StateSpec:
        return self._entries.state(self.page_size // ratio, paged=True)

    def index_keys(self, ratio: int) -> StateSpec:
        return self._keys.state(self.page_size // ratio, paged=True)

    def pending(self, ratio: int) -> StateSpec:
        shape = (ratio + self.spec.rollback, 2 * self.spec.head_dim)
        return StateSpec(shape, torch.float32, paged=False)

    def plan(self, batch: Batch, floors: Tensor | None = None) -> _Plan:
        starts = batch.query_starts
        tokens = torch.arange(len(batch.positions), device=starts.device)
        sequences = torch.searchsorted(starts[1:-1].contiguous(), tokens, right=True)
        return _Plan(
            batch,
            spans=list(pairwise(starts.tolist())),
            sequences=sequences,
            floors=torch.zeros_like(tokens) if floors is None else floors[sequences],
            before=tokens - starts[sequences],
            after=starts[sequences + 1] - 1 - tokens,
        )

    def pool(
        self, projected: Tensor, gain: Tensor, ratio: int, pending: Tensor, plan: Any
    ) -> Tensor:
        table, indices = plan.look_back(pending, projected, ratio)
        plan.keep_newest(pending, projected)
        values, scores = table[indices].chunk(2, dim=-1)
        masses = torch.exp(scores - scores.amax(dim=1, keepdim=True))
        shares = masses / weighted_sum(masses, masses.new_ones(()))[:, None]
        return self._norm(weighted_sum(values, shares).to(self.spec.dtype), gain)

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
        ends = (batch.positions + 1) % ratio == 0
        firsts, slots = batch.positions[ends] + 1 - ratio, batch.slots[ends] // ratio
        entries = rotate(latents[ends], rotary, firsts)
        index_keys = rotate(self._norm(keys[ends], key_gain), rotary, firsts)
        cache.entries.flatten(0, 1)[slots] = self._entries.pack(entries)
        cache.index_keys.flatten(0, 1)[slots] = self._keys.pack(index_keys)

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
        spec, batch = self.spec, plan.batch
        queries = self._keys.unpack(self._keys.pack(rotate(queries, rotary, batch.positions)))
        weights = self._round(weights.float() * (spec.index_heads * spec.index_dim) ** -0.5)
        counts = (batch.positions + 1) // cache.ratio
        entries = batch.page_table.new_full((len(queries), spec.top_k), -1)
        blocks = entries.new_full((len(queries), spec.candidate_blocks * pick_blocks), -1)
        for (start, end), row in zip(plan.spans, batch.rows, strict=True):
            if start == end or not (count := int(counts[end - 1])):
                continue
            numbers = torch.arange(count + -count % TILE_KEYS, device=queries.device)
            slots = self._slots(batch, cache, row, numbers.clamp(max=count - 1))
            keys = self._keys.unpack(cache.index_keys.flatten(0, 1)[slots])
            for first in range(start, end, TILE_TOKENS):
                tile = slice(first, min(first + TILE_TOKENS, end))
                visible = numbers < counts[tile, None]
                if within is not None:
                    visible &= _is_among(numbers // spec.candidate_block_size, within[tile])
                scores = self._index_scores(queries[tile], weights[tile], keys)
                scores.masked_fill_(~visible, -torch.inf)
                entries[tile] = _best(scores, spec.top_k)
                if pick_blocks:
                    blocks[tile] = self._best_blocks(scores, counts[tile])
        return Selection(cache, entries, blocks if pick_blocks else None)

    def attend(
        self,
        queries: Tensor,
        kv: Tensor,
        layer: WindowLayer,
        window: Tensor,
        plan: Any,
        selection: Selection | None = None,
    ) -> Tensor:
        batch = plan.batch
        fresh = self._window_entries(kv, layer, batch.positions)
        stored, indices = plan.look_back(window, fresh, self.spec.window)
        plan.keep_newest(window, fresh)
        table = self._window.unpack(stored)
        if selection is not None:
            cache, chosen = selection.cache, selection.entries
            slots = self._slots(batch, cache, batch.token_rows[:, None], chosen.clamp(min=0))
            distinct, which = slots.unique(return_inverse=True)
            indices = torch.cat([indices, torch.where(chosen < 0, -1, len(table) + which)], dim=1)
            table = torch.cat([table, self._entries.unpack(cache.entries.flatten(0, 1)[distinct])])
        return self._attend(queries, batch.positions, layer, table, indices)

    def store_window(self, kv: Tensor, layer: WindowLayer, window: Tensor, plan: Any) -> None:
        plan.keep_newest(window, self._window_entries(kv, layer, plan.batch.positions))

    def attend_block(
        self,
        queries: Tensor,
        kv: Tensor,
        layer: WindowLayer,
        window: Tensor,
        rows: Tensor,
        starts: Tensor,
    ) -> Tensor:
        span, size = self.spec.window, len(queries) // len(rows)
        positions = starts[:, None] + torch.arange(-span, size, device=starts.device)
        own = positions[:, span:].flatten()
        context = window[rows[:, None], positions[:, :span] % window.shape[1]]
        fresh = self._window_entries(kv, layer, own).unflatten(0, (-1, size))
        table = self._window.unpack(torch.cat([context, fresh], dim=1).flatten(0, 1))
        indices = torch.arange(len(table), device=starts.device).view_as(positions)
        indices = indices.masked_fill(positions < 0, -1).repeat_interleave(size, dim=0)
        return self._attend(queries, own, layer, table, indices)

    def _attend(
        self, queries: Tensor, positions: Tensor, layer: WindowLayer, table: Tensor, indices: Tensor
    ) -> Tensor:
        """Attend to the rows of `table` that `indices` lists for each token. -1 is no entry."""
        # Zeros for index -1: an unwritten slot may hold NaN, which no mask cancels.
        table = pad(table, (0, 0, 0, 1))
        turned = _fill_tiles(rotate(queries, layer.rotary, positions).float())
        sinks, outputs = layer.sinks[:, None], []
        for tile, listed in zip(turned, _fill_tiles(indices), strict=True):
            entries = table[listed]
            logits = tile @ entries.mT * self.spec.head_dim**-0.5
            logits.masked_fill_(listed[:, None] < 0, -torch.inf)
            peak = logits.amax(dim=-1, keepdim=True)
            masses = torch.exp(logits - peak)
            total = masses.sum(dim=-1, keepdim=True) + torch.exp(sinks - peak)
            outputs.append((self._round(masses) @ entries / total).to(queries.dtype))
        return rotate(torch.cat(outputs)[: len(queries)], layer.rotary, positions, inverse=True)

    def _index_scores(self, queries: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
        """Return [tokens, keys] for at most one tile of tokens."""
        rows = _fill_tiles(queries)[0].flatten(0, 1)
        scores = []
        for block in keys.split(TILE_KEYS):
            products = (block @ rows.T).unflatten(1, (TILE_TOKENS, -1))[:, : len(queries)]
            scores.append(self._round(self._round(products).relu() * weights).sum(dim=-1))
        return self._round(torch.cat(scores).T.contiguous())

    def _best_blocks(self, scores: Tensor, counts: Tensor) -> Tensor:
        size = self.spec.candidate_block_size
        whole = pad(scores, (0, -scores.shape[1] % size), value=-torch.inf)
        peaks = whole.unflatten(1, (-1, size)).amax(dim=-1)
        newest = torch.arange(peaks.shape[1], device=scores.device) == (counts[:, None] - 1) // size
        return _best(peaks.masked_fill(newest, torch.inf), self.spec.candidate_blocks)

    def _slots(self, batch: Batch, cache: GlobalCache, rows: Tensor, numbers: Tensor) -> Tensor:
        per_page = self.page_size // cache.ratio
        return batch.page_table[rows, numbers // per_page].long() * per_page + numbers % per_page

    def _window_entries(self, kv: Tensor, layer: WindowLayer, positions: Tensor) -> Tensor:
        return self._window.pack(rotate(self._norm(kv, layer.gain), layer.rotary, positions))

    def _norm(self, x: Tensor, gain: Tensor) -> Tensor:
        return normalize(x, gain, self.spec.eps).to(self.spec.dtype)

    def _round(self, x: Tensor) -> Tensor:
        return x.to(self.spec.dtype).float()


def _fill_tiles(x: Tensor) -> Tensor:
    """Return [tiles, TILE_TOKENS, ...], the last tile filled up with zeros."""
    filler = x.new_zeros(-len(x) % TILE_TOKENS, *x.shape[1:])
    return torch.cat([x, filler]).view(-1, TILE_TOKENS, *x.shape[1:])


def _is_among(numbers: Tensor, listed: Tensor) -> Tensor:
    """Return [rows, numbers]: whether each of the rising numbers is in each row of `listed`."""
    # The spare last column takes the -1 of padding.
    present = listed.new_zeros((len(listed), int(numbers[-1]) + 2), dtype=torch.bool)
    present[torch.arange(len(listed), device=listed.device)[:, None], listed] = True
    return present[:, numbers]


def _best(scores: Tensor, k: int) -> Tensor:
    """Return where each row's k best scores above minus infinity are, rising, padded with -1."""
    width = scores.shape[1]
    best = top_indices(scores, min(k, width))
    best = best.masked_fill(scores.gather(1, best) == -torch.inf, width).sort().values
    return pad(best.masked_fill(best == width, -1), (0, k - best.shape[1]), value=-1).int()
