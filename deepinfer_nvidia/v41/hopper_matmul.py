"""`packed_matmul` for many tokens on Hopper, in Gluon. It gives the same bits.

One program stays on each multiprocessor. A group of four warps copies into a ring of stages, and
two more groups multiply, each with half of the tile's weights. Neither of those waits for the
other, so one unpacks or stores while the other has the tensor cores.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from deepinfer_nvidia.kernels.experts import PickLists
from deepinfer_nvidia.kernels.launch import Tile, await_inputs, cdiv, launch, multiprocessors
from deepinfer_nvidia.v41.matmul import GROUP, activate
from deepinfer_nvidia.v41.numerics import narrow, rounded, widen
from deepinfer_nvidia.v41.packing import GROW, unpack
from deepinfer_nvidia.v41.quantize import quantize
from deepinfer_nvidia.v41.weights import Packed, tile_factors, tile_values, tile_words

# An instruction takes this many rows of weights: a slab for each warp.
PART = gl.constexpr(64)
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


class Ring(NamedTuple):
    x: gl.shared_memory_descriptor
    words: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


class Rows(NamedTuple):
    """The rows of the result: `count` for each matrix, or else those that `picks` lists."""

    count: gl.tensor
    picks: gl.tensor
    counts: gl.tensor


@gluon.constexpr_function
def _by_rows(each: int, threads: int) -> gl.BlockedLayout:
    """So many threads share a row, and each has `each` neighbouring items of it."""
    return gl.BlockedLayout([1, each], [32 // threads, threads], [4, 1], [1, 0])


@gluon.jit
def _count_rows(rows: Rows, MATRICES: gl.constexpr, M: gl.constexpr) -> gl.tuple:
    """Return each matrix's rows and the end of its tiles of M rows. Every warp holds all."""
    PADDED: gl.constexpr = triton.next_power_of_2(MATRICES)
    matrices = gl.arange(0, PADDED, gl.BlockedLayout([(PADDED + 31) // 32], [32], [4], [0]))
    if rows.picks is None:
        sizes = gl.where(matrices < MATRICES, rows.count, 0)
    else:
        sizes = gl.load(rows.counts + matrices, matrices < MATRICES, 0)
    return sizes, gl.associative_scan(gl.cdiv(sizes, M), 0, _add)


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def _locate(
    tile: gl.tensor,
    rows: Rows,
    counted: gl.tuple,
    MATRICES: gl.constexpr,
    TILES_N: gl.constexpr,
    M: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tuple:
    """Return a tile's matrix, its number among that one's weights, its rows, and their mask."""
    sizes, ends = counted
    before = ends * TILES_N <= tile
    matrix, start = gl.sum(before.to(gl.int32), 0), gl.max(gl.where(before, ends, 0), 0)
    size = gl.sum(gl.where(gl.arange(0, sizes.shape[0]) == matrix, sizes, 0), 0)
    tile -= start * TILES_N
    first, within = tile // (GROUP * TILES_N) * GROUP, tile % (GROUP * TILES_N)
    height = gl.minimum(gl.cdiv(size, M) - first, GROUP)
    places = (first + within % height) * M + gl.arange(0, M, gl.SliceLayout(1, LAYOUT))
    if rows.picks is None:
        found = gl.where(places < size, places * MATRICES + matrix, 0)
    else:
        found = gl.load(rows.picks + matrix.to(gl.int64) * rows.count + places, places < size, 0)
    return matrix, within // height, found, places < size


@gluon.jit
def _span(rows: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    return rows[:, None] + gl.arange(0, WIDTH, gl.SliceLayout(0, rows.type.layout.parent))[None, :]


@gluon.jit
def _copy(
    ring: Ring,
    rows: Rows,
    x: gl.tensor,
    words: gl.tensor,
    scales: gl.tensor,
    PICKS_PER_ROW: gl.constexpr,
    MATRICES: gl.constexpr,
    N: gl.constexpr,
    K: gl.constexpr,
) -> None:
    STAGES: gl.constexpr = ring.x.shape[0]
    M: gl.constexpr = ring.x.shape[1]
    STEP: gl.constexpr = ring.x.shape[2]
    SLABS: gl.constexpr = ring.words.shape[1]
    WORDS: gl.constexpr = ring.words.shape[2]
    TILES_N: gl.constexpr = N // (16 * SLABS)
    word_slabs = gl.arange(0, SLABS, gl.SliceLayout(1, _by_rows(4, 32)))
    scale_slabs = gl.arange(0, SLABS, gl.SliceLayout(1, _by_rows(4, STEP // 32)))

    counted, turn = _count_rows(rows, MATRICES, M), 0
    for tile in range(gl.program_id(0), gl.max(counted[1], 0) * TILES_N, gl.num_programs(0)):
        matrix, tile_n, found, _ = _locate(
            tile, rows, counted, MATRICES, TILES_N, M, _by_rows(8, 8)
        )
        piece = (matrix * TILES_N + tile_n).to(gl.int64) * SLABS * (K // STEP)
        next_x = _span(x + (found // PICKS_PER_ROW).to(gl.int64) * K, STEP)
        next_words = _span(words + piece * WORDS + word_slabs * (K // STEP * WORDS), WORDS)
        next_scales = _span(scales + piece * (STEP // 8) + scale_slabs * (K // 8), STEP // 8)
        for _step in range(K // STEP):
            stage = turn % STAGES
            mbarrier.wait(ring.emptied.index(stage), (turn // STAGES + 1) & 1)
            async_copy.async_copy_global_to_shared(ring.words.index(stage), next_words)
            async_copy.async_copy_global_to_shared(ring.scales.index(stage), next_scales)
            async_copy.async_copy_global_to_shared(ring.x.index(stage), next_x)
            async_copy.mbarrier_arrive(ring.filled.index(stage), increment_count=False)
            next_x += STEP
            next_words += WORDS
            next_scales += STEP // 8
            turn += 1


@gluon.constexpr_function
def _scale_layout(words: int) -> gl.DistributedLinearLayout:
    """The four threads that share a row of a slab each read its scales."""
    registers = [[0, 8 << bit] for bit in range((words // 8).bit_length() - 1)]
    lanes = [[0, 0], [0, 0], [0, 1], [0, 2], [0, 4]]
    return gl.DistributedLinearLayout(registers, lanes, [[1, 0], [2, 0]], [], [4, words])


@gluon.jit
def _unpack(
    words: gl.tensor, scales: gl.tensor, BITS: gl.constexpr, PRODUCT: gl.constexpr
) -> gl.tensor:
    words = tile_words(words)
    factors = gl.convert_layout(tile_factors(scales, BITS), words.type.layout, assert_trivial=True)
    values = tile_values(unpack(words, factors, BITS), BITS)
    return gl.convert_layout(values, gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True)


@gluon.jit
def _store(
    total: gl.tensor,
    staging: gl.shared_memory_descriptor,
    out_rows: gl.tensor,
    mask: gl.tensor,
    factors: gl.tensor,
    part: gl.tensor,
    LIMIT: gl.constexpr,
    WIDTH: gl.constexpr,
) -> None:
    staging.store(narrow(total * GROW).T)
    values = staging.load(out_rows.type.layout.parent)
    if LIMIT is not None:
        values = gl.convert_layout(activate(widen(values), LIMIT), _by_rows(8, 4))
        if factors is not None:
            values *= gl.convert_layout(factors, gl.SliceLayout(1, values.type.layout))[:, None]
        values = narrow(quantize(rounded(values), "fp8")[2])
    LAYOUT: gl.constexpr = values.type.layout
    columns = part * values.shape[1] + gl.arange(0, values.shape[1], gl.SliceLayout(0, LAYOUT))
    out_rows = gl.convert_layout(out_rows, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
    mask = gl.convert_layout(mask, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
    gl.store(
        out_rows[:, None] + columns[None, :], values, mask[:, None] & (columns < WIDTH)[None, :]
    )


@gluon.jit
def _multiply(
    ring: Ring,
    rows: Rows,
    out: gl.tensor,
    factors: gl.tensor,
    HALF: gl.constexpr,
    LIMIT: gl.constexpr,
    MATRICES: gl.constexpr,
    WIDTH: gl.constexpr,
    N: gl.constexpr,
    K: gl.constexpr,
) -> None:
    STAGES: gl.constexpr = ring.x.shape[0]
    M: gl.constexpr = ring.x.shape[1]
    STEP: gl.constexpr = ring.x.shape[2]
    BITS: gl.constexpr = 2 * ring.words.shape[2] // STEP
    PARTS: gl.constexpr = 16 * ring.words.shape[1] // (2 * PART)
    TILES_N: gl.constexpr = N // (2 * PARTS * PART)
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, M, 16])
    # A thread takes a slab's eight gates along with their up rows.
    STORED: gl.constexpr = _by_rows(8, 8) if LIMIT is None else _by_rows(16, 4)
    staging = gl.allocate_shared_memory(gl.bfloat16, (M, PART), SWIZZLED)

    counted, turn = _count_rows(rows, MATRICES, M), 0
    for tile in range(gl.program_id(0), gl.max(counted[1], 0) * TILES_N, gl.num_programs(0)):
        _, tile_n, found, mask = _locate(tile, rows, counted, MATRICES, TILES_N, M, STORED)
        totals = (gl.zeros((PART, M), gl.float32, PRODUCT),) * PARTS
        for _step in range(K // STEP):
            stage = turn % STAGES
            mbarrier.wait(ring.filled.index(stage), turn // STAGES & 1)
            x, packed = ring.x.index(stage).permute((1, 0)), ()
            for first in gl.static_range(4 * PARTS * HALF, 4 * PARTS * (HALF + 1), 4):
                words = ring.words.index(stage).slice(first, 4).load(_by_rows(4, 32))
                scales = ring.scales.index(stage).slice(first, 4).load(_scale_layout(STEP // 8))
                packed += ((words, scales),)
            running, operands = (), ()
            for part in gl.static_range(PARTS):
                operands += (_unpack(packed[part][0], packed[part][1], BITS, PRODUCT),)
                running += (hopper.warpgroup_mma(operands[part], x, totals[part], is_async=True),)
            totals = hopper.warpgroup_mma_wait(0, running + operands)[:PARTS]
            mbarrier.arrive(ring.emptied.index(stage))
            turn += 1

        out_rows = out + found.to(gl.int64) * WIDTH
        shares = None if factors is None else gl.load(factors + found)
        for part in gl.static_range(PARTS):
            number = (2 * tile_n + HALF) * PARTS + part
            _store(totals[part], staging, out_rows, mask, shares, number, LIMIT, WIDTH)


@gluon.jit(do_not_specialize=["count"])
def _hopper_matmul(
    x: gl.tensor,
    words: gl.tensor,
    scales: gl.tensor,
    out: gl.tensor,
    factors: gl.tensor,
    picks: gl.tensor,
    counts: gl.tensor,
    count: gl.tensor,
    PICKS_PER_ROW: gl.constexpr,
    LIMIT: gl.constexpr,
    MATRICES: gl.constexpr,
    BITS: gl.constexpr,
    WIDTH: gl.constexpr,
    N: gl.constexpr,
    K: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    SLABS: gl.constexpr = BLOCK_N // 16
    ring = Ring(
        gl.allocate_shared_memory(gl.bfloat16, (STAGES, BLOCK_M, BLOCK_K), SWIZZLED),
        gl.allocate_shared_memory(gl.int32, (STAGES, SLABS, BLOCK_K * BITS // 2), UNSWIZZLED),
        gl.allocate_shared_memory(gl.int32, (STAGES, SLABS, BLOCK_K // 8), UNSWIZZLED),
        gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.filled.index(stage), 128)
        mbarrier.init(ring.emptied.index(stage), 2)
    await_inputs()
    rows = Rows(count, picks, counts)
    gl.warp_specialize(
        [
            (_multiply, (ring, rows, out, factors, 0, LIMIT, MATRICES, WIDTH, N, K)),
            (_multiply, (ring, rows, out, factors, 1, LIMIT, MATRICES, WIDTH, N, K)),
            (_copy, (ring, rows, x, words, scales, PICKS_PER_ROW, MATRICES, N, K)),
        ],
        [4, 4],
        [216, 72],
    )


def hopper_matmul(
    x: Tensor,
    weight: Packed,
    out: Tensor,
    tile: Tile,
    *,
    limit: float | None = None,
    lists: PickLists | None = None,
    factors: Tensor | None = None,
) -> Tensor:
    count, matrices = len(out), len(weight.words)
    tiles_m = matrices * cdiv(count, tile.m) if lists is None else lists.max_tiles(tile.m)
    launch(
        _hopper_matmul,
        (min(tiles_m * (weight.rows // tile.n), multiprocessors(x.device)),),
        *(x, weight.words, weight.scales, out, factors, *(lists or (None, None)), count),
        *(count // max(len(x), 1), limit, matrices, weight.bits, weight.outputs),
        *(weight.rows, weight.columns, tile.m, tile.n, tile.k, tile.stages),
        maxnreg=168,
    )
    return out
