"""E4M3 codes, as uint8, to and from float32."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from deepinfer_nvidia.kernels.launch import INTERPRETED


@triton.jit
def as_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    # Ampere has no such conversion, and the interpreter's is wrong for subnormals.
    if INTERPRETED or not cuda_capability_geq(8, 9):
        bits = codes.to(tl.int32)
        return as_half(((bits & 0x80) << 8) | ((bits & 0x7F) << 7)) * 256.0
    else:
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    """Clamp to the type's range, and round to nearest, ties to even, on any chip."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    # From 2 ** 14 on, float32 counts in the subnormals' steps of 2 ** -9.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)
