"""INT4 and FP4 matrices, reordered once for the kernels of `four_bit.cuh`.

A *block* of 32 rows lies in one piece, *step* after step of 128 columns. A warp multiplies a *slab*
of 16 rows, and its thread (r, c) supplies columns 2c, 2c + 1, 2c + 8 and 2c + 9 of every 16, of
rows r and r + 8. Those eight codes make a word. After a slab's codes of a step come its scales: for
each *run* of columns a word with those of a thread's two rows, and one with any zero points.

The kernel only masks a code's bits, which leaves a subnormal bfloat16 or one just above. A row's
scales are moved to the top of bfloat16's range to make up for it, and the row's sum is multiplied
by a power of two at the end. None of this rounds, so a weight is its code times its scale, rounded
once. A scale that is no bfloat16 is rounded to one first.
"""

from __future__ import annotations

from functools import cache
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from deepinfer_core.api import Weight
from deepinfer_nvidia.kernels.launch import cdiv

BLOCK_ROWS, STEP = 32, 128
# A token's row must leave room for stages in shared memory.
MAX_COLUMNS = 1 << 16
# So many values are converted at once, which bounds the scratch.
CHUNK_VALUES = 1 << 26
# For each of an instruction's four operands, the places of its first code's bits, lowest first.
# Those of its second code are 16 further on.
INT4_PLACES = (0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11), (12, 13, 14, 15)
FP4_PLACES = (6, 7, 8, 15), (2, 3, 4, 11), (12, 13, 14, 21), (0, 1, 10, 9)


