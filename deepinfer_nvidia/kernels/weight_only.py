"""Products with packed weights, which are unpacked in registers. The input is not quantised.

The inner dimension is never split, and a weight is rounded before it meets the input, so all tiles
give equal bits. Gated weights and picks are as in `matmul` and `experts`.

The weights are the second operand. As the first, the tensor cores of Hopper would read them from
registers while the next step's unpacking overwrites those.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from deepinfer_core.api import Weight
from deepinfer_nvidia.kernels.experts import Ending, PickLists, find_picks, store_picks
from deepinfer_nvidia.kernels.fp8 import as_half, from_e4m3
from deepinfer_nvidia.kernels.launch import (
    Tile,
    await_inputs,
    await_inputs_briefly,
    cdiv,
    launch,
    opaque,
)
from deepinfer_nvidia.kernels.matmul import Gate, activate, store_rows


@triton.jit
def _decode(data: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """From [rows, bytes] to the float32 values of [rows, codes]."""
    if FORMAT == "e4m3":
        return from_e4m3(data)
    else:
        pairs = data.to(tl.int32)
        codes = tl.interleave(pairs & 15, pairs >> 4)
        if FORMAT == "e2m1":
            # With its bits in a float16's places, a code has 2 ** -14 of its value.
            return as_half(((codes & 8) << 12) | ((codes & 7) << 9)) * 16384.0
        else:
            # These are the bits of 2 ** 23 plus the code, which is faster than a conversion.
            return (codes | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0


@triton.jit
def _dot_packed(
    x_rows: tl.tensor,
    x_mask: tl.tensor,
    rows: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    RUN: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Return the products of the rows of x at some pointers with some rows of the weights.

    `RUN` divides both a group and a step, so that so many columns always share a scale.
    """
    BLOCK_N: tl.constexpr = rows.shape[0]
    PER_BYTE: tl.constexpr = 1 if FORMAT == "e4m3" else 2
    GROUPS: tl.constexpr = (K + GROUP_SIZE - 1) // GROUP_SIZE
    inner, places = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_K // PER_BYTE)
    x = x_rows[:, None] + inner[None, :]
    data += rows[:, None] * (K // PER_BYTE) + places[None, :]
    total = tl.zeros((x_rows.shape[0], BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        if K % BLOCK_K == 0:
            a = tl.load(x, x_mask[:, None], 0.0)
            values = _decode(tl.load(data), FORMAT)
        else:
            a = tl.load(x, x_mask[:, None] & (inner < K - start)[None, :], 0.0)
            values = _decode(tl.load(data, (places < (K - start) // PER_BYTE)[None, :], 0), FORMAT)
        runs = values.reshape(BLOCK_N, BLOCK_K // RUN, RUN)
        groups = tl.minimum((start + tl.arange(0, BLOCK_K // RUN) * RUN) // GROUP_SIZE, GROUPS - 1)
        at = rows[:, None] * GROUPS + groups[None, :]
        if zeros is not None:
            runs -= tl.load(zeros + at).to(tl.float32)[:, :, None]
        elif FORMAT == "int4":
            runs -= 8.0
        if scales is not None:
            if scales.dtype.element_ty == tl.uint8:
                runs *= from_e4m3(tl.load(scales + at))[:, :, None]
            else:
                runs *= tl.load(scales + at).to(tl.float32)[:, :, None]
        weights = runs.reshape(BLOCK_N, BLOCK_K).to(a.dtype)
        # If Triton sees that these were bytes, it deals the columns of `mma.sync` out in another
        # order, and the sums round otherwise than in a large tile. SM100's large tiles use other
        # instructions, whose loops cannot hold this barrier.
        if a.shape[0] < 64 or not cuda_capability_geq(10, 0) or cuda_capability_geq(12, 0):
            weights = opaque(weights)
        total = tl.dot(a, weights.T, total, input_precision="ieee")
        x += BLOCK_K
        data += BLOCK_K // PER_BYTE
    if row_scales is not None:
        total *= tl.load(row_scales + rows)[None, :]
    return total


@triton.jit(do_not_specialize=["M"])
def _weight_only_matmul(
    x: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    x_stride: tl.tensor,
    GATED: tl.constexpr,
    GATE: tl.constexpr,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    RUN: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    await_inputs()
    # Neighbouring programs share a tile of the weights, which is then read from memory once.
    tile_m, tile_n = tl.program_id(0) % tl.cdiv(M, BLOCK_M), tl.program_id(0) // tl.cdiv(M, BLOCK_M)
    rows = (tile_m * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    columns = tl.minimum(tile_n * BLOCK_N + tl.arange(0, BLOCK_N), N - 1).to(tl.int64)
    total = _dot_packed(
        x + rows * x_stride,
        rows < M,
        columns,
        data,
        scales,
        zeros,
        row_scales,
        FORMAT,
        GROUP_SIZE,
        RUN,
        K,
        BLOCK_K,
    )
    if bias is not None:
        total += tl.load(bias + columns).to(tl.float32)[None, :]
    if GATED:
        store_rows(out + rows * (N // 2), rows < M, activate(total, GATE), tile_n, N // 2)
    else:
        store_rows(out + rows * N, rows < M, total, tile_n, N)


@triton.jit(do_not_specialize=["total"])
def _weight_only_experts(
    x: tl.tensor,
    factors: tl.tensor,
    biases: tl.tensor,
    GATED: tl.constexpr,
    GATE: tl.constexpr,
    out: tl.tensor,
    picks: tl.tensor,
    counts: tl.tensor,
    total: tl.tensor,
    x_stride: tl.tensor,
    PICKS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    RUN: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    await_inputs()
    tile_m, tile_n = tl.program_id(0) // tl.cdiv(N, BLOCK_N), tl.program_id(0) % tl.cdiv(N, BLOCK_N)
    expert, rows, mask = find_picks(picks, counts, total, tile_m, EXPERTS, BLOCK_M)
    if expert >= EXPERTS:
        return
    columns = tl.minimum(tile_n * BLOCK_N + tl.arange(0, BLOCK_N), N - 1)
    weight_rows = expert.to(tl.int64) * N + columns
    products = _dot_packed(
        x + (rows // PICKS_PER_ROW).to(tl.int64) * x_stride,
        mask,
        weight_rows,
        data,
        scales,
        zeros,
        row_scales,
        FORMAT,
        GROUP_SIZE,
        RUN,
        K,
        BLOCK_K,
    )
    store_picks(products, out, rows, mask, tile_n, weight_rows, factors, biases, GATED, GATE, N)


@triton.jit
def _gather_columns(
    x: tl.tensor,
    orders: tl.tensor,
    expert_ids: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    PICKS_PER_ROW: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if expert_ids is None:
        order = tl.load(orders + columns, columns < K, 0)
        await_inputs_briefly()
    else:
        await_inputs()
        expert = tl.maximum(tl.load(expert_ids + row), 0)
        order = tl.load(orders + expert * K + columns, columns < K, 0)
    values = tl.load(x + row // PICKS_PER_ROW * x_stride + order)
    tl.store(out + row * K + columns, values, columns < K)


def gather_columns(x: Tensor, order: Tensor, expert_ids: Tensor | None = None) -> Tensor:
    """Apply an act-order. Each expert has its own, so each pick gets its own row."""
    ids = None if expert_ids is None else expert_ids.contiguous()
    rows, K, block = len(x) if ids is None else ids.numel(), x.shape[1], 1024
    out = x.new_empty(rows, K)
    arguments = x, order, ids, out, x.stride(0), rows // max(len(x), 1), K, block
    launch(_gather_columns, (rows, cdiv(K, block)), *arguments)
    return out


def weight_only_matmul(
    x: Tensor,
    weight: Weight,
    tile: Tile,
    *,
    bias: Tensor | None = None,
    gated: bool = False,
    gate: Gate | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Like `matmul`. The columns of x must be in the weight's `order` already."""
    M, N = len(x), weight.shape[0]
    out = x.new_empty(M, N // 2 if gated else N, dtype=out_dtype)
    programs = cdiv(M, tile.m) * cdiv(N, tile.n)
    _launch(
        _weight_only_matmul, programs, weight, tile, x, bias, out, M, N, x.stride(0), gated, gate
    )
    return out


def weight_only_experts(
    x: Tensor, weights: Weight, lists: PickLists, tile: Tile, ending: Ending
) -> Tensor:
    """Like `expert_matmul`. The columns of x must be in each expert's `order` already."""
    N, total = weights.shape[0], lists.picks.shape[1]
    out = x.new_empty(total, N // 2 if ending.gated else N)
    _launch(
        _weight_only_experts,
        lists.max_tiles(tile.m) * cdiv(N, tile.n),
        *(weights, tile),
        *(x, *ending, out, *lists, total, x.stride(0), total // max(len(x), 1)),
        *(len(weights.data), N),
    )
    return out


def _launch(kernel: Any, programs: int, weight: Weight, tile: Tile, *own: Any) -> None:
    group_size = weight.group_size or tile.k
    launch(
        kernel,
        (programs,),
        *own,
        *(weight.data, weight.scales, weight.zeros, weight.row_scales, weight.format),
        *(group_size, math.gcd(group_size, tile.k), weight.shape[1], tile.m, tile.n, tile.k),
        num_warps=tile.warps,
        num_stages=tile.stages,
        # Whether a row's scale is fused with its bias must not depend on the tile.
        enable_fp_fusion=False,
    )
