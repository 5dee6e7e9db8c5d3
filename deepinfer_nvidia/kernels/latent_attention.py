"""Latent attention in its absorbed form. The cache is [page, slot, latent and then rotary key].

All the heads read the same entries, so a tile of *lines* (token, head) takes each entry once, as
both its key and its value. A line's bits depend only on the tile's size and on the splits.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepinfer_core.api import Batch, LatentAttentionSpec, LatentLayer
from deepinfer_nvidia.kernels.attention import FIELDS, NO_PEAK, Work, merge_splits
from deepinfer_nvidia.kernels.launch import Tile, await_inputs, cdiv, launch, power_of_two


def padded(width: int) -> int:
    """A product needs 16 channels."""
    return max(power_of_two(width), 16)


@triton.jit
def rotated(
    x: tl.tensor,
    angles: tl.tensor,
    real: tl.tensor,
    ROPE: tl.constexpr,
    WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Load [rows, WIDTH] from a column of addresses, and turn each pair where it lies."""
    channels = tl.arange(0, WIDTH)[None, :]
    if INTERLEAVED:
        pairs, first, partners = channels // 2, channels % 2 == 0, channels ^ 1
    else:
        HALF: tl.constexpr = ROPE // 2
        pairs, first, partners = channels % HALF, channels < HALF, (channels + HALF) % ROPE
    mask = real & (channels < ROPE)
    own = tl.load(x + channels, mask, 0.0).to(tl.float32)
    other = tl.load(x + partners, mask, 0.0).to(tl.float32)
    cos, sin = tl.load(angles + pairs, mask, 0.0), tl.load(angles + ROPE // 2 + pairs, mask, 0.0)
    return own * cos + tl.where(first, -other, other) * sin


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def _cache_latents(
    kv: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    kv += token * (LATENT + ROPE)
    entry = cache + tl.load(slots + token) * (LATENT + ROPE)
    channels = tl.arange(0, triton.next_power_of_2(LATENT))
    latent = tl.load(kv + channels, channels < LATENT, 0.0).to(tl.float32)
    gains = tl.load(gain + channels, channels < LATENT).to(tl.float32)
    normed = latent * tl.rsqrt(tl.sum(latent * latent) / LATENT + eps) * gains
    tl.store(entry + channels, normed, channels < LATENT)

    WIDTH: tl.constexpr = triton.next_power_of_2(ROPE)
    angles = table + tl.load(positions + token) * ROPE
    key = rotated(kv + LATENT, angles, True, ROPE, WIDTH, INTERLEAVED)
    rotary = tl.arange(0, WIDTH)[None, :]
    tl.store(entry + LATENT + rotary, key, rotary < ROPE)


def cache_latents(
    kv: Tensor, layer: LatentLayer, cache: Tensor, batch: Batch, spec: LatentAttentionSpec
) -> None:
    launch(
        _cache_latents,
        (len(kv),),
        *(kv.contiguous(), cache, batch.positions, batch.slots, layer.table, layer.gain),
        *(float(layer.eps), spec.latent_dim, spec.rope_dim, spec.interleaved),
        num_warps=1,
    )


@triton.jit(do_not_specialize=["tokens"])
def _matmul_by_head(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    wanted: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    X_HEAD_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    N_STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    await_inputs()
    TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    head = tl.program_id(1)
    rows = tl.program_id(0) // TILES * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    if wanted is not None:  # noqa: SIM102
        if tl.max(tl.load(wanted + rows, rows < tokens, 0).to(tl.int32)) == 0:
            return
    columns = tl.program_id(0) % TILES * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    lines = rows.to(tl.int64) * HEADS + head
    x += rows.to(tl.int64) * TOKEN_STRIDE + head * X_HEAD_STRIDE
    weights += head * HEAD_STRIDE + columns * N_STRIDE
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        a = tl.load(x + inner[None, :], (rows < tokens) & (inner < K)[None, :], 0.0)
        b = tl.load(weights + inner[:, None] * K_STRIDE, (inner < K)[:, None] & (columns < N), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    tl.store(out + lines * N + columns, total, (rows < tokens) & (columns < N))


def matmul_by_head(x: Tensor, weights: Tensor, tile: Tile, wanted: Tensor | None) -> Tensor:
    """Return the first channels of [T, heads, width] times [heads, in, out].

    Tokens that are not `wanted` may be left unwritten.
    """
    (heads, K, N), tokens = weights.shape, len(x)
    out = x.new_empty(tokens, heads, N)
    launch(
        _matmul_by_head,
        (cdiv(tokens, tile.m) * cdiv(N, tile.n), heads),
        *(x, weights, out, wanted, tokens, heads, N, K, *x.stride()[:2], *weights.stride()),
        *(tile.m, tile.n, tile.k),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


@triton.jit(do_not_specialize=["table_stride", "splits"])
def _attend_to_latents(
    absorbed: tl.tensor,
    queries: tl.tensor,
    angles: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    totals: tl.tensor,
    expands: tl.tensor,
    log_masses: tl.tensor,
    records: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
) -> None:
    await_inputs()
    record, split = records + tl.program_id(0) * FIELDS, tl.program_id(1)
    row, start, count = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    length, first_line = tl.load(record + 3), tl.load(record + 4)
    past = length - count
    seen = past + tl.minimum(tl.cdiv(first_line + BLOCK_M, HEADS), count)
    if expands is not None:
        seen = tl.where(tl.load(expands + start, first_line >= 0, 0) != 0, past, seen)
    if first_line < 0 or seen == 0:
        return

    lines = first_line + tl.arange(0, BLOCK_M)[:, None]
    positions, real = past + lines // HEADS, lines < count * HEADS
    last_keys = tl.minimum(positions, seen - 1)
    lines = start.to(tl.int64) * HEADS + lines
    channels, rotary = tl.arange(0, BLOCK_LATENT)[None, :], tl.arange(0, BLOCK_ROPE)[None, :]
    q = tl.load(absorbed + lines * LATENT + channels, real & (channels < LATENT), 0.0)
    queries += lines * (NOPE + ROPE) + NOPE
    angles += positions * ROPE
    turned = rotated(queries, angles, real, ROPE, BLOCK_ROPE, INTERLEAVED).to(q.dtype)

    share = tl.cdiv(tl.cdiv(seen, BLOCK_N), splits) * BLOCK_N
    pages, slots = page_table + row.to(tl.int64) * table_stride, tl.arange(0, BLOCK_N)
    peak, mass = tl.full((BLOCK_M,), NO_PEAK, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    mixed = tl.zeros((BLOCK_M, BLOCK_LATENT), tl.float32)
    for first in range(split * share, tl.minimum((split + 1) * share, seen), BLOCK_N):
        slot = tl.load(pages + first // PAGE).to(tl.int64) * PAGE + first % PAGE
        entries = cache + slot * (LATENT + ROPE) + slots[:, None] * (LATENT + ROPE)
        # An unwritten slot may hold NaN, which a weight of zero would not cancel.
        written = (first + slots < seen)[:, None]
        latents = tl.load(entries + channels, written & (channels < LATENT), 0.0)
        keys = tl.load(entries + LATENT + rotary, written & (rotary < ROPE), 0.0)
        scores = tl.dot(q, latents.T, input_precision="ieee")
        scores = tl.dot(turned, keys.T, scores, input_precision="ieee")
        scores = tl.where(first + slots[None, :] <= last_keys, scores, float("-inf"))
        top = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(tl.fma(scores, scale, -top[:, None])), tl.exp2(peak - top)
        peak, mass = top, tl.fma(mass, decay, tl.sum(weights, 1))
        mixed *= decay[:, None]
        mixed = tl.dot(weights.to(latents.dtype), latents, mixed, input_precision="ieee")

    if log_masses is not None:
        tl.store(log_masses + lines, (peak + tl.log2(mass))[:, None], real)
    if totals is None:
        mixed *= (1 / mass)[:, None]
    else:
        lines = lines * splits + split
        tl.store(totals + 2 * lines, peak[:, None], real)
        tl.store(totals + 2 * lines + 1, mass[:, None], real)
    tl.store(out + lines * LATENT + channels, mixed, real & (channels < LATENT))


def attend_to_latents(
    absorbed: Tensor,
    queries: Tensor,
    table: Tensor,
    cache: Tensor,
    work: Work,
    spec: LatentAttentionSpec,
    expands: Tensor | None,
    log_masses: Tensor | None,
) -> None:
    """Overwrite [T, heads, latent_dim] `absorbed` with each line's mean of the latents.

    A token that `expands` sees only those before the step. `log_masses` gets the logarithm of the
    sum of each line's weights.
    """
    tile, splits = work.shape.tile, work.shape.splits
    parts, totals = absorbed, None
    if splits > 1:
        totals = absorbed.new_empty(len(queries) * spec.num_heads, splits, 2, dtype=torch.float32)
        parts = totals.new_empty(len(totals), splits, spec.latent_dim)
    launch(
        _attend_to_latents,
        (len(work.records), splits),
        *(absorbed, queries, table, cache, parts, totals, expands, log_masses, work.records),
        *(work.page_table, work.page_table.stride(0), splits, spec.scale * math.log2(math.e)),
        spec.num_heads,
        *(spec.nope_dim, spec.latent_dim, spec.rope_dim, spec.interleaved, cache.shape[1]),
        *(tile.m, tile.n),
        *(padded(spec.latent_dim), padded(spec.rope_dim)),
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,
    )
    if totals is not None:
        merge_splits(parts, totals, absorbed)
