"""The three quantisers of `LayerOps.quantize`, in arithmetic that is exact on any device."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepinfer_nvidia.kernels.launch import INTERPRETED, await_inputs, cdiv, launch, power_of_two
from deepinfer_nvidia.v41.numerics import as_bits, as_float, narrow, widen

MAX_BLOCK = 2048


@triton.jit
def _nearest(x: tl.tensor, FP8: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the code and the value of the nearest E4M3 or E2M1 number."""
    MANTISSA: tl.constexpr = 3 if FP8 else 1
    LEAST_EXPONENT: tl.constexpr = (127 - 6 if FP8 else 127) << 23
    size = tl.minimum(tl.abs(x), 448.0 if FP8 else 6.0)
    exponent = tl.maximum(as_bits(size) & 0x7F800000, LEAST_EXPONENT).to(tl.uint32)
    # The last bit of this number is one step of the format, so adding it rounds to even.
    carrier = exponent + ((23 - MANTISSA) << 23)
    total, sign = size + as_float(carrier), as_bits(x) & 0x80000000
    code = as_bits(total) - carrier + ((exponent - LEAST_EXPONENT) >> (23 - MANTISSA))
    return code | sign >> (24 if FP8 else 28), as_float(as_bits(total - as_float(carrier)) | sign)


@triton.jit
def fp8_codes(x: tl.tensor) -> tl.tensor:
    """Return the nearest E4M3 numbers as bytes. The interpreter's own conversion rounds wrongly."""
    if INTERPRETED:
        return _nearest(x, True)[0].to(tl.uint8)
    else:
        return x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)


@triton.jit
def scale_codes(peak: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Return the exponent of the least power of two that scales the format up to `peak`."""
    if FP8:
        least = tl.maximum(peak, 1e-4) * (1 / 448)
    else:
        least = tl.maximum(peak, 6 * 2.0**-126) * (1 / 6)
    return (as_bits(least) + 0x7FFFFF) >> 23


@triton.jit
def quantize(x: tl.tensor, FORMAT: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the codes, the scales' codes, and the values that they stand for, of float32 rows."""
    RUN: tl.constexpr = 16 if FORMAT == "fp4_e4m3" else 32
    runs = x.reshape(x.shape[0], x.shape[1] // RUN, RUN)
    peak = tl.max(tl.abs(runs), 2)
    if FORMAT == "fp4_e4m3":
        stored, scales = _nearest(tl.div_rn(tl.maximum(peak, 6 * 2.0**-9), 6.0), True)
        scaled = tl.div_rn(runs, scales[:, :, None])
    else:
        stored = scale_codes(peak, FORMAT == "fp8")
        scales = as_float(stored << 23)
        scaled = runs * as_float((254 - stored) << 23)[:, :, None]
    codes, values = _nearest(scaled, FORMAT == "fp8")
    return codes.reshape(x.shape), stored, (values * scales[:, :, None]).reshape(x.shape)


# For two bfloat16 at once. The last bit of 16 times the leading one is a step of E4M3, so adding
# that rounds to even. No value needs clamping, since the scale covers its run's peak.
_ROUND_PAIR = tl.constexpr(
    """{
    .reg .b32 leading, up, down;
    mov.b32 up, 0x41804180;
    mov.b32 down, 0xC180C180;
    and.b32 leading, $1, 0xFF80FF80;
    max.xorsign.abs.bf16x2 leading, leading, $2;
    fma.rn.bf16x2 $0, leading, up, $1;
    fma.rn.bf16x2 $0, leading, down, $0;
    }"""
)


@triton.jit
def nearest_fp8(x: tl.tensor) -> tl.tensor:
    """The values of `quantize(x, "fp8")` for bfloat16, in a quarter of the instructions."""
    if INTERPRETED:
        return narrow(quantize(widen(x), "fp8")[2])
    else:
        runs = x.reshape(x.shape[0], x.shape[1] // 32, 32)
        peak = tl.max(tl.abs(widen(runs)), 2, keep_dims=True)
        least_normal = narrow(as_float((scale_codes(peak, True) - 6) << 23))
        arguments = [runs, least_normal]
        runs = tl.inline_asm_elementwise(_ROUND_PAIR, "=&r,r,r", arguments, x.dtype, True, 2)
        return runs.reshape(x.shape)


@triton.jit
def _to_codes(
    x: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    x_stride: tl.tensor,
    WIDTH: tl.constexpr,
    FORMAT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = widen(tl.load(x + row * x_stride + channels, channels < WIDTH, 0.0))
    codes, scales, _ = quantize(values, FORMAT)
    if FORMAT != "fp8":
        even, odd = codes.reshape(1, BLOCK // 2, 2).split()
        codes = even | odd << 4
    _store_bytes(out, row, codes, WIDTH * codes.shape[1] // BLOCK)
    _store_bytes(out_scales, row, scales, WIDTH * scales.shape[1] // BLOCK)


@triton.jit
def _store_bytes(out: tl.tensor, row: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr) -> None:
    columns = tl.program_id(1) * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
    tl.store(out + row * WIDTH + columns, values.to(tl.uint8), columns < WIDTH)


def to_codes(x: Tensor, format: str) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    codes = x.new_empty(rows, width if format == "fp8" else width // 2, dtype=torch.uint8)
    scales = codes.new_empty(rows, width // (16 if format == "fp4_e4m3" else 32))
    block = min(power_of_two(width), MAX_BLOCK)
    launch(
        _to_codes, (rows, cdiv(width, block)), x, codes, scales, x.stride(0), width, format, block
    )
    return codes, scales


@triton.jit(do_not_specialize=["count"])
def _round_to_fp8(
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    x_stride: tl.tensor,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    BLOCKS: tl.constexpr = GROUPS * PADDED // BLOCK
    rows = ((tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    first = tl.program_id(0) % BLOCKS * BLOCK
    group, channels = first // PADDED, first % PADDED + tl.arange(0, BLOCK)[None, :]
    x += rows * x_stride + group * WIDTH + channels
    values = nearest_fp8(tl.load(x, (rows < count) & (channels < WIDTH), 0.0))
    tl.store(out + (rows * GROUPS + group) * PADDED + channels, values, rows < count)


def round_to_fp8(x: Tensor, padded: int, groups: int = 1) -> Tensor:
    """Return the quantised values as bfloat16, each group of channels filled up with zeros."""
    count, width = len(x), x.shape[1] // groups
    out = x.new_empty(count, groups * padded)
    block = min(padded & -padded, MAX_BLOCK)
    rows = MAX_BLOCK // block
    launch(
        _round_to_fp8,
        (cdiv(count, rows) * out.shape[1] // block,),
        *(x, out, count, x.stride(0), groups, width, padded, rows, block),
    )
    return out
