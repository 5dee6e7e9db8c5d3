"""Copies by kernels, whose source may lie in the host's page-locked memory."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepinfer_nvidia.kernels.launch import FUSED, cdiv

# A read across the link takes microseconds, so a single row needs some 200 KB in flight to fill it.
BLOCK, PROGRAMS_PER_ROW = 16_384, 32


@triton.jit(do_not_specialize_on_alignment=["wanted"])
def _gather_rows(
    out: tl.tensor, source: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(1).to(tl.int64)
    if tl.load(wanted + row) == 0:
        return
    for block in range(tl.program_id(0), tl.cdiv(WIDTH, BLOCK), tl.num_programs(0)):
        columns = block * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(source + row * WIDTH + columns, columns < WIDTH)
        tl.store(out + row * WIDTH + columns, values, columns < WIDTH)


def gather_rows(out: Tensor, source: Tensor, wanted: Tensor) -> None:
    """It is no dependent launch, so a product that follows cannot read its weights too early."""
    rows, width = source.shape
    grid = min(cdiv(width, BLOCK), PROGRAMS_PER_ROW), rows
    _gather_rows[grid](out, source, wanted, width, BLOCK, num_warps=8, **FUSED)


@triton.jit(do_not_specialize=["size"])
def _copy_bytes(out: tl.tensor, source: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * BLOCK
    places = start + tl.arange(0, BLOCK)
    if start + BLOCK <= size:  # A mask of any length would have it read a byte at a time.
        tl.store(out + places, tl.load(source + places))
    else:
        tl.store(out + places, tl.load(source + places, places < size), places < size)


def copy_bytes(out: Tensor, source: Tensor) -> None:
    """Both are contiguous."""
    if size := source.nbytes:
        flat = (each.view(-1).view(torch.uint8) for each in (out, source))
        _copy_bytes[(cdiv(size, 4096),)](*flat, size, 4096, num_warps=8, **FUSED)
