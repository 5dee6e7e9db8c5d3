"""How codes lie in 32-bit words, so that a few integer operations turn them into bfloat16.

A code's sign, exponent and mantissa, dropped into those fields of a bfloat16, read as its value
times 2 ** -126 (E2M1) or 2 ** -120 (E4M3), subnormal codes included. A word's two halves are
treated alike, and give two neighbouring channels at once. One product then applies the scale and
undoes most of that power of two. The rest, `SHRINK`, leaves room for scales up to 2 ** 33, and
kernels undo it in float32.
"""

from __future__ import annotations

import triton
import triton.language as tl

from deepinfer_nvidia.kernels.launch import INTERPRETED
from deepinfer_nvidia.v41.numerics import as_bits, as_float

SHRINK = tl.constexpr(32)
GROW = tl.constexpr(2.0**32)
"""What unpacked values must be multiplied by."""


@triton.jit
def _pair(word: tl.tensor, index: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    MASK: tl.constexpr = (1 << BITS) - 1
    codes = word >> 2 * BITS * index
    return codes & MASK | ((codes >> BITS) & MASK) << 16


@triton.jit
def arrange(word: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Move the bits of codes that lie in order, lowest first, to where `unpack` finds them."""
    a, b = _pair(word, 0, BITS), _pair(word, 1, BITS)
    if BITS == 8:
        first = (a & 0x7F007F) << 4 | (a & 0x800080) << 8
        word = first | b & 0xF000F | (b & 0x700070) << 8 | (b & 0x800080) << 4
    else:
        c, d = _pair(word, 2, BITS), _pair(word, 3, BITS)
        SIZE: tl.constexpr = 0x70007
        SIGN: tl.constexpr = 0x80008
        sizes = (a & SIZE) << 6 | (b & SIZE) << 3 | c & SIZE | (d & SIZE) << 9
        word = sizes | (a & SIGN) << 12 | (b & SIGN) << 9 | (c & SIGN) << 10 | (d & SIGN) << 11
    return word


@triton.jit
def to_words(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Return the words that hold all of `codes` in order, lowest first."""
    COUNT: tl.constexpr = 32 // BITS
    shifts = (BITS * tl.arange(0, COUNT)).to(tl.uint32)
    return tl.sum(codes.reshape(codes.numel // COUNT, COUNT) << shifts[None, :], 1)


@triton.jit
def bias_scales(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Return the byte that is stored for an E8M0 scale: the exponent of `unpack`'s factor."""
    return tl.minimum(codes + ((120 if BITS == 8 else 126) - SHRINK), 255).to(tl.uint32)


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Multiply words as pairs of bfloat16."""
    if INTERPRETED:
        # Every product here is exact, or too small to matter.
        low = as_bits(as_float(a << 16) * as_float(b << 16)) >> 16
        return low | as_bits(as_float(a & 0xFFFF0000) * as_float(b & 0xFFFF0000)) & 0xFFFF0000
    else:
        return tl.inline_asm_elementwise(
            "mul.rn.bf16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.uint32, is_pure=True, pack=1
        )


@triton.jit
def power_factors(stored: tl.tensor) -> tl.tensor:
    """Return `unpack`'s factors for bytes that `bias_scales` made."""
    return stored * 0x00800080


@triton.jit
def e4m3_factors(codes: tl.tensor) -> tl.tensor:
    """Return `unpack`'s factors for E4M3 scales of E2M1 codes."""
    # No single bfloat16 is large enough for this step.
    half = codes * 0 + (127 + (120 + 126 - SHRINK) // 2) * 0x00800080
    return _multiply(_multiply(codes * 0x00100010, half), half)


@triton.jit
def bytes_of(words: tl.tensor) -> tl.tensor:
    """Return [..., 2, 2]: the four bytes, lowest first."""
    even, odd = tl.join(words & 255, (words >> 16) & 255), tl.join((words >> 8) & 255, words >> 24)
    return tl.join(even, odd)


@triton.jit
def _values(pairs: tl.tensor) -> tl.tensor:
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)


@triton.jit
def unpack(words: tl.tensor, factors: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Return each word's values in bfloat16, in order along three new axes of 2, or two for FP8."""
    if BITS == 8:
        a = _multiply(words & 0x87F087F0, factors)
        b = _multiply((words << 4) & 0x80F080F0 | (words >> 4) & 0x07000700, factors)
        return _values(tl.join(a, b))
    else:
        FIELDS: tl.constexpr = 0x81C081C0
        a = _multiply(words & FIELDS, factors)
        b = _multiply((words << 3) & FIELDS, factors)
        # One integer product makes two shifts: the sign's by 2, and the size's by 6.
        c = _multiply(((words & 0x20072007) * 68) & FIELDS, factors)
        d = _multiply((words >> 3) & 0x01C001C0 | (words << 1) & 0x80008000, factors)
        return _values(tl.join(tl.join(a, c), tl.join(b, d)))
