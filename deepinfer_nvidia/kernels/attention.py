"""Paged causal attention. The cache is [page, key or value, head, slot, channel].

One kernel serves prefill, decode and verification. For one key head, a sequence's queries are the
*lines* (token, head in the group), and a program takes a tile of consecutive lines through the
pages in order.

In invariant mode each page is attended to by itself, and then merged into those before it. A line
then gets the same bits wherever it falls, and whether one program takes all its pages or each page
has its own. With a window, a program begins at the first page that its first line sees.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepinfer_core.api import Batch, DenseAttentionSpec
from deepinfer_nvidia.kernels.fp8 import from_e4m3
from deepinfer_nvidia.kernels.launch import Tile, await_inputs, cdiv, launch, opaque

# For each tile: its sequence's row, first token, number of tokens and length; and its first line.
FIELDS = tl.constexpr(8)
# Finite, so that a line that has seen no key yet does not compute infinity minus infinity.
NO_PEAK = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(math.log2(math.e))


class Shape(NamedTuple):
    """How a batch's attention is shared out."""

    tile: Tile
    splits: int = 1
    """Programs that share a tile's pages, so that a small batch can fill the GPU. A power of 2."""
    decoding: bool = False
    """Masks then cost little, and one masked loop keeps more loads in flight than two loops do."""
    invariant: bool = False
    """Each page is attended to by itself. Without splits, one tile is invariant either way."""


class Work(NamedTuple):
    """A batch, cut into tiles."""

    records: Tensor
    page_table: Tensor
    shape: Shape


