"""Our tensors in the forms that the libraries take.

E8M0 scales are packed along a row: four to an int32 on NVIDIA, two to an int16 on Ascend. The
libraries always do that packing, so nothing here depends on the chip.
"""

from __future__ import annotations

from importlib import import_module
from typing import Literal

import torch
from torch import Tensor

from deepinfer_core.api import Weight

RUN = 32
RECIPE = (1, 1, RUN)
"""How many rows of each operand, and how many columns, share a scale."""
WIDTH_STEP = 128
"""Of a quantised row, on both chips."""

Pair = tuple[Tensor, Tensor]
"""Codes and packed scales. FP8 codes are E4M3, and FP4 codes int8."""


def aligned(x: Tensor) -> Tensor:
    """Return `x`, or a copy, with each row starting where the widest vector load can."""
    if all(step % 16 == 0 for step in (x.storage_offset(), *x.stride()[:-1])):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def cast(x: Tensor, format: Literal["fp8", "fp4"], *, by_column: bool = False) -> Pair:
    """`LayerOps.quantize`. A dense product wants the scales stored `by_column`."""
    pair: Pair = import_module("tile_kernels").quant.per_token_cast(
        aligned(x),
        "e4m3" if format == "fp8" else "e2m1",
        RUN,
        use_tma_aligned_col_major_sf=by_column,
        round_sf=True,
        use_packed_ue8m0=True,
    )
    return pair


def cast_to_bytes(x: Tensor, format: Literal["fp8", "fp4"]) -> tuple[Tensor, Tensor]:
    codes, scales = cast(x, format)
    return codes.view(torch.uint8), scales.view(torch.uint8)


def norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    out: Tensor = import_module("tile_kernels").quant.norm_forward(aligned(x), gain, eps)[0]
    return out


def shape_of(weight: Weight) -> tuple[int, int]:
    """Return the rows and the columns of one matrix."""
    rows, stored = weight.data.shape[-2:]
    return rows, stored * 2 if weight.format == "fp4" else stored


def weight_pair(weight: Weight) -> Pair:
    """Return a quantised matrix, or a stack of them, with a scale for each run of each row."""
    rows, columns = shape_of(weight)
    powers = (weight.run_scales().int() << 23).view(torch.float32)
    groups = len(powers) if powers.dim() == 3 else None
    scales = import_module("deep_gemm").transform_sf_into_required_layout(
        powers, rows, columns, RECIPE, groups, False
    )
    return weight.data.view(torch.float8_e4m3fn if weight.format == "fp8" else torch.int8), scales
