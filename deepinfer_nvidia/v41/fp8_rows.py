"""Quantises the input of `csrc/fp8_matmul.cu`, and sorts its rows by the matrix that takes them.

A row is rounded as the model defines, with a scale for each 32 values, and its runs then take the
scale of the largest. That is exact for every value of at least 2^-14 of the row's peak, and moves a
smaller one by less than 2^-17 of the peak. One scale for a row costs the product nothing, where one
for each step of 128 would have every thread read 32 of them for each step.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepinfer_nvidia.kernels.experts import PickLists
from deepinfer_nvidia.kernels.launch import (
    await_inputs,
    await_inputs_briefly,
    launch,
    power_of_two,
)
from deepinfer_nvidia.v41.numerics import as_float, widen
from deepinfer_nvidia.v41.quantize import fp8_codes, nearest_fp8, scale_codes


class Fp8Rows(NamedTuple):
    codes: Tensor
    """[rows, padded width] uint8. Within a step, the four runs take turns with four values each."""
    notes: Tensor
    """[rows, 4] float32: a row's scale, its pick's factor, and as int32 its row of the result."""


@triton.jit(do_not_specialize=["count", "picks_per_row"])
def _to_fp8_rows(
    x: tl.tensor,
    codes: tl.tensor,
    notes: tl.tensor,
    picks: tl.tensor,
    counts: tl.tensor,
    factors: tl.tensor,
    x_stride: tl.tensor,
    count: tl.tensor,
    picks_per_row: tl.tensor,
    MATRICES: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if picks is None:
        await_inputs_briefly()
        destination = row % count * MATRICES + row // count
        x += row % count * x_stride + row // count * WIDTH
    else:
        await_inputs()  # The product reads the counts and its experts as soon as it starts.
        experts = tl.arange(0, triton.next_power_of_2(MATRICES))
        sizes = tl.load(counts + experts, experts < MATRICES, 0)
        before = tl.cumsum(sizes, 0) <= row
        expert = tl.sum(before.to(tl.int32))
        if expert >= MATRICES:
            return
        place = row - tl.sum(tl.where(before, sizes, 0))
        destination = tl.load(picks + expert.to(tl.int64) * count + place)
        x += (destination // picks_per_row).to(tl.int64) * x_stride

    channels = tl.arange(0, BLOCK)[None, :]
    values = widen(nearest_fp8(tl.load(x + channels, channels < WIDTH, 0.0)))
    exponent = scale_codes(tl.max(tl.abs(values)), True)
    own = fp8_codes(values * as_float((254 - exponent) << 23))
    own = own.reshape(BLOCK // 128, 4, 8, 4).permute(0, 2, 1, 3).reshape(1, BLOCK)
    tl.store(codes + row * PADDED + channels, own, channels < PADDED)
    tl.store(notes + 4 * row, as_float(exponent << 23))
    tl.store(notes + 4 * row + 1, 1.0 if factors is None else tl.load(factors + destination))
    tl.store(notes + 4 * row + 2, as_float(destination.to(tl.int32)))


def to_fp8_rows(
    x: Tensor,
    padded: int,
    matrices: int,
    lists: PickLists | None = None,
    factors: Tensor | None = None,
) -> Fp8Rows:
    """Without `lists`, each matrix takes its share of every row of `x`.

    With them, `x` has a row for each token or each pick, and rows that no list names are unwritten.
    """
    count = len(x) if lists is None else lists.picks.shape[1]
    rows, width = (count, x.shape[1]) if lists else (count * matrices, x.shape[1] // matrices)
    out = Fp8Rows(
        x.new_empty(rows, padded, dtype=torch.uint8), x.new_empty(rows, 4, dtype=torch.float32)
    )
    block = power_of_two(padded)
    launch(
        _to_fp8_rows,
        (rows,),
        *(x, *out, *(lists or (None, None)), factors, x.stride(0), count, count // max(len(x), 1)),
        *(matrices, width, padded, block),
        num_warps=min(max(block // 1024, 2), 16),
    )
    return out
