"""The head norms, RoPE and the cache write, in one pass over the projections."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from deepinfer_core.api import Batch, Rotary
from deepinfer_nvidia.kernels.launch import await_inputs_briefly, launch


@triton.jit
def _move_heads(
    source: tl.tensor,
    target: tl.tensor,
    angles: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
) -> None:
    """Copy heads, normalising them if there is a gain, and turning them if there are angles."""
    HALF: tl.constexpr = HEAD_DIM // 2
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    channels = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    in_half = channels < HALF
    mask = (heads < HEADS) & in_half
    if gain is not None:
        low_gain = tl.load(gain + channels, in_half).to(tl.float32)
        high_gain = tl.load(gain + HALF + channels, in_half).to(tl.float32)
    if angles is not None:
        cos, sin = tl.load(angles + channels, in_half), tl.load(angles + HALF + channels, in_half)

    # Only the projections come from the kernels just before. The rest is older than the step's
    # first product, which has waited for it.
    await_inputs_briefly()
    source += heads * HEAD_DIM + channels
    low = tl.load(source, mask, 0.0).to(tl.float32)
    high = tl.load(source + HALF, mask, 0.0).to(tl.float32)
    if gain is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / HEAD_DIM + eps)[:, None]
        low *= factor * low_gain
        high *= factor * high_gain
    if angles is not None:
        low, high = low * cos - high * sin, high * cos + low * sin
    target += heads * TARGET_STRIDE + channels
    tl.store(target, low, mask)
    tl.store(target + HALF, high, mask)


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
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    qkv += token * (HEADS + 2 * KV_HEADS) * HEAD_DIM
    angles = table + tl.load(positions + token) * HEAD_DIM
    BLOCK: tl.constexpr = PAGE * HEAD_DIM
    if tl.program_id(1) == 0:
        queries += token * HEADS * HEAD_DIM
        _move_heads(qkv, queries, angles, query_gain, eps, HEADS, HEAD_DIM, HEAD_DIM)
    else:
        slot = tl.load(slots + token)
        keys = cache + slot // PAGE * 2 * KV_HEADS * BLOCK + slot % PAGE * HEAD_DIM
        qkv += HEADS * HEAD_DIM
        if tl.program_id(1) == 1:
            _move_heads(qkv, keys, angles, key_gain, eps, KV_HEADS, HEAD_DIM, BLOCK)
        else:
            qkv += KV_HEADS * HEAD_DIM
            _move_heads(qkv, keys + KV_HEADS * BLOCK, None, None, eps, KV_HEADS, HEAD_DIM, BLOCK)


def rotate_and_cache(qkv: Tensor, rotary: Rotary, cache: Tensor, batch: Batch) -> Tensor:
    _, _, kv_heads, page_size, head_dim = cache.shape
    tokens, heads = len(qkv), qkv.shape[1] - 2 * kv_heads
    queries = qkv.new_empty(tokens, heads, head_dim)
    launch(
        _rotate_and_cache,
        (tokens, 3),
        *(qkv.contiguous(), queries, cache, batch.positions, batch.slots, rotary.table),
        *(rotary.query_gain, rotary.key_gain, rotary.eps, heads, kv_heads, head_dim, page_size),
        num_warps=2,
    )
    return queries
