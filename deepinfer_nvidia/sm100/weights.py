"""FP8 and FP4 matrices in whole tiles, with the scales in the order of tensor memory."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from deepinfer_core.api import Weight

# A block-scaled product takes exactly this many rows, and their scales for this many columns.
SIDE = 128
RUN = 32


class Tiled(NamedTuple):
    codes: Tensor
    """[matrices, rows, bytes], filled up with zeros to whole tiles."""
    scales: Tensor
    """[matrices, tiles down, tiles across, row % 32, row // 32, run]"""
    format: str
    inputs: int
    outputs: int
    """The width of a product. For a gated matrix, of the activation."""


def to_tiles(weight: Weight, *, matrices: int = 1, gated: bool = False) -> Tiled:
    """Take a stack, or a matrix as so many blocks of rows.

    A tile of a gated matrix gets rows of the gate, and then the same rows of the up projection.
    """
    codes, scales, halves = weight.data, weight.run_scales(), 2 if gated else 1
    runs, height = scales.shape[-1], SIDE // halves
    outputs = scales.numel() // (matrices * halves * runs)

    def whole_tiles(tensor: Tensor) -> Tensor:
        tensor = tensor.reshape(matrices, halves, outputs, runs, -1)
        if outputs % height or runs % 4:
            tensor = pad(tensor, (0, 0, 0, -runs % 4, 0, -outputs % height))
        return torch.unflatten(tensor, 2, (-1, height)).transpose(1, 2).flatten(1, 3).flatten(2)

    scales = whole_tiles(scales).unflatten(2, (-1, 4)).unflatten(1, (-1, 4, 32)).transpose(2, 4)
    format = "e4m3" if weight.format == "fp8" else "e2m1"
    return Tiled(whole_tiles(codes).contiguous(), scales.contiguous(), format, runs * RUN, outputs)
