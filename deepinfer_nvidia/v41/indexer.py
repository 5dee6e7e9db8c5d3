"""Index scores, and the choice of the best of them.

Entries are scored in *blocks*: the candidate blocks, each filled up to a power of two. The k best
entries lie in the k blocks with the best peaks, so a long row is searched through its peaks first.
A score is kept as a *rank*: 16 bits that order as its bfloat16 value does. Rank 0 is not visible.
"""

from __future__ import annotations

import triton
import triton.language as tl

from deepinfer_nvidia.kernels.launch import await_inputs
from deepinfer_nvidia.v41.entries import load_index_keys, locate_keys
from deepinfer_nvidia.v41.numerics import dot, narrow, rotate, rounded, widen
from deepinfer_nvidia.v41.packing import GROW
from deepinfer_nvidia.v41.places import read_place
from deepinfer_nvidia.v41.quantize import quantize

FORCED = tl.constexpr(0xFFFF)


@triton.jit
def prepare_queries(
    queries: tl.tensor,
    out: tl.tensor,
    rotary: tl.tensor,
    places: tl.tensor,
    stride: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROPE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    heads, channels = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED)[None, :]
    mask = (heads < HEADS) & (channels < WIDTH)
    q = widen(tl.load(queries + token * stride + heads * WIDTH + channels, mask, 0.0))
    q = quantize(rounded(rotate(q, rotary, read_place(places, token)[0], WIDTH, ROPE)), "fp4")[2]
    tl.store(out + (token * PADDED_HEADS + heads) * PADDED + channels, narrow(q))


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
    ranks = tl.where(leads, blocks * triton.next_power_of_2(SIZE), 0)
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
    weight_stride: tl.tensor,
    table_stride: tl.tensor,
    row_blocks: tl.tensor,
    SCALE: tl.constexpr,
    RATIO: tl.constexpr,
    PER_PAGE: tl.constexpr,
    LISTED: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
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

    ROOM: tl.constexpr = triton.next_power_of_2(SIZE)
    # Columns go [pair of heads, token, 2], which leaves all of a token's heads in one thread.
    columns = tl.arange(0, TOKENS * PADDED_HEADS)
    tokens = (token + tl.minimum(columns // 2 % TOKENS, count - 1)).to(tl.int64)
    heads = columns // (2 * TOKENS) * 2 + columns % 2
    lines = (tokens * PADDED_HEADS + heads) * PADDED
    q = tl.load(queries + lines[None, :] + tl.arange(0, PADDED)[:, None])
    w = widen(tl.load(weights + tokens * weight_stride + heads, heads < HEADS, 0.0))
    w = rounded(w * SCALE) * GROW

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


@triton.jit
def _read(
    ranks: tl.tensor,
    listed: tl.tensor,
    start: tl.tensor,
    blocks: tl.tensor,
    forced: tl.tensor,
    SIZE: tl.constexpr,
    GATHER: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the ranks of a chunk of a row, and the numbers of what they rank."""
    ROOM: tl.constexpr = triton.next_power_of_2(SIZE)
    indices, lanes = start + tl.arange(0, CHUNK // ROOM)[:, None], tl.arange(0, ROOM)[None, :]
    if listed is None:
        # Rows are padded, and a mask that changes only every 8 items allows wide loads.
        found = tl.load(ranks + indices * ROOM + lanes, indices < tl.cdiv(blocks, 8) * 8, 0)
        block = indices
    else:
        block = tl.load(listed + indices, indices < blocks, -1)
        found = tl.load(ranks + (block if GATHER else indices) * ROOM + lanes, block >= 0, 0)
    found = tl.where(indices == forced, FORCED, tl.where(indices < blocks, found.to(tl.int32), 0))
    return found.reshape(CHUNK), (block * SIZE + lanes).reshape(CHUNK)


@triton.jit(do_not_specialize=["first"])
def choose(
    ranks: tl.tensor,
    listed: tl.tensor,
    out: tl.tensor,
    places: tl.tensor,
    first: tl.tensor,
    stride: tl.tensor,
    RATIO: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    LISTED: tl.constexpr,
    GATHER: tl.constexpr,
    FORCE_NEWEST: tl.constexpr,
    K: tl.constexpr,
    HEAD: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """List each row's K best in rising order, ties going to the first, and fill up with -1.

    A row has SIZE ranks for each block: 1 for peaks. `listed` names the blocks to choose from.
    With GATHER their ranks are found by those numbers, and without it they lie in the list's order.
    The first HEAD ranks stay in registers during the search, and the rest is read again and again.
    """
    await_inputs()
    index = tl.program_id(0).to(tl.int64)
    position, _, _, after, _ = read_place(places, first + index)
    blocks = tl.where(after < 0, 0, tl.cdiv((position + 1) // RATIO, BLOCK_SIZE))
    forced = blocks - 1 if FORCE_NEWEST else -1
    if listed is not None:
        blocks = tl.minimum(blocks, LISTED)
        listed += index * LISTED
    ranks += index * stride
    out += index * K
    STEP: tl.constexpr = CHUNK // triton.next_power_of_2(SIZE)

    # Find, bit by bit, the highest rank that K items reach, and how many lie above it.
    head = _read(ranks, listed, 0, blocks, forced, SIZE, GATHER, HEAD)[0]
    cut, above = 0, 0
    for bit in range(16):
        trial = cut | 0x8000 >> bit
        total = tl.sum((head >= trial).to(tl.int32))
        if blocks > HEAD // CHUNK * STEP:
            reached = tl.zeros((CHUNK,), tl.int32)
            for start in range(HEAD // CHUNK * STEP, blocks, STEP):
                found = _read(ranks, listed, start, blocks, forced, SIZE, GATHER, CHUNK)[0]
                reached += (found >= trial).to(tl.int32)
            total += tl.sum(reached)
        cut, above = tl.where(total >= K, trial, cut), tl.where(total >= K, above, total)

    higher, equal, wanted = 0, 0, tl.where(cut > 0, K - above, 0)
    for start in range(0, blocks, STEP):
        found, numbers = _read(ranks, listed, start, blocks, forced, SIZE, GATHER, CHUNK)
        # Two counts share one scan.
        marks = tl.where(found > cut, 1, tl.where(found == cut, 1 << 16, 0))
        running, totals = tl.cumsum(marks, 0), tl.sum(marks)
        ties = equal + (running >> 16)
        slots = higher + (running & 0xFFFF) + tl.minimum(ties, wanted) - 1
        tl.store(out + slots, numbers, (found > cut) | ((found == cut) & (ties <= wanted)))
        higher, equal = higher + (totals & 0xFFFF), equal + (totals >> 16)
    slots = tl.arange(0, triton.next_power_of_2(K))
    tl.store(out + slots, -1, (slots >= above + wanted) & (slots < K))
