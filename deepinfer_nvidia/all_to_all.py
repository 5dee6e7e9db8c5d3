"""Experts over several GPUs: the portable exchange, with our kernels at either end."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepinfer_core.reference import AllToAllDispatch
from deepinfer_nvidia.kernels.experts import sum_slots
from deepinfer_nvidia.kernels.launch import await_inputs, cdiv, launch, power_of_two
from deepinfer_nvidia.v41.numerics import as_bits, as_float, narrow
from deepinfer_nvidia.v41.quantize import to_codes

MAX_BLOCK = 1024
RUN = tl.constexpr(32)


@triton.jit
def _from_fp8(
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    codes_stride: tl.tensor,
    scales_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    runs = tl.program_id(1) * (BLOCK // RUN) + tl.arange(0, BLOCK // RUN)[:, None]
    channels = runs * RUN + tl.arange(0, RUN)[None, :]
    code = tl.load(codes + row * codes_stride + channels, channels < WIDTH, 0).to(tl.uint32)
    scale = tl.load(scales + row * scales_stride + runs, runs < WIDTH // RUN, 0).to(tl.uint32)
    # From bits and whole numbers alone, which is exact on any device. `to_codes` makes no NaN.
    size = code & 0x7F
    value = tl.where(size < 8, size.to(tl.float32) * 2.0**-9, as_float((size + (120 << 3)) << 20))
    value = as_float(as_bits(value * as_float(scale << 23)) | (code & 0x80) << 24)
    tl.store(out + row * WIDTH + channels, narrow(value), channels < WIDTH)


def from_fp8(codes: Tensor, scales: Tensor) -> Tensor:
    """Return the bfloat16 values of what `to_codes` gave. Its scales are never zero."""
    rows, width = codes.shape
    out, block = (
        codes.new_empty(rows, width, dtype=torch.bfloat16),
        min(power_of_two(width), MAX_BLOCK),
    )
    arguments = codes, scales, out, codes.stride(0), scales.stride(0), width, block
    launch(_from_fp8, (rows, cdiv(width, block)), *arguments)
    return out


class TritonAllToAll(AllToAllDispatch):
    def quantize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return to_codes(x, "fp8")

    def dequantize(self, codes: Tensor, scales: Tensor) -> Tensor:
        return from_fp8(codes, scales)

    def combine(self, outputs: Tensor, shared: Tensor | None) -> Tensor:
        return sum_slots(outputs, shared)

    def combine_rows(self, rows: Tensor, places: Tensor, shared: Tensor | None) -> Tensor:
        return sum_slots(rows, shared, places)
