"""Index scores.

Entries are scored in *blocks*: the candidate blocks, each filled up to its *room*. The k best
entries lie in the k blocks with the best peaks, so a long row is searched through its peaks first.
A score is kept as a *rank*: 16 bits that order as its bfloat16 value does. Rank 0 is not visible.
"""

from __future__ import annotations

import triton
import triton.language as tl

from deepinfer_nvidia.kernels.launch import await_inputs
from deepinfer_nvidia.v41.entries import load_index_keys, locate_keys
from deepinfer_nvidia.v41.numerics import as_float, dot, narrow, rotate, rounded, widen
from deepinfer_nvidia.v41.packing import GROW
from deepinfer_nvidia.v41.places import read_place
from deepinfer_nvidia.v41.quantize import fp8_codes, quantize

FORCED = tl.constexpr(0xFFFF)


@triton.constexpr_function
def room_of(block_size: int) -> int:
    """A power of two, and at least one wide load of ranks."""
    return max(int(triton.next_power_of_2(block_size)), 8)


@triton.jit
def prepare_queries(
    queries: tl.tensor,
    out: tl.tensor,
    rotary: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    out_weights: tl.tensor,
    stride: tl.tensor,
    weight_stride: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROPE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Round the queries and their weights. If `out` has bytes, it is for `index_scores.cu`."""
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    heads, channels = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED)[None, :]
    mask = (heads < HEADS) & (channels < WIDTH)
    q = widen(tl.load(queries + token * stride + heads * WIDTH + channels, mask, 0.0))
    q = rounded(rotate(q, rotary, read_place(places, token)[0], WIDTH, ROPE))
    _, scales, q = quantize(q, "fp4")
    w = widen(tl.load(weights + token * weight_stride + heads, heads < HEADS, 0.0))
    w, lines = rounded(w * (HEADS * WIDTH) ** -0.5), token * PADDED_HEADS + heads
    if out.dtype.element_ty == tl.uint8:
        top = tl.max(scales, 1, keep_dims=True)
        codes = fp8_codes(q * as_float((254 - top) << 23) * 64)
        # The order is [pair, half, run, 2, 2]. A half has pieces 2 and 1 in turn, or else 0 and 3.
        piece = channels % 2 + (channels // 16 % 2 == channels % 2) * 2
        order = channels // 4 % 4 * 32 + piece * 8 + channels // 32 * 2 + channels // 2 % 2
        codes = tl.gather(codes, tl.broadcast_to(order, codes.shape), 1)
        tl.store(out + lines * PADDED + channels, codes)
        # Both operands are 2 ** 6 too large, and their products are shrunk by 2 ** 25.
        tl.store(out_weights + lines, w * 2.0 ** (25 - 12) * as_float(top << 23))
    else:
        tl.store(out + lines * PADDED + channels, narrow(q))
        tl.store(out_weights + lines, w * GROW)


@triton.jit
def rank(scores: tl.tensor) -> tl.tensor:
    bits = narrow(scores).to(tl.uint16, bitcast=True).to(tl.int32)
    # Both zeros give 0x8000. The bounds matter only for NaN.
    return tl.minimum(tl.where(bits > 0x7FFF, 0x10000 - bits, 0x8000 + bits), FORCED - 1)


@triton.jit
def find_share(
    places: tl.tensor,
    token: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    RATIO: tl.constexpr,
    SIZE: tl.constexpr,
    LISTED: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return a program's position, row and number of tokens, and the span of ranks that it makes.

    The span is empty if an earlier program has this token.
    """
    position, row, before, after, _ = read_place(places, token)
    count = tl.minimum(tl.minimum(TOKENS - before % TOKENS, after + 1), end - token)
    blocks = tl.cdiv((position + count) // RATIO, SIZE)
    if LISTED is not None:
        blocks = tl.minimum(blocks, LISTED)
    leads = (after >= 0) & ((before % TOKENS == 0) | (token == first))
    ranks = tl.where(leads, blocks * room_of(SIZE), 0)
    share = tl.cdiv(tl.cdiv(ranks, BLOCK), tl.num_programs(1)) * BLOCK
    begin = tl.program_id(1) * share
    return position, row, count, begin, tl.minimum(begin + share, ranks)


@triton.jit(do_not_specialize=["first", "end", "table_stride"])
def score(
    queries: tl.tensor,
    weights: tl.tensor,
    places: tl.tensor,
    keys: tl.tensor,
    page_table: tl.tensor,
    within: tl.tensor,
    ranks: tl.tensor,
    peaks: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    table_stride: tl.tensor,
    row_blocks: tl.tensor,
    RATIO: tl.constexpr,
    PER_PAGE: tl.constexpr,
    LISTED: tl.constexpr,
    TOKENS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Rank the entries of the tokens from `first` to `end`: all, or those of their LISTED blocks.

    A program takes up to TOKENS tokens of one sequence, and its share of their entries.
    """
    await_inputs()
    token = first + tl.program_id(0)
    position, row, count, begin, stop = find_share(
        places, token, first, end, RATIO, SIZE, LISTED, TOKENS, BLOCK
    )
    if begin >= stop:
        return

    ROOM: tl.constexpr = room_of(SIZE)
    # Columns go [pair of heads, token, 2], which leaves all of a token's heads in one thread.
    columns = tl.arange(0, TOKENS * PADDED_HEADS)
    tokens = (token + tl.minimum(columns // 2 % TOKENS, count - 1)).to(tl.int64)
    heads = columns // (2 * TOKENS) * 2 + columns % 2
    lines = tokens * PADDED_HEADS + heads
    q = tl.load(queries + lines[None, :] * PADDED + tl.arange(0, PADDED)[:, None])
    w = tl.load(weights + lines)

    own = tl.arange(0, TOKENS)[None, :]
    visible = (position + 1 + own) // RATIO
    out_rows = (tl.program_id(0) + own).to(tl.int64) * row_blocks
    page_table += row * table_stride
    for start in range(begin, stop, BLOCK):
        lanes = start + tl.arange(0, BLOCK)
        block = lanes // ROOM
        if within is not None:
            block = tl.load(within + token.to(tl.int64) * LISTED + block, block < LISTED, -1)
        numbers = block * SIZE + lanes % ROOM
        real = (block >= 0) & (lanes % ROOM < SIZE) & (numbers < (position + count) // RATIO)
        pages = tl.load(page_table + numbers // PER_PAGE, real, 0)
        codes, scales = locate_keys(keys, pages, numbers % PER_PAGE, PADDED, PER_PAGE)
        products = tl.zeros((BLOCK, TOKENS * PADDED_HEADS), tl.float32)
        products = dot(load_index_keys(codes, scales, real, PADDED), q, products)
        terms = (tl.maximum(products, 0.0) * w[None, :]).reshape(
            BLOCK, PADDED_HEADS // 2, TOKENS, 2
        )
        found = rank(tl.sum(tl.sum(terms, 1), 2))
        found = tl.where(real[:, None] & (numbers[:, None] < visible), found, 0)
        tl.store(ranks + out_rows * ROOM + lanes[:, None], found, own < count)
        if peaks is not None:
            best = tl.max(found.reshape(BLOCK // ROOM, ROOM, TOKENS), 1)
            indices = start // ROOM + tl.arange(0, BLOCK // ROOM)[:, None]
            tl.store(peaks + out_rows + indices, best, own < count)
