"""The best K of each row of ranks.

A thread turns 32 ranks into 16 *planes*: words with the same bit of each. One AND then compares
them all, and the search for the K-th rank costs a few instructions for each bit.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepinfer_nvidia.kernels.launch import await_inputs, cdiv, launch, power_of_two
from deepinfer_nvidia.v41 import tiles
from deepinfer_nvidia.v41.indexer import FORCED
from deepinfer_nvidia.v41.places import read_place


@triton.jit
def _count(bits: tl.tensor) -> tl.tensor:
    """Count the ones. The compiler knows this idiom, and emits one instruction."""
    bits -= bits >> 1 & 0x55555555
    bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333)
    return ((bits + (bits >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def _to_planes(pairs: tl.tuple) -> tl.tuple:
    words: tl.tuple = ()
    for k in tl.static_range(8):
        low, high = pairs[k], pairs[k + 8]
        words += (low & 0xFFFF | high << 16, low >> 16 | high >> 16 << 16)
    # Each half is now a square of bits. It is transposed by swapping ever smaller corners.
    for level in tl.static_range(4):
        words = _swap_corners(words, 8 >> level)
    return words


@triton.jit
def _swap_corners(words: tl.tuple, SIDE: tl.constexpr) -> tl.tuple:
    LOW: tl.constexpr = 0xFFFFFFFF // ((1 << SIDE) + 1)
    swapped: tl.tuple = ()
    for k in tl.static_range(16):
        if k & SIDE:
            swapped += (words[k] ^ (words[k] ^ words[k - SIDE] >> SIDE) & LOW,)
        else:
            swapped += (words[k + SIDE] << SIDE ^ (words[k] ^ words[k + SIDE] << SIDE) & LOW,)
    return swapped


@triton.jit
def _locate(
    listed: tl.tensor, spots: tl.tensor, mask: tl.tensor, ROOM: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Return the numbers at these spots of a row, if a block has SIZE. Negative: none."""
    blocks = spots // ROOM if listed is None else tl.load(listed + spots // ROOM, mask, -1)
    return blocks * SIZE + spots % ROOM


@triton.jit(do_not_specialize=["first"])
def _choose(
    ranks: tl.tensor,
    listed: tl.tensor,
    out: tl.tensor,
    out_ranks: tl.tensor,
    places: tl.tensor,
    first: tl.tensor,
    stride: tl.tensor,
    out_stride: tl.tensor,
    most: tl.tensor,
    RATIO: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    ROOM: tl.constexpr,
    GATHER: tl.constexpr,
    FORCE_NEWEST: tl.constexpr,
    K: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """A program takes SPAN of a row's spots. The row has at `most` so many blocks."""
    await_inputs()
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    blocks = most
    if places is not None:
        position, _, _, after, _ = read_place(places, first + row)
        visible = tl.cdiv((position + 1) // RATIO, BLOCK_SIZE)
        blocks = tl.where(after < 0, 0, tl.minimum(visible, most))
    if listed is not None:
        listed += row * most
    ranks += row * stride
    starts, end = part * SPAN + 32 * tl.arange(0, SPAN // 32), blocks * ROOM

    pairs: tl.tuple = ()
    for eighth in tl.static_range(0, 32, 8):
        spots = starts + eighth
        sources = _locate(listed, spots, spots < end, ROOM, ROOM) if GATHER else spots
        words = ranks.to(tl.pointer_type(tl.uint32)) + (sources >> 3)[:, None] * 4 + tl.arange(0, 4)
        mask = ((spots < end) & (sources >= 0))[:, None]
        even, odd = tl.load(words, mask, 0).reshape(SPAN // 32, 2, 2).split()
        evens, odds = even.split(), odd.split()
        pairs += (evens[0], odds[0], evens[1], odds[1])
    planes = _to_planes(pairs)

    one, left = tl.full(starts.shape, 1, tl.uint32), end - starts
    forced = tl.where(FORCE_NEWEST & (left > 0) & (left <= 32), one << (left - 1 & 31), 0)
    tied = forced
    for bit in tl.static_range(16):
        tied |= planes[bit]
    tied = tl.where(left < 32, tied & (one << (left & 31)) - 1, tied)
    # Bit by bit, keep those that still tie with the K-th.
    above, wanted = tl.zeros_like(tied), tl.full((), K, tl.int32)
    for bit in tl.static_range(15, -1, -1):
        ones = tied & (planes[bit] | forced)
        total = tl.sum(_count(ones))
        tied = tl.where(total >= wanted, ones, tied ^ ones)
        above = tl.where(total >= wanted, above, above | ones)
        wanted = tl.where(total >= wanted, wanted, wanted - total)

    # Two counts share one scan.
    counts = (_count(above) + (_count(tied) << 16)).to(tl.uint32)
    before = tl.cumsum(counts, 0) - counts
    ties = (before >> 16).to(tl.int32)
    slots = (before & 0xFFFF).to(tl.int32) + tl.minimum(ties, wanted)
    rest, out_row = above | tl.where(ties < wanted, tied, 0), row * out_stride + part * K
    for _ in range(tl.max(_count(rest))):
        lowest = rest & (0 - rest)
        is_tied = (lowest & tied) != 0
        takes, spots = (rest != 0) & (~is_tied | (ties < wanted)), starts + _count(lowest - 1)
        tl.store(out + out_row + slots, _locate(listed, spots, takes, ROOM, SIZE), takes)
        if out_ranks is not None:
            sources = _locate(listed, spots, takes, ROOM, ROOM) if GATHER else spots
            found = tl.where(lowest == forced, FORCED, tl.load(ranks + sources, takes))
            tl.store(out_ranks + out_row + slots, found, takes)
        rest, slots, ties = rest ^ lowest, slots + takes.to(tl.int32), ties + is_tied.to(tl.int32)
    unused = tl.arange(0, triton.next_power_of_2(K))
    taken = K - wanted + tl.minimum(tl.sum(_count(tied)), wanted)
    tl.store(out + out_row + unused, -1, (unused >= taken) & (unused < K))


class Rows(NamedTuple):
    """Whose ranks these are: the tokens from `first` on."""

    places: Tensor | None
    """Without them, all of a row counts."""
    first: int = 0
    ratio: int = 1
    block_size: int = 1


def choose(
    ranks: Tensor,
    out: Tensor,
    rows: Rows,
    *,
    size: int = 1,
    room: int = 1,
    listed: Tensor | None = None,
    gather: bool = False,
    force_newest: bool = False,
) -> Tensor:
    """List each row's best in rising order, ties going to the first, and fill up with -1.

    A row has `room` ranks for each block of `size`, and `listed` names the blocks to choose from.
    With `gather` their ranks are found by those numbers, and otherwise lie in the list's order.
    """
    (count, k), most = out.shape, ranks.shape[1] // room if listed is None else listed.shape[1]
    span, warps = tiles.for_choice(most * room, 2 * power_of_two(k))
    found, found_ranks, parts = out, None, cdiv(most * room, span)
    if parts > 1:
        found = out.new_empty(count, cdiv(parts * k, 8) * 8)
        found_ranks = torch.zeros_like(found, dtype=ranks.dtype)
    launch(
        _choose,
        (count, parts),
        *(ranks, listed, found, found_ranks, rows.places, rows.first, ranks.stride(0)),
        *(found.stride(0), most, rows.ratio, rows.block_size, size, room, gather, force_newest),
        *(k, span),
        num_warps=warps,
        num_stages=1,
    )
    return out if found_ranks is None else choose(found_ranks, out, Rows(None), listed=found)
