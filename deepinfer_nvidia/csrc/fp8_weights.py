"""FP8 and FP4 matrices, rescaled and reordered once for `fp8_matmul.cu`.

The checkpoint has a scale for each *run* of 32 values, and Hopper's tensor cores sum a *step* of
128 with none. The scales are powers of two, so a step's runs can take the scale of its largest, and
only what then underflows E4M3 is lost. An FP4 run is exact up to 14 binades under the largest.
However the scales spread, a step loses less than 2^-14 of its norm, given that an FP4 run's scale
suits its peak. So every tensor fits, and a row's codes do not depend on what else a rank holds.

A warp multiplies a *slab* of 16 rows. Its thread (r, c) supplies run c of rows r and r + 8, and
finds them in pieces of 16 bytes. A word for each row follows: the step's scale, as a float32 whose
mantissa holds, for FP4, each run's distance in binades from the largest, in five bits.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from deepinfer_core.api import Weight
from deepinfer_nvidia.kernels.launch import cdiv

# Both sides are filled up with zeros to a multiple of every tile, so no load needs a mask.
MULTIPLE = 256
BLOCK_ROWS, STEP, RUN = 64, 128, 32
# So many values are converted at once, which bounds the scratch.
CHUNK_VALUES = 1 << 25
# FP4's largest magnitude, 6, stays within E4M3's 448 when it is moved up by so many binades.
FP4_HEADROOM = 6


def pack(weight: Weight, matrices: int, *, gated: bool) -> Tensor:
    """Return [matrices, blocks of 64 rows, steps, bytes] of a stack, or of so many runs of rows."""
    codes, scales = weight.data, weight.run_scales()
    bits, convert = (8, _convert_fp8) if weight.format == "fp8" else (4, _convert_fp4)
    steps = cdiv(scales.shape[-1] * RUN, MULTIPLE) * MULTIPLE // STEP
    codes = _blocks(codes, matrices, steps * STEP * bits // 8, gated=gated)
    scales = _blocks(scales, matrices, steps * STEP // RUN, gated=gated)

    out = codes.new_empty(len(codes), steps, 4, 16 * (STEP * bits // 8 + 4))
    size = max(CHUNK_VALUES // (BLOCK_ROWS * steps * STEP), 1)
    for to, *sources in zip(out.split(size), codes.split(size), scales.split(size), strict=True):
        # From [block, unit, t, slab, half, e, ...] to [block, step, unit, slab, half, t, e, ...].
        some_codes, some_scales = (
            each.unflatten(-1, (steps, 4, -1)).permute(0, 6, 1, 3, 4, 2, 5, 7, 8)
            for each in sources
        )
        pieces, words = convert(
            some_codes.reshape(-1, 2, 8, 4, 4 * bits), some_scales.reshape(-1, 2, 8, 4).int()
        )
        parts = pieces, words.transpose(1, 2)
        as_bytes = [part.contiguous().view(torch.uint8).flatten(1) for part in parts]
        torch.cat(as_bytes, 1, out=to.flatten(0, 2))
    return out.view(matrices, -1, steps, out[0, 0].numel())


def _blocks(tensor: Tensor, matrices: int, width: int, *, gated: bool) -> Tensor:
    """Return [block, unit, t, slab, half, e, width]: row 2t + e of a slab's upper or lower half.

    A unit of two slabs makes neighbouring outputs, of which thread t will store the t-th quarter.
    A gated matrix has its gates in the upper halves, and their up rows in the lower ones.
    """
    halves = 2 if gated else 1
    tensor = tensor.reshape(matrices, halves, -1, tensor.shape[-1])
    spare = 0, width - tensor.shape[3], 0, -tensor.shape[2] % (MULTIPLE // halves)
    if any(spare):
        tensor = pad(tensor, spare)
    if gated:
        tensor = tensor.view(matrices, 2, -1, 2, width).transpose(1, 2)
    return tensor.reshape(-1, 2, 4, 2, 2, 2, width)


def _convert_fp8(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """From [slab, half, r, run, bytes] and the runs' exponents, to pieces and the rows' words."""
    values = codes.view(torch.float8_e4m3fn).float() * _power(scales)[..., None]
    # A peak's leading bits fit under 448 = 1.75 * 2^8, or else it takes one binade more.
    peaks = values.abs().amax((3, 4)).view(torch.int32)
    exponents = (((peaks + 0x1FFFFF) >> 23) - 8).clamp(1, 253)
    codes = (values * _power(254 - exponents)[..., None, None]).to(torch.float8_e4m3fn)
    # From [slab, half, r, c, instruction, first or second word] to a piece for each instruction.
    words = codes.view(torch.int32).unflatten(-1, (4, 2))
    return words.permute(0, 4, 2, 3, 5, 1), exponents << 23


def _convert_fp4(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """A piece is a run. Of a word's eight values, the first four have their signs in the top bits
    of its bytes, and the others four bits below."""
    words = codes.view(torch.int32)
    pieces = words & 0x77777777
    top = (scales * pieces.any(-1)).amax(-1, keepdim=True)  # A run of zeros may have any scale.
    for value in range(8):
        pieces |= (words >> 4 * value + 3 & 1) << value % 4 * 8 + (7 if value < 4 else 3)
    distances = (top - scales).clamp(0, 31) << 5 * torch.arange(4, device=scales.device)
    return pieces, distances.sum(-1).int() | (top[..., 0] - FP4_HEADROOM).clamp(min=0) << 23


def _power(exponents: Tensor) -> Tensor:
    return (exponents << 23).view(torch.float32)
