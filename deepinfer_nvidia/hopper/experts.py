"""`expert_matmul` for many picks on Hopper. It gives the same bits.

One group of warps copies into a ring of stages and runs ahead into the next tile, which matters
where the inner dimension is short. Two more multiply, each for half of the tile's picks.
"""

from __future__ import annotations

from typing import NamedTuple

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
    halves,
    make_turns,
    product_layout,
    release,
    rows_of,
    span,
)
from deepinfer_nvidia.hopper.schedule import Product, find_job, find_rows, tile_ends
from deepinfer_nvidia.kernels.experts import PickLists
from deepinfer_nvidia.kernels.launch import await_inputs, launch, multiprocessors, power_of_two
from deepinfer_nvidia.kernels.matmul import swiglu
from deepinfer_nvidia.v41.numerics import beside

M, N, K, STAGES = gl.constexpr(128), gl.constexpr(256), gl.constexpr(64), gl.constexpr(4)
PRODUCT, STORED = gl.constexpr(product_layout(256)), gl.constexpr(by_rows(8, 16))


class Ring(NamedTuple):
    x: gl.shared_memory_descriptor
    weights: gl.shared_memory_descriptor
    turns: Turns


@gluon.jit
def _copy(
    ring: Ring,
    product: Product,
    x: gl.tensor,
    x_stride: gl.tensor,
    picks_per_row: gl.tensor,
    weights: tma.tensor_descriptor,
    MAX_EXPERTS: gl.constexpr,
) -> None:
    ends, turn = tile_ends(product, M, MAX_EXPERTS), 0
    for tile in range(gl.program_id(0), gl.max(ends, 0), gl.num_programs(0)):
        job = find_job(tile, product, ends, M)
        picks, mask = find_rows(product, job, rows_of(by_rows(8, 8), M))
        rows = span(x + (picks // picks_per_row).to(gl.int64) * x_stride, K)
        for step in range(product.steps):
            stage = await_empty(ring.turns, turn)
            filled = ring.turns.filled.index(stage)
            corner = (job.matrix * product.tiles_n + job.tile_n) * N, step * K
            mbarrier.expect(filled, weights.block_type.nbytes)
            tma_load(weights, corner, filled, ring.weights.index(stage))
            async_load(ring.x.index(stage), rows + step * K, mask[:, None])
            async_copy.mbarrier_arrive(filled, increment_count=False)
            turn += 1


@gluon.jit
def _step(ring: Ring, turn: gl.tensor, total: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    stage = await_filled(ring.turns, turn)
    x, weights = ring.x.index(stage).slice(GROUP * M // 2, M // 2), ring.weights.index(stage)
    return hopper.warpgroup_mma(x, weights.permute((1, 0)), total, is_async=True)


@gluon.jit
def _multiply(
    ring: Ring,
    product: Product,
    out: gl.tensor,
    factors: gl.tensor,
    MAX_EXPERTS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    staging = gl.allocate_shared_memory(gl.bfloat16, (M // 2, N // 2), SWIZZLED)
    ends, turn = tile_ends(product, M, MAX_EXPERTS), 0
    for tile in range(gl.program_id(0), gl.max(ends, 0), gl.num_programs(0)):
        job = find_job(tile, product, ends, M)
        running = _step(ring, turn, gl.zeros((M // 2, N), gl.float32, PRODUCT), GROUP)
        picks, mask = find_rows(product, job, GROUP * M // 2 + rows_of(STORED, M // 2))
        if factors is not None:
            own, _ = find_rows(product, job, GROUP * M // 2 + rows_of(PRODUCT, M // 2))
            shares = gl.load(factors + own)[:, None]
        for step in range(1, product.steps):
            running = _step(ring, turn + step, running, GROUP)
            running = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (running,)))
            release(ring.turns, turn + step - 1)
        total = hopper.warpgroup_mma_wait(0, (running,))
        turn += product.steps
        release(ring.turns, turn - 1)

        if factors is None:
            pieces = halves(total.to(gl.bfloat16))
        else:
            activation = swiglu(total)
            pieces = ((activation * beside(shares, activation)).to(gl.bfloat16),)
        first = (picks.to(gl.int64) * product.tiles_n + job.tile_n) * (len(pieces) * N // 2)
        for piece in gl.static_range(len(pieces)):
            staging.store(pieces[piece])
            gl.store(
                span(out + first + piece * N // 2, N // 2), staging.load(STORED), mask[:, None]
            )


@gluon.jit(do_not_specialize=["picks_per_row", "count", "experts", "tiles_n", "steps"])
def _hopper_experts(
    x: gl.tensor,
    x_stride: gl.tensor,
    picks_per_row: gl.tensor,
    weights: tma.tensor_descriptor,
    out: gl.tensor,
    factors: gl.tensor,
    count: gl.tensor,
    picks: gl.tensor,
    counts: gl.tensor,
    experts: gl.tensor,
    tiles_n: gl.tensor,
    steps: gl.tensor,
    MAX_EXPERTS: gl.constexpr,
) -> None:
    ring = Ring(
        gl.allocate_shared_memory(gl.bfloat16, (STAGES, M, K), SWIZZLED),
        gl.allocate_shared_memory(gl.bfloat16, (STAGES, N, K), SWIZZLED),
        make_turns(STAGES, 1 + THREADS, 2),
    )
    await_inputs()
    product = Product(count, picks, counts, experts, tiles_n, steps)
    gl.warp_specialize(
        [
            (_multiply, (ring, product, out, factors, MAX_EXPERTS, 0)),
            (_multiply, (ring, product, out, factors, MAX_EXPERTS, 1)),
            (_copy, (ring, product, x, x_stride, picks_per_row, weights, MAX_EXPERTS)),
        ],
        [4, 4],
        [224, 56],
    )


def fits(x: Tensor, weights: Tensor) -> bool:
    """Whether whole tiles cover the weights, and every row of `x` starts on 32 bytes."""
    _, rows, columns = weights.shape
    return not (rows % N.value or columns % K.value or x.stride(0) % 16 or x.data_ptr() % 32)


def hopper_experts(
    x: Tensor, weights: Tensor, lists: PickLists, *, factors: Tensor | None = None
) -> Tensor:
    (experts, rows, columns), total = weights.shape, lists.picks.shape[1]
    out = x.new_empty(total, rows if factors is None else rows // 2)
    tiles_n = rows // N.value
    launch(
        _hopper_experts,
        (min(lists.max_tiles(M.value) * tiles_n, multiprocessors(x.device)),),
        *(x, x.stride(0), total // len(x)),
        TensorDescriptor.from_tensor(weights.flatten(0, 1), [N.value, K.value], SWIZZLED.value),
        *(out, factors, total, *lists, experts, tiles_n, columns // K.value),
        max(power_of_two(experts), 64),
        maxnreg=168,
    )
    return out
