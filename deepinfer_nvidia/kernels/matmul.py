"""Products with plain weights. The inner dimension is never split, so all tiles give equal bits.

A gated weight has its gate and up rows interleaved. The two factors of an activation then sit in
one thread's registers, and the activation costs no pass over memory.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from deepinfer_core.api import MlpWeights
from deepinfer_nvidia.kernels.launch import (
    Tile,
    await_inputs,
    cdiv,
    launch,
    multiprocessors,
)

# Programs walk this many row tiles for each column tile, which keeps both operands in L2.
GROUP = tl.constexpr(16)


class Gate(NamedTuple):
    """An `Activation` other than plain SwiGLU, and its limit."""

    alpha: float
    cubic: float
    up_offset: float
    limit: float | None

    @staticmethod
    def of(weights: MlpWeights) -> Gate | None:
        special = weights.activation.features(weights.limit)
        return Gate(*weights.activation, weights.limit) if special else None


def interleave(gate_up: Tensor) -> Tensor:
    """Reorder [..., gate rows then up rows, in] in place, as a gated weight."""
    return gate_up.copy_(gate_up.unflatten(-2, (2, -1)).transpose(-3, -2).flatten(-3, -2).clone())


@triton.jit
def swiglu(products: tl.tensor) -> tl.tensor:
    gate, up = products.reshape(products.shape[0], products.shape[1] // 2, 2).split()
    return gate * tl.sigmoid(gate) * up


@triton.jit
def limited(gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """By default a NaN would become the limit, and so go unnoticed."""
    KEPT: tl.constexpr = tl.PropagateNan.ALL
    return tl.minimum(gate, LIMIT, KEPT), tl.clamp(up, -LIMIT, LIMIT, KEPT)


@triton.jit
def activate(products: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """No product is followed by a plain sum, so whether the two fuse cannot depend on the tile."""
    if GATE is None:
        return swiglu(products)
    else:
        gate, up = products.reshape(products.shape[0], products.shape[1] // 2, 2).split()
        if GATE[3] is not None:
            gate, up = limited(gate, up, GATE[3])
        slope = tl.fma(gate * gate, GATE[0] * GATE[1], GATE[0]) if GATE[1] != 0 else GATE[0]
        return gate * tl.sigmoid(gate * slope) * (up + GATE[2] if GATE[2] != 0 else up)


@triton.jit
def dot_rows(
    x_rows: tl.tensor,
    x_mask: tl.tensor,
    weight_rows: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Return the products of the rows that begin at two vectors of pointers."""
    inner = tl.arange(0, BLOCK_K)
    x, weight = x_rows[:, None] + inner[None, :], weight_rows[None, :] + inner[:, None]
    total = tl.zeros((x_rows.shape[0], weight_rows.shape[0]), tl.float32)
    for start in range(0, K, BLOCK_K):
        if K % BLOCK_K == 0:
            a = tl.load(x, x_mask[:, None], 0.0)
            b = tl.load(weight)
        else:
            a = tl.load(x, x_mask[:, None] & (inner < K - start)[None, :], 0.0)
            b = tl.load(weight, (inner < K - start)[:, None], 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
        x += BLOCK_K
        weight += BLOCK_K
    return total


@triton.jit
def store_rows(
    out_rows: tl.tensor, mask: tl.tensor, values: tl.tensor, tile: tl.tensor, width: tl.tensor
) -> None:
    columns = tile * values.shape[1] + tl.arange(0, values.shape[1])
    tl.store(
        out_rows[:, None] + columns[None, :], values, mask[:, None] & (columns < width)[None, :]
    )


@triton.jit
def _locate(tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first = tile // (GROUP * tiles_n) * GROUP
    height = tl.minimum(tiles_m - first, GROUP)
    within = tile % (GROUP * tiles_n)
    return first + within % height, within // height


@triton.jit(do_not_specialize=["M"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    x_stride: tl.tensor,
    width: tl.tensor,
    K: tl.constexpr,
    GATED: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    await_inputs()
    tile_m, tile_n = _locate(tl.program_id(0), tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N))
    rows = (tile_m * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    columns = tl.minimum(tile_n * BLOCK_N + tl.arange(0, BLOCK_N), N - 1)
    weight_rows = weight + columns.to(tl.int64) * K
    total = dot_rows(x + rows * x_stride, rows < M, weight_rows, K, BLOCK_K)
    if bias is not None:
        total += tl.load(bias + columns).to(tl.float32)[None, :]
    if GATED:
        total = activate(total, GATE)
    store_rows(out + rows * width, rows < M, total, tile_n, width)


def matmul(
    x: Tensor,
    weight: Tensor,
    tile: Tile,
    *,
    bias: Tensor | None = None,
    gated: bool = False,
    gate: Gate | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Return x times the transpose of `weight`, for any shape and alignment."""
    (M, K), N = x.shape, len(weight)
    out = x.new_empty(M, N // 2 if gated else N, dtype=out_dtype)
    launch(
        _matmul,
        (cdiv(M, tile.m) * cdiv(N, tile.n),),
        *(x, weight, bias, out, M, N, x.stride(0), out.shape[1], K, gated, gate),
        *(tile.m, tile.n, tile.k),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


@triton.jit(do_not_specialize=["M"])
def _streaming_matmul(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    out: tl.tensor_descriptor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    GATED: tl.constexpr,
    GATE: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    await_inputs()
    BLOCK_M: tl.constexpr = x.block_shape[0]
    BLOCK_N: tl.constexpr = weight.block_shape[0]
    BLOCK_K: tl.constexpr = x.block_shape[1]
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    # The epilogue counts tiles by itself. Sharing the loop's counter would tie it to the next
    # tile's loads, which could then not start early.
    finished = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, PROGRAMS, flatten=True):
        tile_m, tile_n = _locate(tile, tiles_m, tiles_n)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(K, BLOCK_K)):
            a = x.load([tile_m * BLOCK_M, step * BLOCK_K])
            b = weight.load([tile_n * BLOCK_N, step * BLOCK_K])
            total = tl.dot(a, b.T, total, input_precision="ieee")

        finished += PROGRAMS
        tile_m, tile_n = _locate(finished, tiles_m, tiles_n)
        row, column = tile_m * BLOCK_M, tile_n * BLOCK_N
        if bias is not None:
            columns = tl.minimum(column + tl.arange(0, BLOCK_N), N - 1)
            total += tl.load(bias + columns).to(tl.float32)[None, :]
        if GATED:
            out.store([row, column // 2], activate(total, GATE).to(out.dtype))
        else:
            # In halves, which leaves shared memory for one more stage of loads.
            left, right = total.reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).split()
            out.store([row, column], left.to(out.dtype))
            out.store([row, column + BLOCK_N // 2], right.to(out.dtype))


def can_stream(x: Tensor, weight: Tensor) -> bool:
    """The copy engine wants every row to start on 16 bytes."""
    widths = x.stride(0), weight.stride(0), len(weight) / 2
    starts = x.data_ptr(), weight.data_ptr(), *(width * x.element_size() for width in widths)
    return all(start % 16 == 0 for start in starts)


def streaming_matmul(
    x: Tensor,
    weight: Tensor,
    tile: Tile,
    *,
    bias: Tensor | None = None,
    gated: bool = False,
    gate: Gate | None = None,
) -> Tensor:
    """Like `matmul`, for many rows: one program on each multiprocessor, fed by the copy engine."""
    (M, K), N = x.shape, len(weight)
    out = x.new_empty(M, N // 2 if gated else N)
    programs = multiprocessors(x.device)
    launch(
        _streaming_matmul,
        (min(programs, cdiv(M, tile.m) * cdiv(N, tile.n)),),
        TensorDescriptor.from_tensor(x, [tile.m, tile.k]),
        TensorDescriptor.from_tensor(weight, [tile.n, tile.k]),
        bias,
        TensorDescriptor.from_tensor(out, [tile.m, tile.n // 2]),
        *(M, N, K, gated, gate, programs),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
