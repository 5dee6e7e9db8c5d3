"""`indexer.score` for Hopper, at 32 heads of 128 channels and blocks of 8 entries.

Keys go from memory straight to the registers from which tensor cores take them, so no warp waits
for another. A few programs share a multiprocessor, and fill each other's gaps.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from deepinfer_nvidia.hopper.groups import (
    SWIZZLED,
    by_rows,
    columns_of,
    product_layout,
    rows_of,
    span,
)
from deepinfer_nvidia.kernels.launch import await_inputs
from deepinfer_nvidia.v41.entries import locate_keys, unpack_index_keys
from deepinfer_nvidia.v41.indexer import find_share, rank
from deepinfer_nvidia.v41.numerics import as_bits, rounded, widen
from deepinfer_nvidia.v41.packing import GROW

HEADS, WIDTH, SIZE, TILE = gl.constexpr(32), gl.constexpr(128), gl.constexpr(8), gl.constexpr(64)


@gluon.constexpr_function
def _operand_layout(words: int) -> gl.DistributedLinearLayout:
    """Four threads share the words of a key, or each has its one word of scales."""
    own, shared = ([[0, 1], [0, 2]], [[0, 4], [0, 8]]) if words > 1 else ([], [[0, 0], [0, 0]])
    lanes, warps = [*shared, [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout([*own, [8, 0]], lanes, warps, [], [64, words])


CODES, SCALES = gl.constexpr(_operand_layout(16)), gl.constexpr(_operand_layout(1))


class Row(NamedTuple):
    """The entries that a program scores."""

    listed: gl.tensor
    pages: gl.tensor
    end: gl.tensor
    """Of the places in its row of ranks."""
    entries: gl.tensor


@gluon.jit
def _numbers(row: Row, start: gl.tensor) -> gl.tensor:
    """Return the entry in each row of a product, or -1. A thread's two rows are neighbours."""
    rows = rows_of(CODES, TILE)
    places = start + (rows // 16 * 16 + rows % 8 * 2)
    if row.listed is None:
        numbers = gl.where(places < row.end, places, -SIZE)
    else:
        numbers = gl.load(row.listed + places // SIZE, places < row.end, -1) * SIZE + places % SIZE
    return numbers


@gluon.jit
def _pages(row: Row, numbers: gl.tensor, PER_PAGE: gl.constexpr) -> gl.tensor:
    real = as_bits(numbers) < as_bits(row.entries)
    return gl.load(row.pages + as_bits(numbers) // PER_PAGE, real, 0)


@gluon.jit
def _keys(
    keys: gl.tensor, pages: gl.tensor, numbers: gl.tensor, PER_PAGE: gl.constexpr
) -> gl.tuple:
    """What is read for an entry that does not exist spoils only its own score."""
    within = (as_bits(numbers) % PER_PAGE).to(gl.int32) + rows_of(CODES, TILE) // 8 % 2
    codes, scales = locate_keys(keys, pages, within, WIDTH, PER_PAGE)
    scales = gl.convert_layout(scales, gl.SliceLayout(1, SCALES), True)
    return as_bits(gl.load(span(codes, WIDTH // 8))), as_bits(gl.load(scales[:, None]))


@gluon.jit
def _rectify(products: gl.tensor) -> gl.tensor:
    """Shrunk products are far below 1, and clamping to [0, 1] has twice the rate of a maximum."""
    return gl.inline_asm_elementwise(
        "cvt.sat.f32.f32 $0, $1;", "=f,f", [products], gl.float32, True, 1
    )


@gluon.jit(do_not_specialize=["first", "end", "table_stride"])
def hopper_score(
    queries: gl.tensor,
    weights: gl.tensor,
    places: gl.tensor,
    keys: gl.tensor,
    page_table: gl.tensor,
    within: gl.tensor,
    ranks: gl.tensor,
    peaks: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    weight_stride: gl.tensor,
    table_stride: gl.tensor,
    row_blocks: gl.tensor,
    SCALE: gl.constexpr,
    RATIO: gl.constexpr,
    PER_PAGE: gl.constexpr,
    LISTED: gl.constexpr,
    TOKENS: gl.constexpr,
) -> None:
    await_inputs()
    token = first + gl.program_id(0)
    position, sequence, count, begin, stop = find_share(
        places, token, first, end, RATIO, SIZE, LISTED, TOKENS, TILE
    )
    if begin >= stop:
        return
    listed = None if within is None else within + token.to(gl.int64) * LISTED
    row = Row(listed, page_table + sequence * table_stride, stop, (position + count) // RATIO)
    # Keys, pages and numbers are read one, two and three tiles ahead.
    numbers, second, third = (
        _numbers(row, begin),
        _numbers(row, begin + TILE),
        _numbers(row, begin + 2 * TILE),
    )
    pages = _pages(row, second, PER_PAGE)
    packed = _keys(keys, _pages(row, numbers, PER_PAGE), numbers, PER_PAGE)

    # Columns go [pair of heads, token, 2], which leaves all of a token's heads in one thread.
    COLUMNS: gl.constexpr = TOKENS * HEADS
    PRODUCT: gl.constexpr = product_layout(COLUMNS)
    tokens, heads = _column_owners(rows_of(by_rows(8, 16), COLUMNS), token, count, TOKENS)
    q = gl.load(span(queries + (tokens * HEADS + heads) * WIDTH, WIDTH))
    q = gl.allocate_shared_memory(gl.bfloat16, (COLUMNS, WIDTH), SWIZZLED, q).permute((1, 0))
    hopper.fence_async_shared()
    tl.debug_barrier()
    tokens, heads = _column_owners(columns_of(PRODUCT, COLUMNS), token, count, TOKENS)
    w = rounded(widen(gl.load(weights + tokens * weight_stride + heads)) * SCALE) * GROW

    for start in range(begin, stop, TILE):
        operand = unpack_index_keys(packed[0], packed[1])
        operand = gl.convert_layout(operand, gl.DotOperandLayout(0, PRODUCT, 2), True)
        products = gl.zeros((TILE, COLUMNS), gl.float32, PRODUCT)
        products = hopper.warpgroup_mma(operand, q, products, use_acc=False, is_async=True)
        scored, packed = numbers, _keys(keys, pages, second, PER_PAGE)
        pages = _pages(row, third, PER_PAGE)
        numbers, second, third = second, third, _numbers(row, start + 3 * TILE)

        terms = _rectify(hopper.warpgroup_mma_wait(0, (products,))) * w[None, :]
        scores = gl.sum(gl.sum(terms.reshape(TILE, HEADS // 2, TOKENS, 2), 1), 2)
        LAYOUT: gl.constexpr = scores.type.layout
        scored = gl.convert_layout(scored, gl.SliceLayout(1, LAYOUT), True)
        scored = as_bits(scored + rows_of(LAYOUT, TILE) // 8 % 2)[:, None]
        own = columns_of(LAYOUT, TOKENS)[None, :]
        found = gl.where(scored < as_bits((position + 1 + own) // RATIO), rank(scores), 0)
        _store(found, ranks, peaks, row_blocks, start, count)


@gluon.jit
def _column_owners(
    columns: gl.tensor, token: gl.tensor, count: gl.tensor, TOKENS: gl.constexpr
) -> gl.tuple:
    tokens = (token + gl.minimum(columns // 2 % TOKENS, count - 1)).to(gl.int64)
    return tokens, columns // (2 * TOKENS) * 2 + columns % 2


@gluon.jit
def _store(
    found: gl.tensor,
    ranks: gl.tensor,
    peaks: gl.tensor,
    row_blocks: gl.tensor,
    start: gl.tensor,
    count: gl.tensor,
) -> None:
    TOKENS: gl.constexpr = found.shape[1]
    even, odd = found.reshape(4, 2, 8, TOKENS).permute(0, 2, 3, 1).split()
    pairs = (even | odd << 16).reshape(TILE // 2, TOKENS)
    _store_columns(
        ranks.to(gl.pointer_type(gl.int32)) + start // 2, pairs, row_blocks * (SIZE // 2), count
    )
    if peaks is not None:
        best = gl.max(gl.maximum(even, odd).reshape(TILE // SIZE, SIZE // 2, TOKENS), 1)
        _store_columns(peaks + start // SIZE, best, row_blocks, count)


@gluon.jit
def _store_columns(out: gl.tensor, values: gl.tensor, stride: gl.tensor, count: gl.tensor) -> None:
    """Write each token's column to its row of the scratch."""
    LAYOUT: gl.constexpr = values.type.layout
    own = columns_of(LAYOUT, values.shape[1])[None, :]
    offsets = (gl.program_id(0) + own) * stride + rows_of(LAYOUT, values.shape[0])[:, None]
    gl.store(out + offsets, values, own < count)
