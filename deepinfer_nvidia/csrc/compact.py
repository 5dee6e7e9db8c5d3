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
    """It has the shape and type of the matrices, though not their layout."""
    scales: Tensor
    tile_bytes: Tensor


def compact(stack: Tensor) -> Compact:
    """Rewrite [matrices, rows, columns] of bfloat16 in place."""
    count, rows, columns = stack.shape
    scales = stack.new_empty(count, rows, dtype=torch.float32)
    written = Compact(stack, scales, stack.new_empty(count, rows // ROWS, dtype=torch.int32))
    weights = stack.clone()
    arguments = pack("4Pi", weights, *written, columns // COLUMNS)
    MODULE.launch("compact_weights", arguments, blocks=written.tile_bytes.numel(), threads=128)
    return written
