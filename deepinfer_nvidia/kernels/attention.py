"""Paged causal attention. The cache is [page, key or value, head, slot, channel].

One kernel serves prefill, decode and verification. For one key head, a sequence's queries are the
*lines* (token, head in the group), and a program takes a tile of consecutive lines through the
pages in order. Given one tile shape and no splits, a line gets the same bits wherever it falls.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepinfer_core.api import Batch
from deepinfer_nvidia.kernels.launch import Tile, await_inputs, cdiv, launch

# For each tile: its sequence's row, first token, number of tokens and length; and its first line.
FIELDS = tl.constexpr(8)
# Finite, so that a line that has seen no key yet does not compute infinity minus infinity.
NO_PEAK = tl.constexpr(-1e30)


class Work(NamedTuple):
    """A batch, cut into tiles."""

    records: Tensor
    page_table: Tensor
    tile: Tile
    splits: int
    """Programs that share a tile's pages, so that a small batch can fill the GPU."""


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


def cut_into_tiles(batch: Batch, group: int, tile: Tile, splits: int = 1) -> Work:
    num_tiles, block = len(batch.positions) * group // tile.m + len(batch.rows), 128
    records = batch.page_table.new_empty(num_tiles, FIELDS.value)
    launch(
        _cut_into_tiles,
        (cdiv(num_tiles, block),),
        *(batch.query_starts, batch.seq_lens, batch.rows, records),
        *(len(batch.rows), num_tiles, group, tile.m, block),
    )
    return Work(records, batch.page_table, tile, splits)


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
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The online softmax. Explicit FMAs keep the masked and the unmasked loop to the same bits."""
    peak, mass, mixed = state
    slots, channels = tl.arange(0, PAGE), tl.arange(0, q.shape[1])
    offsets = slots[:, None] * HEAD_DIM + channels[None, :]
    VALUES: tl.constexpr = KV_HEADS * PAGE * HEAD_DIM
    for index in range(first, end):
        keys = cache + tl.load(pages + index).to(tl.int64) * (2 * VALUES) + offsets
        key_positions = index * PAGE + slots
        if MASKED or q.shape[1] != HEAD_DIM:
            # An unwritten slot may hold NaN, which a weight of zero would not cancel.
            written = (key_positions < length)[:, None] & (channels < HEAD_DIM)[None, :]
            k, v = tl.load(keys, written, 0.0), tl.load(keys + VALUES, written, 0.0)
        else:
            k, v = tl.load(keys), tl.load(keys + VALUES)
        scores = tl.dot(q, k.T, input_precision="ieee")
        if MASKED:
            scores = tl.where(key_positions[None, :] <= positions[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
        decay = tl.exp2(peak - new_peak)
        mass = tl.fma(mass, decay, tl.sum(weights, 1))
        mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
        peak = new_peak
    return peak, mass, mixed


@triton.jit(do_not_specialize=["table_stride", "splits"])
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    log_masses: tl.tensor,
    records: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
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
    share = tl.cdiv(tl.cdiv(seen, PAGE), splits)
    first, end = split * share, tl.minimum((split + 1) * share, tl.cdiv(seen, PAGE))
    cache += kv_head * PAGE * HEAD_DIM
    pages = page_table + row.to(tl.int64) * table_stride
    state = (
        tl.full((BLOCK_M,), NO_PEAK, tl.float32),
        tl.zeros((BLOCK_M,), tl.float32),
        tl.zeros(q.shape, tl.float32),
    )
    # Every line sees the whole of the pages before this one.
    diagonal = tl.maximum(first, tl.minimum((past + first_line // GROUP + 1) // PAGE, end))
    inputs = q, past + tokens, cache, pages, seen, scale
    state = _fold_pages(state, *inputs, first, diagonal, KV_HEADS, HEAD_DIM, PAGE, False)
    peak, mass, mixed = _fold_pages(state, *inputs, diagonal, end, KV_HEADS, HEAD_DIM, PAGE, True)

    if log_masses is not None:
        heads = heads * splits + split
        mass = tl.maximum(mass, 1e-30)
        tl.store(log_masses + heads, peak + tl.log2(mass), real)
    tl.store(out + heads[:, None] * HEAD_DIM + channels[None, :], mixed * (1 / mass)[:, None], mask)


@triton.jit
def _merge_splits(
    parts: tl.tensor,
    log_masses: tl.tensor,
    out: tl.tensor,
    SPLITS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    await_inputs()
    head = tl.program_id(0)
    splits = head * SPLITS + tl.arange(0, SPLITS)
    channels = tl.arange(0, triton.next_power_of_2(HEAD_DIM))
    mask = channels < HEAD_DIM
    logs = tl.load(log_masses + splits)
    values = tl.load(parts + splits[:, None] * HEAD_DIM + channels[None, :], mask[None, :])
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * HEAD_DIM + channels, merged, mask)


def attend(queries: Tensor, cache: Tensor, work: Work, scale: float) -> Tensor:
    _, _, kv_heads, page_size, head_dim = cache.shape
    heads, tile, splits = queries.shape[1], work.tile, work.splits
    out = torch.empty_like(queries)
    parts, log_masses = out, None
    if splits > 1:
        log_masses = out.new_empty(len(queries) * heads, splits, dtype=torch.float32)
        parts = log_masses.new_empty(*log_masses.shape, head_dim)
    launch(
        _attend,
        (len(work.records) * kv_heads, splits),
        *(queries, cache, parts, log_masses, work.records, work.page_table),
        *(work.page_table.stride(0), splits, scale * math.log2(math.e)),
        *(heads // kv_heads, kv_heads, head_dim, page_size, tile.m),
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,
    )
    if log_masses is not None:
        launch(_merge_splits, (len(parts),), parts, log_masses, out, splits, head_dim, num_warps=2)
    return out