class Layout(NamedTuple):
    fp4: bool
    run: int
    """Runs of 16 have E4M3 scales, which are kept in a byte: five bits of exponent, and three."""
    zeros: bool

    @staticmethod
    def of(weight: Weight) -> Layout | None:
        """None: the kernel cannot take it. The rows have no say, since ranks share them out."""
        size, columns = weight.group_size, weight.shape[1]
        if weight.format not in ("int4", "e2m1") or weight.scales is None:
            return None
        if columns % 64 or columns > MAX_COLUMNS:
            return None
        run = gcd(size, STEP) if size < columns else STEP
        fp4, in_bytes = weight.format == "e2m1", weight.scales.dtype == torch.uint8
        fits = fp4 and run == 16 if in_bytes else run >= 32
        return Layout(fp4, run, weight.zeros is not None) if fits else None

    @property
    def step_bytes(self) -> int:
        """Of one block."""
        scale_bytes = 1 if self.run == 16 else 4 if self.zeros else 2
        return BLOCK_ROWS * (STEP // 2 + STEP // self.run * scale_bytes)


def pack(
    weight: Weight, layout: Layout, bias: Tensor | None, *, gated: bool
) -> tuple[Tensor, Tensor]:
    """Return [matrices, blocks, steps, bytes], and each row's factor and bias as float32."""
    (rows, columns), device = weight.shape, weight.data.device
    matrices, steps = weight.data.shape[:-2].numel(), cdiv(columns, STEP)
    # From here on the matrices are one, with the rows in this order.
    order = _row_order(rows, device, gated=gated)
    order = (order + rows * torch.arange(matrices, device=device)[:, None]).flatten()
    groups = torch.arange(0, steps * STEP, layout.run, device=device).clamp(max=columns - 1)
    groups //= weight.group_size
    assert weight.scales is not None
    data, scales = weight.data.flatten(0, -2), weight.scales.flatten(0, -2)

    packed = data.new_empty(len(order) // BLOCK_ROWS, steps, layout.step_bytes)
    notes = torch.zeros(len(order), 2, device=device, dtype=torch.float32)
    size = max(CHUNK_VALUES // (BLOCK_ROWS * steps * STEP), 1)
    chunks = packed.split(size), notes.split(size * BLOCK_ROWS), order.split(size * BLOCK_ROWS)
    for to, own_notes, some in zip(*chunks, strict=True):
        codes = pad(data[some], (0, (steps * STEP - columns) // 2))
        if layout.run == 16:
            codes, words, own_notes[:, 0] = _byte_scales(codes, scales[some][:, groups])
        else:
            zeros = None if weight.zeros is None else weight.zeros.flatten(0, -2)[some][:, groups]
            words, own_notes[:, 0] = _float_scales(scales[some][:, groups], zeros, fp4=layout.fp4)
        # From [block, slab, r, step, half or whole, word] to [block, step, slab, half, r, word].
        words = words.reshape(len(to), 2, 8, steps, 1 if layout.run == STEP else 2, -1)
        parts = _code_words(codes, fp4=layout.fp4), words.permute(0, 3, 1, 4, 2, 5)
        slabs = to.view(torch.int32).unflatten(2, (2, -1))
        torch.cat([part.flatten(3) for part in parts], 3, out=slabs)
    if weight.row_scales is not None:
        notes[:, 0] *= weight.row_scales.flatten()[order]
    if bias is not None:
        notes[:, 1] = bias.flatten()[order]
    return packed.view(matrices, -1, *packed.shape[1:]), notes.view(matrices, -1, 2)


def _row_order(rows: int, device: torch.device, *, gated: bool) -> Tensor:
    """The last row fills up the last block. A thread's rows are a gate and its up row, if gated."""
    halves = 2 if gated else 1
    each = rows // halves
    order = torch.arange(cdiv(rows, BLOCK_ROWS) * BLOCK_ROWS // halves, device=device)
    starts = each * torch.arange(halves, device=device)[:, None]
    return (order.clamp(max=each - 1).view(-1, 1, 8) + starts).flatten()


def _code_words(codes: Tensor, *, fp4: bool) -> Tensor:
    """From [rows, bytes] to [block, step, slab, half, r, c, instruction]."""
    pairs = codes.view(-1, 2, 2, 8, codes.shape[1] // 64, 2, 4, 2, 4)
    operands = pairs.permute(7, 2, 0, 4, 1, 5, 3, 8, 6).flatten(0, 1)
    words = torch.zeros(operands.shape[1:], dtype=torch.int32, device=codes.device)
    for table, operand in zip(_spread_bytes(codes.device, fp4=fp4), operands, strict=True):
        words ^= table[operand.int()]
    return words


@cache
def _spread_bytes(device: torch.device, *, fp4: bool) -> Tensor:
    """Return, for each operand and each byte of two codes, their bits in a word."""
    places = torch.tensor(FP4_PLACES if fp4 else INT4_PLACES)
    places = torch.cat([places, (places + 16) % 32], 1)
    bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
    words = (bits << places[:, None]).sum(-1)
    if fp4:
        # No one shift reaches all of the last operand. The kernel takes the XOR of two, which saves
        # a mask, and so the other bits that those bring along are cancelled here.
        words ^= words >> 8 & 0x00010001 | words << 8 & 0x04000400
        for place in (17, 9, 1):
            words ^= words >> 8 & 1 << place
    return words.int().to(device)


def _float_scales(scales: Tensor, zeros: Tensor | None, *, fp4: bool) -> tuple[Tensor, Tensor]:
    """Return the words of each pair of rows, and the rows' factors."""
    scales = scales.bfloat16().float()
    # The largest scale of a row gets the exponent 126, in two steps that each fit a float32.
    exponents = (scales.abs().amax(1).view(torch.int32) >> 23).clamp(1, 246)
    scales = scales * _power(254 - exponents)[:, None] * 2.0**126
    # Masked, FP4 has 2 ** -126 of its value. INT4 has 2 ** -133, or 2 ** -129 in the lower rows.
    shifts = torch.arange(len(scales), device=scales.device, dtype=torch.int32) // 8 % 2 * 4
    parts = [scales.bfloat16().view(torch.int16).int() & 0xFFFF]
    if zeros is not None:
        parts.append(zeros.int() << shifts[:, None])
    upper, lower = torch.stack(parts, -1).unflatten(0, (-1, 2, 8)).unbind(1)
    return upper | lower << 16, _power(exponents if fp4 else exponents + 7 - shifts)


def _byte_scales(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, float]:
    """Return the codes too. The bytes have no sign and no zero, so the codes take those over."""
    runs = codes.unflatten(1, (-1, 8)) ^ (scales >> 7)[..., None] * 0x88
    runs *= (scales & 0x7F != 0)[..., None]
    sizes = (scales & 0x7F).clamp(min=1).view(torch.float8_e4m3fn).float() * 2.0**118
    upper, lower = (sizes.view(torch.int32) >> 20 & 0xFF).unflatten(0, (-1, 2, 8)).unbind(1)
    even, odd = (upper << 4 | lower << 20).unflatten(-1, (-1, 2)).unbind(-1)
    return runs.flatten(1), even | odd << 8 | odd >> 24, 2.0**8


def _power(exponents: Tensor) -> Tensor:
    return (exponents << 23).view(torch.float32)
