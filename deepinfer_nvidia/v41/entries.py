"""The packed form of window entries, global entries and index keys.

Each is filled up with zeros to a power of two of channels, and stored as words: codes, then scales.

An entry's channels form four quarters, cut into *pieces* of 8. Codes are ordered so that 16 bytes
hold the same piece of several quarters. Neighbouring threads then write neighbouring pieces to
shared memory, which avoids bank conflicts. An index key is ordered as a row of weights is.
"""

from __future__ import annotations

import triton
import triton.language as tl

from deepinfer_nvidia.kernels.launch import power_of_two
from deepinfer_nvidia.v41.numerics import as_bits
from deepinfer_nvidia.v41.packing import (
    arrange,
    bias_scales,
    bytes_of,
    e4m3_factors,
    power_factors,
    to_words,
    unpack,
)
from deepinfer_nvidia.v41.quantize import quantize


def padded_width(width: int) -> int:
    return max(power_of_two(width), 128)


@triton.constexpr_function
def window_words(channels: int) -> int:
    return channels // 4 + max(channels // 128, 4)


@triton.constexpr_function
def entry_words(channels: int) -> int:
    return channels // 8 + max(channels // 64, 4)


@triton.constexpr_function
def key_words(channels: int) -> int:
    return channels // 8 + channels // 128


@triton.jit
def _store(
    out: tl.tensor, items: tl.tensor, A: tl.constexpr, B: tl.constexpr, INNER: tl.constexpr = 1
) -> None:
    """Store items that are in the order [..., A, B, INNER] in the order [..., B, A, INNER]."""
    # The addresses are permuted, not the items. Triton 3.6 would carry their new order back into
    # the search for each run's peak, and it reduces wrongly over lanes that are not neighbours.
    index = tl.arange(0, items.numel)
    a, b = index // (B * INNER) % A, index // INNER % B
    places = index // (A * B * INNER) * (A * B * INNER) + (b * A + a) * INNER + index % INNER
    tl.store(out.to(tl.pointer_type(items.dtype)) + places, items.reshape(items.numel))


@triton.jit
def _load(rows: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return as_bits(tl.load(rows[:, None] + tl.arange(0, COUNT)[None, :], mask[:, None], 0))


@triton.jit
def store_window_entry(out: tl.tensor, x: tl.tensor) -> None:
    D: tl.constexpr = x.shape[1]
    codes, scales, _ = quantize(x, "fp8")
    _store(out, arrange(to_words(codes, 8), 8), 2, D // 32, 2)
    _store(out + D // 4, bias_scales(scales, 8).to(tl.uint8), 4, D // 128)


@triton.jit
def load_window_entries(rows: tl.tensor, mask: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Return bfloat16 [rows, D], shrunk. A row that is masked is zeros."""
    return unpack_window_entries(_load(rows, mask, D // 4), _load(rows + D // 4, mask, D // 128))


@triton.jit
def unpack_window_entries(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    N: tl.constexpr = words.shape[0]
    D: tl.constexpr = 4 * words.shape[1]
    words = words.reshape(N, 2, D // 128, 4, 2, 2)
    factors = power_factors(bytes_of(scales)).permute(0, 2, 1, 3)
    values = unpack(words, factors.reshape(N, 2, D // 128, 1, 2, 1), 8)
    return values.reshape(N, 2, D // 32, 2, 8).permute(0, 1, 3, 2, 4).reshape(N, D)


@triton.jit
def store_global_entry(out: tl.tensor, x: tl.tensor) -> None:
    D: tl.constexpr = x.shape[1]
    codes, scales, _ = quantize(x, "fp4_e4m3")
    _store(out, arrange(to_words(codes, 4), 4), 4, D // 32)
    _store(out + D // 8, scales.to(tl.uint8), 4, D // 64)


@triton.jit
def load_global_entries(rows: tl.tensor, mask: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Like `load_window_entries`."""
    return unpack_global_entries(_load(rows, mask, D // 8), _load(rows + D // 8, mask, D // 64))


@triton.jit
def unpack_global_entries(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    N: tl.constexpr = words.shape[0]
    D: tl.constexpr = 8 * words.shape[1]
    factors = e4m3_factors(bytes_of(scales)).reshape(N, D // 64, 1, 4)
    values = unpack(words.reshape(N, D // 64, 2, 4), factors, 4)
    return values.reshape(N, D // 32, 4, 8).permute(0, 2, 1, 3).reshape(N, D)


@triton.jit
def locate_keys(
    keys: tl.tensor, pages: tl.tensor, within: tl.tensor, D: tl.constexpr, PER_PAGE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A page holds all its keys' codes and then their scales, which keeps the codes aligned."""
    page = keys + pages.to(tl.int64) * (PER_PAGE * key_words(D))
    return page + within * (D // 8), page + PER_PAGE * (D // 8) + within * (D // 128)


@triton.jit
def store_index_key(out: tl.tensor, out_scales: tl.tensor, x: tl.tensor) -> None:
    D: tl.constexpr = x.shape[1]
    codes, scales, _ = quantize(x, "fp4")
    # A word takes the same pair of each of a run's four pieces.
    shifts = (8 * tl.arange(0, 4)[:, None, None] + 4 * tl.arange(0, 2)).to(tl.uint32)
    words = tl.sum(tl.sum(codes.reshape(D // 32, 4, 4, 2) << shifts, 3), 1)
    _store(out, arrange(words, 4), 4, 4)
    _store(out_scales, bias_scales(scales, 4).to(tl.uint8), 1, 1)


@triton.jit
def load_index_keys(
    rows: tl.tensor, scale_rows: tl.tensor, mask: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    """Like `load_window_entries`."""
    return unpack_index_keys(_load(rows, mask, D // 8), _load(scale_rows, mask, D // 128))


@triton.jit
def unpack_index_keys(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    N: tl.constexpr = words.shape[0]
    D: tl.constexpr = 8 * words.shape[1]
    factors = power_factors(bytes_of(scales)).reshape(N, D // 128, 1, 4)
    values = unpack(words.reshape(N, D // 128, 4, 4), factors, 4)
    return values.reshape(N, D // 128, 4, 16, 2).permute(0, 1, 3, 2, 4).reshape(N, D)
