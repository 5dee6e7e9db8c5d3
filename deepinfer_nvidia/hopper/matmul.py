"""`packed_matmul` for Hopper. It gives the same bits.

One group of warps copies into a ring of stages. The others multiply, each with its own rows of the
tile's weights, and unpack one half of a stage while the tensor cores have the other.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from deepinfer_nvidia.hopper.groups import (
    SWIZZLED,
    THREADS,
    UNSWIZZLED,
    Turns,
    await_empty,
    await_filled,
    by_rows,
    columns_of,
    make_turns,
    product_layout,
    release,
    rows_of,
    span,
)
from deepinfer_nvidia.hopper.schedule import Job, Rows, find_job, own_share
from deepinfer_nvidia.kernels.experts import PickLists
from deepinfer_nvidia.kernels.launch import await_inputs, cdiv, launch, multiprocessors
from deepinfer_nvidia.v41.matmul import finish
from deepinfer_nvidia.v41.numerics import narrow, opaque
from deepinfer_nvidia.v41.packing import GROW
from deepinfer_nvidia.v41.weights import Packed, unpack_tile

# An instruction takes this many rows of weights: a slab for each warp.
PART = gl.constexpr(64)


class HopperTile(NamedTuple):
    """Each multiplying group takes two parts, or one part and then `k` is at least 128."""

    m: int
    n: int
    k: int
    groups: int
    stages: int
    mode: int = 1


class Ring(NamedTuple):
    x: gl.shared_memory_descriptor
    words: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    turns: Turns


class Results(NamedTuple):
    out: gl.tensor
    factors: gl.tensor
    begun: gl.tensor
    """For each program, the sums that it hands to the next."""
    ready: gl.tensor
    """For each group of each program: 1 from when those sums are written until they are read."""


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
    M: gl.constexpr = ring.x.shape[1]
    STEP: gl.constexpr = ring.x.shape[2]
    SLABS: gl.constexpr = ring.words.shape[1]
    WORDS: gl.constexpr = ring.words.shape[2]
    TILES_N: gl.constexpr = N // (16 * SLABS)
    STEPS: gl.constexpr = K // STEP
    word_offsets = span(rows_of(by_rows(4, 32), SLABS) * (STEPS * WORDS), WORDS)
    scale_offsets = span(rows_of(by_rows(4, STEP // 32), SLABS) * (K // 8), STEP // 8)

    share, turn = own_share(rows, MATRICES, M, TILES_N, STEPS), 0
    for number in range(share.jobs):
        job = find_job(number, rows, share, MATRICES, M, TILES_N, STEPS, by_rows(8, 8))
        piece = (job.matrix * TILES_N + job.tile_n).to(gl.int64) * (SLABS * STEPS) + job.first
        next_x = span(x + (job.rows // PICKS_PER_ROW).to(gl.int64) * K + job.first * STEP, STEP)
        next_words, next_scales = words + piece * WORDS, scales + piece * (STEP // 8)
        for _ in range(job.first, job.end):
            stage = await_empty(ring.turns, turn)
            copy: gl.constexpr = async_copy.async_copy_global_to_shared
            copy(ring.words.index(stage), next_words + word_offsets)
            copy(ring.scales.index(stage), next_scales + scale_offsets)
            copy(ring.x.index(stage), next_x)
            async_copy.mbarrier_arrive(ring.turns.filled.index(stage), increment_count=False)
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
def _half(buffer: gl.shared_memory_descriptor, WHICH: gl.constexpr) -> gl.shared_memory_descriptor:
    return buffer.slice(WHICH * buffer.shape[1] // 2, buffer.shape[1] // 2, 1)


@gluon.jit
def _read_half(
    ring: Ring, stage: gl.tensor, GROUP: gl.constexpr, PARTS: gl.constexpr, WHICH: gl.constexpr
) -> gl.tuple:
    """Return a stage's first or second part, or half of the only one: words, scales and `x`."""
    FIRST: gl.constexpr = 4 * (GROUP * PARTS + WHICH % PARTS)
    words = ring.words.index(stage).slice(FIRST, 4)
    scales, x = ring.scales.index(stage).slice(FIRST, 4), ring.x.index(stage)
    if PARTS == 1:
        words, scales, x = _half(words, WHICH), _half(scales, WHICH), _half(x, WHICH)
    return words.load(by_rows(4, 32)), scales.load(_scale_layout(scales.shape[1])), x


