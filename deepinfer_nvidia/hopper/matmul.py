"""`packed_matmul` for Hopper. It gives the same bits.

One group of warps copies into a ring of stages. The others multiply, each with its own rows of the
tile's weights, and unpack one half of a stage while the tensor cores have the other.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from deepinfer_nvidia.hopper.compat import async_load, tma_load
from deepinfer_nvidia.hopper.groups import (
    SWIZZLED,
    THREADS,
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
from deepinfer_nvidia.hopper.schedule import Job, Product, find_job, find_rows, own_share
from deepinfer_nvidia.kernels.experts import PickLists
from deepinfer_nvidia.kernels.launch import (
    await_inputs,
    cdiv,
    launch,
    multiprocessors,
    power_of_two,
)
from deepinfer_nvidia.v41.matmul import finish
from deepinfer_nvidia.v41.numerics import narrow, opaque
from deepinfer_nvidia.v41.packing import GROW
from deepinfer_nvidia.v41.weights import Packed, unpack_tile

# An instruction takes this many rows of weights: a slab for each warp.
PART = gl.constexpr(64)
AS_STORED = gl.NVMMASharedLayout(0, 32)


@dataclass(frozen=True)
class HopperTile:
    """One or two groups multiply. Each takes two parts, or one and then `k` is at least 128."""

    m: int
    n: int
    k: int
    groups: int
    stages: int


@dataclass(frozen=True)
class Form:
    """All that sets one compiled kernel apart from another. It holds no size, so that the many
    shapes of a model's weights share a few kernels."""

    tile: HopperTile
    max_matrices: int
    limit: float | None
    rounds: bool


class Ring(NamedTuple):
    x: gl.shared_memory_descriptor
    words: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    turns: Turns


class Sources(NamedTuple):
    x: tma.tensor_descriptor
    """A plain pointer, if rows are gathered."""
    picks_per_row: gl.tensor
    words: tma.tensor_descriptor
    scales: tma.tensor_descriptor


class Results(NamedTuple):
    out: gl.tensor
    width: gl.tensor
    factors: gl.tensor
    begun: gl.tensor
    """For each program, the sums that it hands to the next."""
    ready: gl.tensor
    """For each group of each program: 1 from when those sums are written until they are read."""


@gluon.jit
def _copy(ring: Ring, product: Product, sources: Sources, form: gl.constexpr) -> None:
    """The copy engine is over twice as fast as the warps' own copies, but cannot gather rows."""
    M: gl.constexpr = form.tile.m
    K: gl.constexpr = form.tile.k
    BYTES: gl.constexpr = sources.words.block_type.nbytes + sources.scales.block_type.nbytes
    share, turn = own_share(product, M, form.max_matrices), 0
    for number in range(share.jobs):
        job = find_job(number, product, share, M)
        slab = (job.matrix * product.tiles_n + job.tile_n) * ring.words.shape[1]
        if product.picks is not None:
            picks, mask = find_rows(product, job, rows_of(by_rows(8, 8), M))
            rows = (picks // sources.picks_per_row).to(gl.int64)
            x = span(sources.x + rows * (product.steps * K), K)
        for step in range(job.first, job.end):
            stage = await_empty(ring.turns, turn)
            filled = ring.turns.filled.index(stage)
            mbarrier.expect(filled, BYTES + (2 * M * K if product.picks is None else 0))
            _copy_block(sources.words, slab, step, filled, ring.words.index(stage))
            _copy_block(sources.scales, slab, step, filled, ring.scales.index(stage))
            if product.picks is None:
                block = job.matrix * product.steps + step
                _copy_block(sources.x, job.top, block, filled, ring.x.index(stage))
            else:
                async_load(ring.x.index(stage), x + step * K, mask[:, None])
                async_copy.mbarrier_arrive(filled, increment_count=False)
            turn += 1


@gluon.jit
def _copy_block(
    source: tma.tensor_descriptor,
    row: gl.tensor,
    block: gl.tensor,
    filled: gl.shared_memory_descriptor,
    buffer: gl.shared_memory_descriptor,
) -> None:
    tma_load(source, [row, block * buffer.shape[1]], filled, buffer)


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
    ring: Ring,
    stage: gl.tensor,
    M: gl.constexpr,
    GROUP: gl.constexpr,
    PARTS: gl.constexpr,
    WHICH: gl.constexpr,
) -> gl.tuple:
    """Return a stage's first or second part, or half of the only one: words, scales and `x`."""
    FIRST: gl.constexpr = 4 * (GROUP * PARTS + WHICH % PARTS)
    words = ring.words.index(stage).slice(FIRST, 4)
    scales, x = ring.scales.index(stage).slice(FIRST, 4), ring.x.index(stage).slice(0, M)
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
    totals: gl.tuple,
    ring: Ring,
    turn: gl.tensor,
    M: gl.constexpr,
    GROUP: gl.constexpr,
    FIRST: gl.constexpr,
) -> gl.tuple:
    """Begin a stage's two products. The second is still running at the end."""
    PARTS: gl.constexpr = len(totals)
    stage = await_filled(ring.turns, turn)
    first = _read_half(ring, stage, M, GROUP, PARTS, 0)
    words, scales, x = _read_half(ring, stage, M, GROUP, PARTS, 1)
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
def _accumulate(
    totals: gl.tuple, ring: Ring, turn: gl.tensor, steps: gl.tensor, GROUP: gl.constexpr
) -> gl.tuple:
    M: gl.constexpr = totals[0].shape[1]
    # With the first step inside the loop, the assembler would wait for each product in turn.
    running = _step(totals, ring, turn, M, GROUP, FIRST=True)
    for step in range(1, steps):
        running = _step(running, ring, turn + step, M, GROUP, FIRST=False)
    ended = hopper.warpgroup_mma_wait(0, running)
    release(ring.turns, turn + steps - 1)
    return (ended,) if len(totals) == 1 else ended


