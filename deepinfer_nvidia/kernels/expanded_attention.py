"""Latent attention of a prompt's chunk to itself, with every head's keys and values expanded.

At DeepSeek-V3's shape a query and a key then take 320 products, and not the absorbed form's 1,088.
The tokens before the chunk stay absorbed, because expanding a long context would take gigabytes.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepinfer_core.api import Batch, LatentAttentionSpec
from deepinfer_nvidia.kernels.attention import NO_PEAK
from deepinfer_nvidia.kernels.latent_attention import padded, rotated
from deepinfer_nvidia.kernels.launch import Tile, await_inputs, launch

# A chunk after earlier tokens takes both forms, which repays only from so many tiles on.
FEWEST_LATER_TILES = 8


class Chunks(NamedTuple):
    """Which of a step's sequences are expanded. Only the device knows."""

    batch: Batch
    tile: Tile
    tile_ends: Tensor
    owners: Tensor
    """The sequence of each tile that the step may have, or the number of sequences."""
    expands: Tensor
    absorbs: Tensor
    """[T] Whether a token needs each form."""


def find_chunks(batch: Batch, tile: Tile) -> Chunks:
    tokens, shortest, counts = len(batch.positions), tile.m // 2, batch.query_starts.diff()
    goes_on, indices = batch.seq_lens > counts, torch.arange(tokens, device=counts.device)
    expands = counts >= torch.where(goes_on, FEWEST_LATER_TILES * tile.m, shortest)
    ends = ((counts + tile.m - 1) // tile.m * expands).cumsum(0)
    owners = torch.searchsorted(ends, indices[: tokens // shortest], right=True)
    sequences = torch.searchsorted(batch.query_starts[1:-1], indices, right=True)
    return Chunks(batch, tile, ends, owners, expands[sequences], (goes_on | ~expands)[sequences])


@triton.jit
def _load(starts: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, triton.next_power_of_2(max(WIDTH, 16)))[None, :]
    return tl.load(starts + channels, wanted & (channels < WIDTH), 0.0)


@triton.jit(
    do_not_specialize=["sequences"], do_not_specialize_on_alignment=["query_starts", "seq_lens"]
)
def _attend_expanded(
    queries: tl.tensor,
    angles: tl.tensor,
    expanded: tl.tensor,
    entries: tl.tensor,
    log_masses: tl.tensor,
    out: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    tile_ends: tl.tensor,
    owners: tl.tensor,
    sequences: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    VALUE: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
) -> None:
    await_inputs()
    sequence, head = tl.load(owners + tl.program_id(0)), tl.program_id(1)
    if sequence == sequences:
        return
    start = tl.load(query_starts + sequence)
    count = (tl.load(query_starts + sequence + 1) - start).to(tl.int32)
    past = tl.load(seq_lens + sequence) - count
    # Last tokens first: they see the most keys, and should not be the ones that start late.
    first = (tl.load(tile_ends + sequence) - 1 - tl.program_id(0)).to(tl.int32) * BLOCK_M
    tokens = first + tl.arange(0, BLOCK_M)[:, None]
    real, lines = tokens < count, (start + tokens) * HEADS + head

    queries += lines * (NOPE + ROPE)
    q, angles = _load(queries, real, NOPE), angles + (past + tokens) * ROPE
    turned = rotated(queries + NOPE, angles, real, ROPE, BLOCK_ROPE, INTERLEAVED).to(q.dtype)
    # All the earlier tokens count as one key, whose value is their mean.
    goes_on = real & (past > 0)
    peak = tl.load(log_masses + lines, goes_on, NO_PEAK).reshape(BLOCK_M)
    mass = tl.full((BLOCK_M,), 1.0, tl.float32)
    mixed = _load(out + lines * VALUE, goes_on, VALUE).to(tl.float32)

    offsets = tl.arange(0, BLOCK_N)
    expanded += (start * HEADS + head) * (NOPE + VALUE)
    entries += start * (LATENT + ROPE) + LATENT
    for DIAGONAL in tl.static_range(2):
        end = tl.minimum(first + BLOCK_M, count) if DIAGONAL else first
        for key in range(first if DIAGONAL else 0, end, BLOCK_N):
            rows = (key + offsets)[:, None].to(tl.int64)
            seen, own = rows < count if DIAGONAL else True, expanded + rows * HEADS * (NOPE + VALUE)
            scores = tl.dot(q, _load(own, seen, NOPE).T, input_precision="ieee")
            shared = _load(entries + rows * (LATENT + ROPE), seen, ROPE)
            scores = tl.dot(turned, shared.T, scores, input_precision="ieee")
            if DIAGONAL:
                scores = tl.where(key + offsets[None, :] <= tokens, scores, float("-inf"))
            top = tl.maximum(peak, tl.max(scores, 1) * scale)
            weights, decay = tl.exp2(scores * scale - top[:, None]), tl.exp2(peak - top)
            peak, mass = top, mass * decay + tl.sum(weights, 1)
            values, mixed = _load(own + NOPE, seen, VALUE), mixed * decay[:, None]
            mixed = tl.dot(weights.to(values.dtype), values, mixed, input_precision="ieee")
    channels = tl.arange(0, mixed.shape[1])[None, :]
    tl.store(out + lines * VALUE + channels, mixed / mass[:, None], real & (channels < VALUE))


def attend_expanded(
    queries: Tensor,
    table: Tensor,
    expanded: Tensor,
    entries: Tensor,
    log_masses: Tensor,
    out: Tensor,
    chunks: Chunks,
    spec: LatentAttentionSpec,
) -> None:
    """`out` and `log_masses` come from the earlier tokens. The rest are the step's own."""
    batch, tile = chunks.batch, chunks.tile
    launch(
        _attend_expanded,
        (len(chunks.owners), spec.num_heads),
        *(queries, table, expanded, entries, log_masses, out, batch.query_starts, batch.seq_lens),
        *(chunks.tile_ends, chunks.owners, len(batch.rows), spec.scale * math.log2(math.e)),
        *(spec.num_heads, spec.nope_dim, spec.value_dim, spec.latent_dim, spec.rope_dim),
        *(spec.interleaved, tile.m, tile.n, padded(spec.rope_dim)),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