@gluon.jit
def _begin_product(half: gl.tuple, total: gl.tensor) -> gl.tensor:
    words, scales, x = half
    weights = unpack_tile(words, scales, 2 * words.shape[1] // x.shape[1])
    weights = gl.convert_layout(
        weights, gl.DotOperandLayout(0, product_layout(x.shape[0]), 2), True
    )
    return hopper.warpgroup_mma(weights, x.permute((1, 0)), total, is_async=True)


@gluon.jit
def _step(
    totals: gl.tuple, ring: Ring, turn: gl.tensor, GROUP: gl.constexpr, FIRST: gl.constexpr
) -> gl.tuple:
    """Begin a stage's two products. The second is still running at the end."""
    PARTS: gl.constexpr = len(totals)
    stage = await_filled(ring.turns, turn)
    first = _read_half(ring, stage, GROUP, PARTS, 0)
    words, scales, x = _read_half(ring, stage, GROUP, PARTS, 1)
    one = _begin_product(first, totals[0])
    if not FIRST:
        # A product must end before the next of its kind is unpacked into the same registers.
        words, scales = hopper.warpgroup_mma_wait(1, (words, scales))
    other = _begin_product((words, scales, x), one if PARTS == 1 else totals[-1])
    if not FIRST:
        release(ring.turns, turn - 1)
    hopper.warpgroup_mma_wait(1, (words, scales))
    return (one, other)[-PARTS:]


@gluon.jit
def _bar(TEXT: gl.constexpr, which: gl.tensor) -> None:
    gl.inline_asm_elementwise(TEXT, "=r,r", [which], gl.int32, False, 1)


@gluon.jit
def _accumulate(
    totals: gl.tuple,
    ring: Ring,
    turn: gl.tensor,
    steps: gl.tensor,
    GROUP: gl.constexpr,
    MODE: gl.constexpr,
) -> gl.tuple:
    PARTS: gl.constexpr = len(totals)
    if MODE == 1:
        # With the first step inside the loop, the assembler would wait for each product in turn.
        totals = _step(totals, ring, turn, GROUP, FIRST=True)
        for step in range(1, steps):
            totals = _step(totals, ring, turn + step, GROUP, FIRST=False)
        totals = hopper.warpgroup_mma_wait(0, totals)
        if PARTS == 1:
            totals = (totals,)
        release(ring.turns, turn + steps - 1)
    else:
        for step in range(steps):
            stage = await_filled(ring.turns, turn + step)
            words, scales, x = _read_half(ring, stage, GROUP, PARTS, 0)
            second = _read_half(ring, stage, GROUP, PARTS, 1)
            weights = unpack_tile(words, scales, 2 * words.shape[1] // x.shape[1])
            weights = gl.convert_layout(
                weights, gl.DotOperandLayout(0, product_layout(x.shape[0]), 2), True
            )
            if MODE == 2:
                _bar("bar.sync $1, 256; // $0", gl.to_tensor(8 + GROUP))
            one = hopper.warpgroup_mma(weights, x.permute((1, 0)), totals[0], is_async=True)
            other = _begin_product(second, one if PARTS == 1 else totals[-1])
            if MODE == 2:
                _bar("bar.arrive $1, 256; // $0", gl.to_tensor(9 - GROUP))
            if PARTS == 1:
                totals = (hopper.warpgroup_mma_wait(0, (other,)),)
            else:
                totals = hopper.warpgroup_mma_wait(0, (one, other))
            release(ring.turns, turn + step)
    return totals


@gluon.jit
def _store(
    total: gl.tensor,
    staging: gl.shared_memory_descriptor,
    results: Results,
    job: Job,
    part: gl.tensor,
    LIMIT: gl.constexpr,
    ROUNDS: gl.constexpr,
    WIDTH: gl.constexpr,
) -> None:
    staging.store(narrow(total * GROW).T)
    values = finish(
        staging.load(job.rows.type.layout.parent), results.factors, job.rows, LIMIT, ROUNDS
    )
    LAYOUT: gl.constexpr = values.type.layout
    rows = gl.convert_layout(job.rows, gl.SliceLayout(1, LAYOUT), True).to(gl.int64)[:, None]
    mask = gl.convert_layout(job.mask, gl.SliceLayout(1, LAYOUT), True)[:, None]
    columns = (part * values.shape[1] + columns_of(LAYOUT, values.shape[1]))[None, :]
    gl.store(results.out + rows * WIDTH + columns, values, mask & (columns < WIDTH))


@gluon.jit
def _sums(results: Results, part: gl.tensor, M: gl.constexpr) -> gl.tensor:
    # Opaque, or these addresses would be worked out once and take up registers all along.
    return span(results.begun + opaque(part * PART + rows_of(product_layout(M), PART)) * M, M)


@gluon.jit
def _multiply(
    ring: Ring,
    rows: Rows,
    results: Results,
    GROUP: gl.constexpr,
    GROUPS: gl.constexpr,
    LIMIT: gl.constexpr,
    ROUNDS: gl.constexpr,
    MATRICES: gl.constexpr,
    WIDTH: gl.constexpr,
    N: gl.constexpr,
    K: gl.constexpr,
    MODE: gl.constexpr,
) -> None:
    M: gl.constexpr = ring.x.shape[1]
    STEPS: gl.constexpr = K // ring.x.shape[2]
    PARTS: gl.constexpr = 16 * ring.words.shape[1] // (GROUPS * PART)
    TILES_N: gl.constexpr = N // (GROUPS * PARTS * PART)
    # A thread takes a slab's eight gates along with their up rows.
    STORED: gl.constexpr = by_rows(8, 8) if LIMIT is None else by_rows(16, 4)
    staging = gl.allocate_shared_memory(gl.bfloat16, (M, PART), SWIZZLED)
    own = gl.program_id(0) * GROUPS + GROUP

    if MODE == 2 and GROUP == 1:
        _bar("bar.arrive $1, 256; // $0", gl.to_tensor(8))
    share, turn = own_share(rows, MATRICES, M, TILES_N, STEPS), 0
    for number in range(share.jobs):
        job = find_job(number, rows, share, MATRICES, M, TILES_N, STEPS, STORED)
        totals = (gl.zeros((PART, M), gl.float32, product_layout(M)),) * PARTS
        if job.first > 0:
            while gl.atomic_xchg(results.ready + own - GROUPS, 0, sem="acquire") == 0:
                pass
            handed: gl.tuple = ()
            for part in gl.static_range(PARTS):
                sums = _sums(results, (own - GROUPS) * PARTS + part, M)
                handed += (gl.load(sums, cache_modifier=".cg"),)
            totals = handed
        totals = _accumulate(totals, ring, turn, job.end - job.first, GROUP, MODE)
        turn += job.end - job.first
        if job.end < STEPS:
            for part in gl.static_range(PARTS):
                gl.store(_sums(results, own * PARTS + part, M), totals[part])
            gl.thread_barrier()
            gl.atomic_xchg(results.ready + own, 1, sem="release")
        else:
            for part in gl.static_range(PARTS):
                among_all = (job.tile_n * GROUPS + GROUP) * PARTS + part
                _store(totals[part], staging, results, job, among_all, LIMIT, ROUNDS, WIDTH)
    if MODE == 2 and GROUP == 0:
        _bar("bar.sync $1, 256; // $0", gl.to_tensor(8))


@gluon.jit(do_not_specialize=["count"])
def _hopper_matmul(
    x: gl.tensor,
    words: gl.tensor,
    scales: gl.tensor,
    out: gl.tensor,
    factors: gl.tensor,
    begun: gl.tensor,
    ready: gl.tensor,
    picks: gl.tensor,
    counts: gl.tensor,
    count: gl.tensor,
    PICKS_PER_ROW: gl.constexpr,
    LIMIT: gl.constexpr,
    ROUNDS: gl.constexpr,
    MATRICES: gl.constexpr,
    BITS: gl.constexpr,
    WIDTH: gl.constexpr,
    N: gl.constexpr,
    K: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    GROUPS: gl.constexpr,
    STAGES: gl.constexpr,
    MODE: gl.constexpr,
) -> None:
    SLABS: gl.constexpr = BLOCK_N // 16
    ring = Ring(
        gl.allocate_shared_memory(gl.bfloat16, (STAGES, BLOCK_M, BLOCK_K), SWIZZLED),
        gl.allocate_shared_memory(gl.int32, (STAGES, SLABS, BLOCK_K * BITS // 2), UNSWIZZLED),
        gl.allocate_shared_memory(gl.int32, (STAGES, SLABS, BLOCK_K // 8), UNSWIZZLED),
        make_turns(STAGES, THREADS, GROUPS),
    )
    await_inputs()
    rows, results = Rows(count, picks, counts), Results(out, factors, begun, ready)
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (
                    _multiply,
                    (ring, rows, results, 0, 1, LIMIT, ROUNDS, MATRICES, WIDTH, N, K, MODE),
                ),
                (_copy, (ring, rows, x, words, scales, PICKS_PER_ROW, MATRICES, N, K)),
            ],
            [4],
            [72],
        )
    else:
        gl.warp_specialize(
            [
                (
                    _multiply,
                    (ring, rows, results, 0, 2, LIMIT, ROUNDS, MATRICES, WIDTH, N, K, MODE),
                ),
                (
                    _multiply,
                    (ring, rows, results, 1, 2, LIMIT, ROUNDS, MATRICES, WIDTH, N, K, MODE),
                ),
                (_copy, (ring, rows, x, words, scales, PICKS_PER_ROW, MATRICES, N, K)),
            ],
            [4, 4],
            [216, 72],
        )


def hopper_matmul(
    x: Tensor,
    weight: Packed,
    out: Tensor,
    tile: HopperTile,
    *,
    limit: float | None = None,
    rounds: bool = False,
    lists: PickLists | None = None,
    factors: Tensor | None = None,
) -> Tensor:
    count, matrices = len(out), len(weight.words)
    tiles_m = matrices * cdiv(count, tile.m) if lists is None else lists.max_tiles(tile.m)
    programs = min(tiles_m * (weight.rows // tile.n), multiprocessors(x.device))
    begun = x.new_empty(programs, tile.n, tile.m, dtype=torch.float32)
    launch(
        _hopper_matmul,
        (programs,),
        *(x, weight.words, weight.scales, out, factors, begun, weight.flags),
        *(*(lists or (None, None)), count, count // max(len(x), 1), limit, rounds, matrices),
        *(weight.bits, weight.outputs, weight.rows, weight.columns, *tile),
        maxnreg=168 if tile.groups == 2 else 128,
    )
    return out