@triton.jit(
    do_not_specialize=["num_sequences", "num_tiles"],
    do_not_specialize_on_alignment=["query_starts", "seq_lens", "rows"],
)
def _cut_into_tiles(
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    rows: tl.tensor,
    records: tl.tensor,
    num_sequences: tl.tensor,
    num_tiles: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sequence i owns the tiles from (lines before it) // BLOCK_M + i, which wastes at most one."""
    await_inputs()
    tiles = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    low, high = tl.zeros((BLOCK,), tl.int32), tl.full((BLOCK,), num_sequences, tl.int32)
    while tl.max(high - low) > 1:
        middle = (low + high) // 2
        reached = tl.load(query_starts + middle) * GROUP // BLOCK_M + middle <= tiles
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)

    start = tl.load(query_starts + low)
    count = tl.load(query_starts + low + 1) - start
    index = tiles - (start * GROUP // BLOCK_M + low)
    # Last lines first: they see the most keys, and should not be the ones that start late.
    first_line = (tl.cdiv(count * GROUP, BLOCK_M) - 1 - index) * BLOCK_M
    records += tiles * FIELDS
    mask = tiles < num_tiles
    tl.store(records, tl.load(rows + low), mask)
    tl.store(records + 1, start, mask)
    tl.store(records + 2, count, mask)
    tl.store(records + 3, tl.load(seq_lens + low), mask)
    tl.store(records + 4, first_line, mask)


def cut_into_tiles(batch: Batch, group: int, shape: Shape) -> Work:
    num_tiles, block = len(batch.positions) * group // shape.tile.m + len(batch.rows), 128
    records = batch.page_table.new_empty(num_tiles, FIELDS.value)
    launch(
        _cut_into_tiles,
        (cdiv(num_tiles, block),),
        *(batch.query_starts, batch.seq_lens, batch.rows, records),
        *(len(batch.rows), num_tiles, group, shape.tile.m, block),
    )
    return Work(records, batch.page_table, shape)


@triton.jit
def _merge(state: tl.tuple, other: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Join the (peak, mass, mixed) of two runs of keys. An empty run changes nothing."""
    peak = tl.maximum(state[0], other[0])
    kept, added = tl.exp2(state[0] - peak), tl.exp2(other[0] - peak)
    mass = tl.fma(state[1], kept, other[1] * added)
    return peak, mass, tl.fma(state[2], kept[:, None], other[2] * added[:, None])


@triton.jit
def _no_keys(LINES: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    peak = tl.full((LINES,), NO_PEAK, tl.float32)
    return peak, tl.zeros((LINES,), tl.float32), tl.zeros((LINES, WIDTH), tl.float32)


@triton.jit
def _reciprocal_mass(
    peak: tl.tensor, mass: tl.tensor, sinks: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + heads) * LOG2_E - peak)
    return (1 / mass)[:, None]


@triton.jit
def _fold_pages(
    state: tl.tuple,
    q: tl.tensor,
    positions: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    INVARIANT: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The online softmax. Explicit FMAs keep the masked and the unmasked loop to the same bits."""
    peak, mass, mixed = state
    slots, channels = tl.arange(0, PAGE), tl.arange(0, q.shape[1])
    offsets = slots[:, None] * HEAD_DIM + channels[None, :]
    VALUES: tl.constexpr = KV_HEADS * PAGE * HEAD_DIM
    for index in range(first, end):
        keys = cache + tl.load(pages + index).to(tl.int64) * PAGE_STRIDE + offsets
        key_positions = index * PAGE + slots
        if MASKED or q.shape[1] != HEAD_DIM:
            # An unwritten slot may hold NaN, which a weight of zero would not cancel.
            written = (key_positions < length)[:, None] & (channels < HEAD_DIM)[None, :]
            k, v = tl.load(keys, written, 0), tl.load(keys + VALUES, written, 0)
        else:
            k, v = tl.load(keys), tl.load(keys + VALUES)
        if k.dtype == tl.uint8:  # If Triton saw the bytes, small tiles would sum in another order.
            k, v = opaque(from_e4m3(k).to(q.dtype)), opaque(from_e4m3(v).to(q.dtype))
        scores = tl.dot(q, k.T, input_precision="ieee")
        if SOFTCAP is not None:  # tanh, before the cap multiplies it as the scale.
            scores = 2 * tl.sigmoid(scores * (2 * SOFTCAP)) - 1
        if MASKED:
            visible = key_positions[None, :] <= positions[:, None]
            if WINDOW is not None:
                visible &= key_positions[None, :] > positions[:, None] - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        top = tl.maximum(NO_PEAK if INVARIANT else peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(tl.fma(scores, scale, -top[:, None]))
        if INVARIANT:
            alone = top, tl.sum(weights, 1), tl.dot(weights.to(v.dtype), v, input_precision="ieee")
            peak, mass, mixed = _merge((peak, mass, mixed), alone)
        else:
            decay = tl.exp2(peak - top)
            peak, mass = top, tl.fma(mass, decay, tl.sum(weights, 1))
            mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
    return peak, mass, mixed


@triton.jit(do_not_specialize=["table_stride", "splits"])
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    totals: tl.tensor,
    sinks: tl.tensor,
    records: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    DECODING: tl.constexpr,
    INVARIANT: tl.constexpr,
) -> None:
    await_inputs()
    kv_head, split = tl.program_id(0) % KV_HEADS, tl.program_id(1)
    record = records + tl.program_id(0) // KV_HEADS * FIELDS
    row, start, count = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    length, first_line = tl.load(record + 3), tl.load(record + 4)
    if first_line < 0:
        return

    lines = first_line + tl.arange(0, BLOCK_M)
    tokens, real = lines // GROUP, lines < count * GROUP
    heads = ((start + tokens).to(tl.int64) * KV_HEADS + kv_head) * GROUP + lines % GROUP
    channels = tl.arange(0, triton.next_power_of_2(HEAD_DIM))
    mask = real[:, None] & (channels < HEAD_DIM)[None, :]
    q = tl.load(queries + heads[:, None] * HEAD_DIM + channels[None, :], mask, 0.0)

    past = length - count
    seen = past + tl.minimum(tl.cdiv(first_line + BLOCK_M, GROUP), count)
    oldest = 0
    if WINDOW is not None:
        oldest = tl.maximum(past + first_line // GROUP + 1 - WINDOW, 0) // PAGE
    share = tl.cdiv(tl.cdiv(seen, PAGE) - oldest, splits)
    first = oldest + split * share
    end = tl.minimum(first + share, tl.cdiv(seen, PAGE))
    cache += kv_head * PAGE * HEAD_DIM
    pages = page_table + row.to(tl.int64) * table_stride
    state, inputs = _no_keys(BLOCK_M, q.shape[1]), (q, past + tokens, cache, pages, seen, scale)
    if not DECODING and WINDOW is None:
        # Every line sees the whole of the pages before this one.
        diagonal = tl.maximum(first, tl.minimum((past + first_line // GROUP + 1) // PAGE, end))
        state = _fold_pages(
            state,
            *inputs,
            first,
            diagonal,
            KV_HEADS,
            HEAD_DIM,
            PAGE,
            PAGE_STRIDE,
            WINDOW,
            SOFTCAP,
            INVARIANT,
            MASKED=False,
        )
        first = diagonal
    peak, mass, mixed = _fold_pages(
        state,
        *inputs,
        first,
        end,
        KV_HEADS,
        HEAD_DIM,
        PAGE,
        PAGE_STRIDE,
        WINDOW,
        SOFTCAP,
        INVARIANT,
        MASKED=True,
    )

    if totals is None:
        mixed *= _reciprocal_mass(peak, mass, sinks, kv_head * GROUP + lines % GROUP)
    else:
        heads = heads * splits + split
        tl.store(totals + 2 * heads, peak, real)
        tl.store(totals + 2 * heads + 1, mass, real)
    tl.store(out + heads[:, None] * HEAD_DIM + channels[None, :], mixed, mask)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    parts: tl.tensor,
    totals: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    await_inputs()
    head = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    channels = tl.arange(0, triton.next_power_of_2(HEAD_DIM))[None, :]
    state, mask = _no_keys(1, channels.shape[1]), channels < HEAD_DIM
    for first in range(0, splits, AT_ONCE):
        for offset in tl.static_range(AT_ONCE):
            split = head * splits + first + offset
            peak, mass = tl.load(totals + 2 * split), tl.load(totals + 2 * split + 1)
            mixed = tl.load(parts + split[:, None] * HEAD_DIM + channels, mask)
            state = _merge(state, (peak, mass, mixed))
    mixed = state[2] * _reciprocal_mass(state[0], state[1], sinks, head % HEADS)
    tl.store(out + head[:, None] * HEAD_DIM + channels, mixed, mask)


def attend(
    queries: Tensor,
    cache: Tensor,
    work: Work,
    spec: DenseAttentionSpec,
    sinks: Tensor | None = None,
) -> Tensor:
    _, _, kv_heads, page_size, head_dim = cache.shape
    heads, (tile, splits, decoding, invariant) = queries.shape[1], work.shape
    scale, inside_tanh = (
        (spec.softcap, spec.scale / spec.softcap) if spec.softcap else (spec.scale, None)
    )
    out = torch.empty_like(queries)
    parts, totals = out, None
    if splits > 1:
        totals = out.new_empty(len(queries) * heads, splits, 2, dtype=torch.float32)
        parts = totals.new_empty(len(totals), splits, head_dim)
    launch(
        _attend,
        (len(work.records) * kv_heads, splits),
        *(queries, cache, parts, totals, sinks, work.records, work.page_table),
        *(work.page_table.stride(0), splits, scale * LOG2_E.value),
        *(heads // kv_heads, kv_heads, head_dim, page_size, cache.stride(0)),
        *(spec.window, inside_tanh, tile.m, decoding, invariant),
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,
    )
    if totals is not None:
        merge_splits(parts, totals, out, sinks)
    return out


def merge_splits(parts: Tensor, totals: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
    """Join [lines, splits, width] sums by their peaks and masses, into [T, heads, width]."""
    lines, splits, width = parts.shape
    arguments = parts, totals, sinks, out, splits, out.shape[1], width, min(splits, 16)
    launch(_merge_splits, (lines,), *arguments, num_warps=1, enable_fp_fusion=False)
