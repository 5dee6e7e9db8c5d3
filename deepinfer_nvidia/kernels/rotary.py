"""The head norms, RoPE and the cache write, in one pass over the projections."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from deepinfer_core.api import Batch, Rotary
from deepinfer_nvidia.kernels.fp8 import to_e4m3
from deepinfer_nvidia.kernels.launch import await_inputs_briefly, launch

WARPS = 2
# Each thread then loads the most that it can at once: eight values.
FULL_BLOCK = tl.constexpr(8 * 32 * WARPS)


@triton.jit
def _move_heads(
    source: tl.tensor,
    target: tl.tensor,
    angles: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TURNED: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
    NORM: tl.constexpr = False,
) -> None:
    """Copy heads, turning their first `TURNED` pairs. A gain, or `NORM`, has them normalised."""
    HALF: tl.constexpr = HEAD_DIM // 2
    # With fewer, a thread would hold less of a head, and the norm would sum in another order. A
    # rank that has only some heads must give the bits of one device.
    FEWEST: tl.constexpr = (
        FULL_BLOCK // triton.next_power_of_2(HALF) if NORM or gain is not None else 1
    )
    heads = tl.arange(0, triton.next_power_of_2(max(HEADS, FEWEST)))[:, None]
    channels = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    in_half = channels < HALF
    mask = (heads < HEADS) & in_half
    lows, highs = channels, HALF + channels
    if TURNED > 0 and TURNED < HALF:  # The other channels are paired too, with an angle of zero.
        lows = tl.where(channels < TURNED, channels, TURNED + channels)
        highs = tl.where(channels < TURNED, TURNED + channels, highs)
    if gain is not None:
        low_gain = tl.load(gain + lows, in_half).to(tl.float32)
        high_gain = tl.load(gain + highs, in_half).to(tl.float32)
    if TURNED > 0:
        cos = tl.load(angles + channels, channels < TURNED, 1.0)
        sin = tl.load(angles + TURNED + channels, channels < TURNED, 0.0)

    # Only the projections come from the kernels just before. The rest is older than the
    # embedding, which lets no kernel start early.
    await_inputs_briefly()
    source += heads * HEAD_DIM
    low = tl.load(source + lows, mask, 0.0).to(tl.float32)
    high = tl.load(source + highs, mask, 0.0).to(tl.float32)
    if NORM or gain is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / HEAD_DIM + eps)[:, None]
        if gain is None:
            low, high = low * factor, high * factor
        else:
            low, high = low * (factor * low_gain), high * (factor * high_gain)
    if TURNED > 0:
        low, high = low * cos - high * sin, high * cos + low * sin
    if target.dtype.element_ty == tl.uint8:  # Like the reference, it rounds to the dtype first.
        low = to_e4m3(low.to(source.dtype.element_ty).to(tl.float32))
        high = to_e4m3(high.to(source.dtype.element_ty).to(tl.float32))
    target += heads * TARGET_STRIDE
    tl.store(target + lows, low, mask)
    tl.store(target + highs, high, mask)


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def _rotate_and_cache(
    qkv: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    eps: tl.tensor,
    qkv_stride: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TURNED: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    VALUE_NORM: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    qkv += token * qkv_stride
    angles = table + tl.load(positions + token) * (2 * TURNED)
    BLOCK: tl.constexpr = PAGE * HEAD_DIM
    if tl.program_id(1) == 0:
        queries += token * HEADS * HEAD_DIM
        _move_heads(qkv, queries, angles, query_gain, eps, HEADS, HEAD_DIM, TURNED, HEAD_DIM)
    elif KV_HEADS > 0:
        slot = tl.load(slots + token)
        keys = cache + slot // PAGE * PAGE_STRIDE + slot % PAGE * HEAD_DIM
        qkv += HEADS * HEAD_DIM
        if tl.program_id(1) == 1:
            _move_heads(qkv, keys, angles, key_gain, eps, KV_HEADS, HEAD_DIM, TURNED, BLOCK)
        else:
            qkv += KV_HEADS * HEAD_DIM
            values = keys + KV_HEADS * BLOCK
            _move_heads(qkv, values, None, None, eps, KV_HEADS, HEAD_DIM, 0, BLOCK, VALUE_NORM)


def rotate_and_cache(
    qkv: Tensor, rotary: Rotary, cache: Tensor | None, batch: Batch, *, value_norm: bool = False
) -> Tensor:
    """Without a cache, `qkv` has only queries."""
    kv_heads, page_size, stride = (
        (0, 0, 0) if cache is None else (*cache.shape[2:4], cache.stride(0))
    )
    tokens, heads, head_dim = len(qkv), qkv.shape[1] - 2 * kv_heads, qkv.shape[2]
    queries = qkv.new_empty(tokens, heads, head_dim)
    if qkv.stride()[1:] != (head_dim, 1):
        qkv = qkv.contiguous()
    launch(
        _rotate_and_cache,
        (tokens, 3 if kv_heads else 1),
        *(qkv, queries, cache, batch.positions, batch.slots, rotary.table),
        *(rotary.query_gain, rotary.key_gain, rotary.eps, qkv.stride(0), heads, kv_heads, head_dim),
        *(rotary.table.shape[1] // 2, page_size, stride, value_norm),
        num_warps=WARPS,
    )
    return queries
