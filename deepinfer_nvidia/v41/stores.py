"""The kernels that write sparse attention's state. Each program takes one token."""

from __future__ import annotations

import triton
import triton.language as tl

from deepinfer_nvidia.kernels.launch import await_inputs, prefetch
from deepinfer_nvidia.v41.entries import (
    entry_words,
    locate_keys,
    store_global_entry,
    store_index_key,
    store_window_entry,
    window_words,
)
from deepinfer_nvidia.v41.numerics import load_row, narrow, normalize, rotate, rounded, widen
from deepinfer_nvidia.v41.places import read_place, read_slot


@triton.jit
def make_window_entry(
    kv: tl.tensor,
    gain: tl.tensor,
    rotary: tl.tensor,
    places: tl.tensor,
    ring: tl.tensor,
    fresh: tl.tensor,
    queries: tl.tensor,
    kv_stride: tl.tensor,
    query_stride: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROPE: tl.constexpr,
    RING: tl.constexpr,
) -> None:
    """Write a token's entry to its row of `fresh`, or else to its ring, and rotate any queries."""
    if tl.program_id(0) == 0:  # Thousands would queue for the same few lines of L2.
        prefetch(gain + tl.minimum(64 * tl.arange(0, 8), WIDTH - 1))
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    position, row, _, after, _ = read_place(places, token)
    if fresh is None:
        out = ring + (row * RING + position % RING) * window_words(PADDED)
        if (after < 0) | (after >= RING):
            return
    else:
        out = fresh + token * window_words(PADDED)

    if queries is not None:
        heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
        channels = tl.arange(0, triton.next_power_of_2(ROPE))[None, :]
        tails = queries + token * query_stride + heads * WIDTH + (WIDTH - ROPE) + channels
        mask = (heads < HEADS) & (channels < ROPE)
        turned = rotate(widen(tl.load(tails, mask, 0.0)), rotary, position, ROPE, ROPE)
        tl.debug_barrier()
        tl.store(tails, narrow(turned), mask)
    x = normalize(load_row(kv + token * kv_stride, WIDTH, PADDED), gain, eps, WIDTH)
    store_window_entry(out, rounded(rotate(x, rotary, position, WIDTH, ROPE)))


@triton.jit
def make_global_entry(
    latents: tl.tensor,
    keys: tl.tensor,
    key_gain: tl.tensor,
    rotary: tl.tensor,
    places: tl.tensor,
    entries: tl.tensor,
    index_keys: tl.tensor,
    latent_stride: tl.tensor,
    key_stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    KEY_PADDED: tl.constexpr,
    ROPE: tl.constexpr,
    RATIO: tl.constexpr,
    PER_PAGE: tl.constexpr,
) -> None:
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    position, _, _, after, _ = read_place(places, token)
    if (after < 0) | ((position + 1) % RATIO != 0):
        return
    first, slot = position + 1 - RATIO, read_slot(places, token) // RATIO
    latent = load_row(latents + token * latent_stride, WIDTH, PADDED)
    key = load_row(keys + token * key_stride, KEY_WIDTH, KEY_PADDED)
    key = rotate(normalize(key, key_gain, eps, KEY_WIDTH), rotary, first, KEY_WIDTH, ROPE)
    latent = rotate(latent, rotary, first, WIDTH, ROPE)
    store_global_entry(entries + slot * entry_words(PADDED), rounded(latent))
    codes, scales = locate_keys(index_keys, slot // PER_PAGE, slot % PER_PAGE, KEY_PADDED, PER_PAGE)
    store_index_key(codes, scales, rounded(key))


@triton.jit
def pool_groups(
    projected: tl.tensor,
    pending: tl.tensor,
    gain: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    RATIO: tl.constexpr,
    RING: tl.constexpr,
) -> None:
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    position, row, before, after, _ = read_place(places, token)
    channels = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    back = tl.arange(0, triton.next_power_of_2(RATIO))[:, None]
    in_ring = pending + (row * RING + (position + RING - back) % RING) * (2 * WIDTH)
    sources = tl.where(back <= before, projected + (token - back) * stride, in_ring) + channels
    mask = (back < RATIO) & (channels < WIDTH) & (after >= 0) & ((position + 1) % RATIO == 0)
    values = tl.load(sources, mask, 0.0)
    scores = tl.where(back < RATIO, tl.load(sources + WIDTH, mask, 0.0), float("-inf"))
    masses = tl.exp(scores - tl.max(scores, 0, keep_dims=True))
    shares = masses / tl.sum(masses, 0, keep_dims=True)
    latent = normalize(rounded(tl.sum(values * shares, 0, keep_dims=True)), gain, eps, WIDTH)
    tl.store(out + token * WIDTH + channels, narrow(latent), channels < WIDTH)


@triton.jit
def keep_pending(
    projected: tl.tensor,
    pending: tl.tensor,
    places: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    RING: tl.constexpr,
) -> None:
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    position, row, _, after, _ = read_place(places, token)
    channels = tl.arange(0, triton.next_power_of_2(WIDTH))
    mask = (channels < WIDTH) & (after >= 0) & (after < RING)
    values = tl.load(projected + token * stride + channels, mask)
    tl.store(pending + (row * RING + position % RING) * WIDTH + channels, values, mask)
