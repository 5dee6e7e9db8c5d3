"""Which kernel and tile serve which shape, as `benchmarks/tune_nvidia.py` measured on an H100.

The rules are fixed, not tuned at start-up: that would take minutes, and might pick otherwise the
next time.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from deepinfer_nvidia.kernels.launch import Tile

PAGE_SIZE = 64
# float32 is for checking results, and runs without tensor cores.
FLOAT32 = Tile(32, 64, 32, warps=4, stages=2)


def cublas_is_faster(rows: int, weight: Tensor, *, gated: bool) -> bool:
    return rows > 16 and len(weight) % 8 == 0 and not (gated and rows > 256)


def for_streaming(rows: int, weight: Tensor) -> Tile | None:
    if rows <= 128 or len(weight) < 256 or weight.dtype == torch.float32:
        return None
    tiles = -(-rows // 128) * (len(weight) // 256)
    return Tile(128, 256, 64, 8, 4) if tiles >= 128 else Tile(128, 64, 128, 4, 4)


def for_matmul(rows: int, weight: Tensor) -> Tile:
    if weight.dtype == torch.float32:
        return FLOAT32
    wide = len(weight) > 8192
    if rows <= 16:
        return Tile(16, 64, 128, 4, 4) if wide else Tile(16, 32, 256, 4, 5)
    if rows <= 128 or not wide:
        return Tile(64, 128, 64, 4, 4) if wide else Tile(64, 32, 128, 4, 5)
    return Tile(128, 128, 64, 8, 3)


def for_experts(picks: int, weights: Tensor) -> Tile:
    if weights.dtype == torch.float32:
        return FLOAT32
    each = picks / len(weights)
    if each <= 8:
        return Tile(16, 64, 128, 4, 4)
    return Tile(64, 128, 64, 4, 4) if each <= 128 else Tile(128, 128, 64, 8, 3)


class AttentionTiles(NamedTuple):
    decode: Tile
    prefill: Tile
    invariant: Tile


def attention_tiles(head_dim: int, dtype: torch.dtype) -> AttentionTiles:
    def tile(lines: int, warps: int, stages: int) -> Tile:
        return Tile(lines, PAGE_SIZE, head_dim, warps, stages)

    if dtype == torch.float32 or head_dim > 128:
        return AttentionTiles(*[tile(16, 4, 1)] * 3)
    return AttentionTiles(tile(16, 4, 3), tile(128, 8, 3), tile(64, 4, 3))