@gluon.jit
def _store(
    total: gl.tensor,
    staging: gl.shared_memory_descriptor,
    results: Results,
    found: gl.tuple,
    part: gl.tensor,
    form: gl.constexpr,
) -> None:
    rows, mask = found
    staging.store(narrow(total * GROW).T)
    values = staging.load(rows.type.layout.parent)
    values = finish(values, results.factors, rows, form.limit, form.rounds)
    LAYOUT: gl.constexpr = values.type.layout
    rows = gl.convert_layout(rows, gl.SliceLayout(1, LAYOUT), True).to(gl.int64)[:, None]
    mask = gl.convert_layout(mask, gl.SliceLayout(1, LAYOUT), True)[:, None]
    columns = (part * values.shape[1] + columns_of(LAYOUT, values.shape[1]))[None, :]
    gl.store(results.out + rows * results.width + columns, values, mask & (columns < results.width))


@gluon.jit
def _sums(results: Results, part: gl.tensor, M: gl.constexpr, ROOM: gl.constexpr) -> gl.tensor:
    # Opaque, or these addresses would be worked out once and take up registers all along.
    return span(results.begun + opaque(part * PART + rows_of(product_layout(M), PART)) * ROOM, M)


@gluon.jit
def _do_job(
    ring: Ring,
    turn: gl.tensor,
    staging: gl.shared_memory_descriptor,
    product: Product,
    job: Job,
    results: Results,
    form: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """Multiply as many of the tile's rows as `staging` has."""
    M: gl.constexpr = staging.shape[0]
    GROUPS: gl.constexpr = form.tile.groups
    PARTS: gl.constexpr = form.tile.n // (GROUPS * PART)
    # A thread takes a slab's eight gates along with their up rows.
    STORED: gl.constexpr = by_rows(8, 8) if form.limit is None else by_rows(16, 4)
    own, rows = gl.program_id(0) * GROUPS + GROUP, find_rows(product, job, rows_of(STORED, M))

    totals = (gl.zeros((PART, M), gl.float32, product_layout(M)),) * PARTS
    if job.first > 0:
        while gl.atomic_xchg(results.ready + own - GROUPS, 0, sem="acquire") == 0:
            pass
        handed: gl.tuple = ()
        for part in gl.static_range(PARTS):
            sums = _sums(results, (own - GROUPS) * PARTS + part, M, form.tile.m)
            handed += (gl.load(sums, cache_modifier=".cg"),)
        totals = handed
    totals = _accumulate(totals, ring, turn, job.end - job.first, GROUP)
    if job.end < product.steps:
        for part in gl.static_range(PARTS):
            gl.store(_sums(results, own * PARTS + part, M, form.tile.m), totals[part])
        tl.debug_barrier()  # Gluon's own name for this differs between releases.
        gl.atomic_xchg(results.ready + own, 1, sem="release")
    else:
        for part in gl.static_range(PARTS):
            among_all = (job.tile_n * GROUPS + GROUP) * PARTS + part
            _store(totals[part], staging, results, rows, among_all, form)


@gluon.jit
def _multiply(
    ring: Ring, product: Product, results: Results, form: gl.constexpr, GROUP: gl.constexpr
) -> None:
    M: gl.constexpr = form.tile.m
    staging = gl.allocate_shared_memory(gl.bfloat16, (M, PART), SWIZZLED)
    share, turn = own_share(product, M, form.max_matrices), 0
    for number in range(share.jobs):
        job = find_job(number, product, share, M)
        # Experts get uneven numbers of picks, so many of their tiles are half empty.
        if product.picks is not None and M >= 64 and job.size - job.top <= M // 2:
            _do_job(ring, turn, staging.slice(0, M // 2), product, job, results, form, GROUP)
        else:
            _do_job(ring, turn, staging, product, job, results, form, GROUP)
        turn += job.end - job.first


@gluon.jit(do_not_specialize=["picks_per_row", "count", "matrices", "tiles_n", "steps"])
def _hopper_matmul(
    x: tma.tensor_descriptor,
    picks_per_row: gl.tensor,
    words: tma.tensor_descriptor,
    scales: tma.tensor_descriptor,
    results: Results,
    count: gl.tensor,
    picks: gl.tensor,
    counts: gl.tensor,
    matrices: gl.tensor,
    tiles_n: gl.tensor,
    steps: gl.tensor,
    form: gl.constexpr,
) -> None:
    tile: gl.constexpr = form.tile
    ring = Ring(
        gl.allocate_shared_memory(gl.bfloat16, (tile.stages, tile.m, tile.k), SWIZZLED),
        _stages_for(words, tile.stages),
        _stages_for(scales, tile.stages),
        make_turns(tile.stages, 1 if picks is None else 1 + THREADS, tile.groups),
    )
    await_inputs()
    product = Product(count, picks, counts, matrices, tiles_n, steps)
    sources = Sources(x, picks_per_row, words, scales)
    gl.warp_specialize(
        [
            (_multiply, (ring, product, results, form, 0)),
            (_copy, (ring, product, sources, form)),
            (_multiply, (ring, product, results, form, 1)),
        ][: 1 + tile.groups],
        [4, 4][: tile.groups],
        [56, 224][: tile.groups],
    )


@gluon.jit
def _stages_for(source: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = (STAGES, source.block_shape[0], source.block_shape[1])
    return gl.allocate_shared_memory(source.dtype, shape, source.layout)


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
    if not (count := len(out)):
        return out
    matrices, slabs = len(weight.words), tile.n // 16
    tiles_m = matrices * cdiv(count, tile.m) if lists is None else lists.max_tiles(tile.m)
    programs = min(tiles_m * (weight.rows // tile.n), multiprocessors(x.device))
    begun = x.new_empty(programs, tile.n, tile.m, dtype=torch.float32)
    form = Form(tile, max(power_of_two(matrices), 64), limit, rounds)
    describe = TensorDescriptor.from_tensor
    launch(
        _hopper_matmul,
        (programs,),
        x if lists else describe(x, [tile.m, tile.k], SWIZZLED.value),
        count // len(x),
        describe(weight.words.flatten(0, 1), [slabs, tile.k * weight.bits // 2], AS_STORED),
        describe(weight.scales.flatten(0, 1), [slabs, tile.k // 8], AS_STORED),
        Results(out, weight.outputs, factors, begun, weight.flags),
        *(count, *(lists or (None, None)), matrices),
        *(weight.rows // tile.n, weight.columns // tile.k),
        form,
        maxnreg=168 if tile.groups == 2 else 128,
    )
    return out
