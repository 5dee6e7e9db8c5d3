"""FP8 and FP4 matrices, reordered once into the order in which tensor cores take them.

A warp multiplies a *slab* of 16 rows. Its thread (r, c) supplies rows r and r + 8, and of each 8
columns the pair c. A slab is stored as units of 128 words, in which each thread finds 16 bytes of
its own: [r, c, upper or lower row, 2 words]. A unit covers 32 columns of FP8, or 64 of FP4. For
each 64 columns, a word for each r holds four scales: [upper or lower row, 2 runs].
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from deepinfer_core.api import Weight
from deepinfer_nvidia.kernels.launch import FUSED, cdiv
from deepinfer_nvidia.v41.numerics import as_bits
from deepinfer_nvidia.v41.packing import arrange, bias_scales, bytes_of, power_factors, unpack

# Both sides are filled up with zeros to a multiple of every tile, so no load needs a mask.
MULTIPLE = 256


class Packed(NamedTuple):
    words: Tensor
    """[matrices, slabs, words] int32"""
    scales: Tensor
    """[matrices, slabs, words] int32"""
    bits: int
    outputs: int
    """The width of a product, or of its activation, without padding."""
    rows: int
    columns: int


def pack(weight: Weight, matrices: int, *, gated: bool) -> Packed:
    """Pack a stack, or a matrix as so many blocks of rows.

    A gated matrix gets a gate's row in each upper row of a slab, and its up row in the lower one.
    """
    bits, data, scales = 8 if weight.format == "fp8" else 4, weight.data, weight.run_scales()
    halves = 2 if gated else 1
    data, scales = (t.reshape(matrices, halves, -1, t.shape[-1]) for t in (data, scales))
    outputs = data.shape[2]
    rows, columns = (cdiv(size, MULTIPLE) * MULTIPLE for size in (outputs, scales.shape[3] * 32))

    def slabs(tensor: Tensor, width: int, *axes: int) -> Tensor:
        """Return [matrices, slab, upper or lower, r, pieces of a row, *axes]."""
        if tensor.shape[2:] != (rows, width):
            tensor = pad(tensor, (0, width - tensor.shape[3], 0, rows - outputs))
        if gated:
            return tensor.view(matrices, 2, rows // 8, 8, -1, *axes).transpose(1, 2)
        return tensor.view(matrices, rows // 16, 2, 8, -1, *axes)

    # A piece of a row is [word, pair in the word, c, bytes of a pair].
    data = slabs(data, columns * bits // 8, 2, 16 // bits, 4, bits // 4)
    data = data.permute(0, 1, 4, 3, 7, 2, 5, 6, 8).contiguous().flatten(2)
    scales = slabs(scales, columns // 32, 2).permute(0, 1, 4, 3, 2, 5).contiguous().flatten(2)
    words = data.view(torch.int32)
    _arrange_words[(words.numel() // 8192,)](words, bits, 8192, **FUSED)
    _bias_scales[(scales.numel() // 2048,)](scales, bits, 2048, **FUSED)
    return Packed(words, scales.view(torch.int32), bits, outputs, halves * rows, columns)


@triton.jit
def _arrange_words(words: tl.tensor, BITS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    words += tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(words, arrange(as_bits(tl.load(words)), BITS))


@triton.jit
def _bias_scales(scales: tl.tensor, BITS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    scales += tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(scales, bias_scales(tl.load(scales).to(tl.uint32), BITS))


@triton.jit
def unpack_tile(words: tl.tensor, scales: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Return the bfloat16 [rows, columns] of [slabs, words]. No value leaves its thread."""
    SLABS: tl.constexpr = words.shape[0]
    PIECES: tl.constexpr = scales.shape[1] // 8
    factors = power_factors(bytes_of(as_bits(scales).reshape(SLABS, PIECES, 8)))
    if BITS == 8:
        factors = factors.permute(0, 1, 4, 2, 3).reshape(SLABS, 2 * PIECES, 8, 1, 2, 1)
    else:
        factors = factors.reshape(SLABS, PIECES, 8, 1, 2, 2)
    UNITS: tl.constexpr = words.shape[1] // 128
    values = unpack(as_bits(words).reshape(SLABS, UNITS, 8, 4, 2, 2), factors, BITS)
    # From [slab, unit, r, c, upper or lower, the thread's pair, 2].
    values = values.reshape(SLABS, UNITS, 8, 4, 2, 32 // BITS, 2).permute(0, 4, 2, 1, 5, 3, 6)
    return values.reshape(SLABS * 16, PIECES * 64)
