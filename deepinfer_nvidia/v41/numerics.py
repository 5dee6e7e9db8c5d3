"""Roundings, norms and rotations for use inside kernels.

Triton's interpreter narrows and multiplies bfloat16 wrongly, so those two steps have a second form.
"""

from __future__ import annotations

import triton
import triton.language as tl

from deepinfer_nvidia.kernels.launch import INTERPRETED


@triton.jit
def as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32, bitcast=True)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def narrow(x: tl.tensor) -> tl.tensor:
    """Return float32 as bfloat16."""
    if INTERPRETED:
        bits = as_bits(x)
        x = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(tl.bfloat16)


@triton.jit
def narrow_in_pairs(x: tl.tensor) -> tl.tensor:
    """`narrow`, for values that are widened again. The compiler would take those one by one."""
    if INTERPRETED:
        return narrow(x)
    else:
        CONVERT: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;"
        return tl.inline_asm_elementwise(CONVERT, "=r,r,r", [x], tl.bfloat16, True, 2)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """Return bfloat16 as float32."""
    if INTERPRETED:
        x = as_float(x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16)
    return x.to(tl.float32)


@triton.jit
def rounded(x: tl.tensor) -> tl.tensor:
    return widen(narrow(x))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        # In float32, NumPy would give a row other bits in another place.
        a, b = widen(a).to(tl.float64), widen(b).to(tl.float64)
        return total + tl.dot(a, b, out_dtype=tl.float64).to(tl.float32)
    else:
        return tl.dot(a, b, total)


@triton.jit
def load_row(row: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """Return a bfloat16 vector as float32 [1, PADDED], filled up with zeros."""
    channels = tl.arange(0, PADDED)[None, :]
    return widen(tl.load(row + channels, channels < WIDTH, 0.0))


@triton.jit
def normalize(x: tl.tensor, gain: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The RMS norm of what `load_row` gives."""
    return rounded(x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * load_row(gain, WIDTH, x.shape[1]))


@triton.jit
def rotate(
    x: tl.tensor,
    rotary: tl.tensor,
    position: tl.tensor,
    WIDTH: tl.constexpr,
    ROPE: tl.constexpr,
    SIGN: tl.constexpr = 1,
) -> tl.tensor:
    """Turn the last ROPE of the first WIDTH channels of each row. The result is not yet rounded."""
    pairs = tl.arange(0, x.shape[1] // 2) - (WIDTH - ROPE) // 2
    turns, turned = (
        rotary + position.to(tl.int64) * ROPE + pairs,
        (pairs >= 0) & (pairs < ROPE // 2),
    )
    cos = tl.load(turns, turned, 1.0)[None, :]
    sin = tl.load(turns + ROPE // 2, turned, 0.0)[None, :] * SIGN
    u, v = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return tl.join(u * cos - v * sin, u * sin + v * cos).reshape(x.shape)
