"""Attention of one token's heads to its window and its selected entries, straight from the cache.

A program unpacks a tile of entries into shared memory, where it serves as keys and then as values.
The tiles are counted from the token itself, so its bits are the same in any batch.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from deepinfer_nvidia.kernels.launch import await_inputs
from deepinfer_nvidia.v41.entries import (
    entry_words,
    load_global_entries,
    load_window_entries,
    window_words,
)
from deepinfer_nvidia.v41.numerics import dot, narrow, rotate, rounded
from deepinfer_nvidia.v41.packing import GROW
from deepinfer_nvidia.v41.places import read_place

LOG2_E = tl.constexpr(1.4426950408889634)


class Sources(NamedTuple):
    queries: tl.tensor
    """Already rotated."""
    query_stride: tl.tensor
    ring: tl.tensor
    fresh: tl.tensor
    """If given, the window entries of the batch's own tokens."""
    selected: tl.tensor
    entries: tl.tensor
    page_table: tl.tensor


@dataclass(frozen=True)
class Reach:
    """What a token sees."""

    ring: int
    span: int
    """So many positions up to the token, or unless `causal` up to its sequence's last."""
    causal: bool
    top_k: int
    ratio: int
    per_page: int


@triton.jit
def find_window_entries(
    ring: tl.tensor,
    fresh: tl.tensor,
    token: tl.tensor,
    place: tl.tuple,
    numbers: tl.tensor,
    PADDED: tl.constexpr,
    reach: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return where these entries of a token's window lie, newest first, and which it can see."""
    position, row, before, after, floor = place
    back = numbers - (0 if reach.causal else after)
    sources = ring + (row * reach.ring + (position - back) % reach.ring) * window_words(PADDED)
    if fresh is not None:
        sources = tl.where(back <= before, fresh + (token - back) * window_words(PADDED), sources)
    return sources, (numbers < reach.span) & (position - back >= floor)


@triton.jit
def _fold(
    state: tl.tuple,
    q: tl.tensor,
    entries: tl.tensor,
    present: tl.tensor,
    always: tl.tensor,
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax."""
    peak, mass, mixed = state
    # Triton shares a product out by rows alone if it sees that another one uses it. With 64 heads
    # both groups of warps would then compute all of it. The branch hides that use. Its other arm
    # never runs, but were it cheap, Triton would move the softmax's layout changes into the first.
    if always:
        logits = dot(q, entries.T, tl.zeros(mass.shape, tl.float32))
    else:
        logits = dot(q, entries.T, mass)
    logits = tl.where(present[None, :], logits * SCALE, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    weights, decay = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
    mixed = dot(narrow(weights), entries, mixed * decay[:, None])
    return new_peak, mass * decay[:, None] + weights, mixed


@triton.jit(do_not_specialize=["table_stride"])
def attend(
    sources: Sources,
    table_stride: tl.tensor,
    out: tl.tensor,
    rotary: tl.tensor,
    sinks: tl.tensor,
    places: tl.tensor,
    reach: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROPE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_E: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    place = read_place(places, token)
    position, row = place[:2]
    heads, channels = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H), tl.arange(0, PADDED)
    offsets = heads[:, None] * WIDTH + channels[None, :]
    mask = (heads < HEADS)[:, None] & (channels < WIDTH)[None, :]
    q = tl.load(sources.queries + token * sources.query_stride + offsets, mask, 0.0)

    SCALE: tl.constexpr = WIDTH**-0.5 * LOG2_E * GROW
    lanes, always = tl.arange(0, BLOCK_E), position >= 0
    # The sink is the first logit. Masses are summed over a tile's entries only at the end.
    state = (
        tl.maximum(tl.load(sinks + heads, heads < HEADS, 0.0) * LOG2_E, -1e30),
        tl.full((BLOCK_H, BLOCK_E), 1 / BLOCK_E, tl.float32),
        tl.zeros((BLOCK_H, PADDED), tl.float32),
    )
    for start in tl.range(0, reach.span, BLOCK_E, num_stages=AHEAD + 1):
        rows, present = find_window_entries(
            sources.ring, sources.fresh, token, place, start + lanes, PADDED, reach
        )
        tile = load_window_entries(rows, present, PADDED)
        state = _fold(state, q, tile, present, always, SCALE)

    if sources.selected is not None:
        selected = sources.selected + token * reach.top_k
        page_table = sources.page_table + row * table_stride
        count = tl.minimum((position + 1) // reach.ratio, reach.top_k)
        # The stages are shared among three dependent loads.
        for start in tl.range(0, count, BLOCK_E, num_stages=3 * AHEAD + 1):
            numbers = tl.load(selected + start + lanes, start + lanes < reach.top_k, -1)
            present = numbers >= 0
            pages = tl.load(page_table + numbers // reach.per_page, present, 0).to(tl.int64)
            slots = pages * reach.per_page + numbers % reach.per_page
            rows = sources.entries + slots * entry_words(PADDED)
            tile = load_global_entries(rows, present, PADDED)
            state = _fold(state, q, tile, present, always, SCALE)

    _, mass, mixed = state
    result = rounded(mixed * (1 / tl.sum(mass, 1) * GROW)[:, None])
    result = narrow(rotate(result, rotary, position, WIDTH, ROPE, -1))
    tl.store(out + token * (HEADS * WIDTH) + offsets, result, mask)
