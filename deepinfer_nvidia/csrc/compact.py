"""Launches `compact.cu`. `compact.cuh` describes the format."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from deepinfer_nvidia.csrc.driver import Module, pack

ROWS, COLUMNS = 128, 64
MODULE = Module("compact.cu", {})


class Compact(NamedTuple):
    tiles: Tensor
    """It has the matrices' shape, but is int16: a copy of floats may change the bits of a NaN."""
    scales: Tensor
    tile_bytes: Tensor


def compact(stack: Tensor) -> Compact:
    """Rewrite [matrices, rows, columns] of bfloat16 in place."""
    count, rows, columns = stack.shape
    scales = stack.new_empty(count, rows, dtype=torch.float32)
    tile_bytes = stack.new_empty(count, rows // ROWS, dtype=torch.int32)
    written = Compact(stack.view(torch.int16), scales, tile_bytes)
    weights = stack.clone()
    arguments = pack("4Pi", weights, *written, columns // COLUMNS)
    MODULE.launch("compact_weights", arguments, blocks=tile_bytes.numel(), threads=128)
    return written
