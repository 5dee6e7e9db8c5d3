"""Which kernel and tile serve which shape, as `deepinfer bench tiles` measured on Hopper.

The rules are fixed, not tuned at start-up: that would take minutes, and might pick otherwise the
next time. Chips with less shared memory get the same tiles, with fewer stages.
"""

from __future__ import annotations

import torch
from torch import Tensor

from deepinfer_nvidia.kernels.launch import Tile, cdiv, has_small_tiles, is_hopper, power_of_two

PAGE_SIZE = 64
# float32 is for checking results, and runs without tensor cores.
FLOAT32 = Tile(32, 64, 32, warps=4, stages=2)

# A larger tile does more for each byte that it loads, so the largest is taken that still gives
# work to about three quarters of the multiprocessors.
ENOUGH_PROGRAMS = 96
STREAMING_TILES = Tile(128, 256, 64, 8, 4), Tile(128, 128, 64, 4, 6), Tile(64, 128, 128, 4, 4)
GENERAL_TILES = Tile(128, 128, 64, 8, 3), Tile(64, 64, 128, 4, 6), Tile(64, 32, 128, 4, 8)
NARROWEST_TILE = Tile(64, 16, 256, 4, 4)
# From this inner dimension on, the copy engine repays its slower start even in a narrow tile.
DEEP, DEEP_TILE = 4096, Tile(64, 32, 256, 4, 4)
ROUTER_TILE = Tile(16, 16, 1024, 2, 3)


def cublas_is_faster(rows: int, weight: Tensor, *, widens: bool) -> bool:
    """With fewer rows memory is the limit, and our kernels gain by their overlapped launch."""
    return rows > (128 if widens else 256) and len(weight) % 8 == 0 and len(weight) > 64


def for_matmul(rows: int, weight: Tensor, can_stream: bool) -> tuple[Tile, bool]:
    """Return a tile, and whether it is for the streaming kernel."""
    tile, streams = _for_matmul(rows, weight, can_stream and not has_small_tiles())
    return fitted(tile, weight.dtype), streams


def for_experts(picks: int, weights: Tensor) -> Tile:
    return fitted(_for_experts(picks, weights), weights.dtype)


def fitted(tile: Tile, dtype: torch.dtype) -> Tile:
    """Fit a product's tile to the chip."""
    return tile.fitted((tile.m + tile.n) * tile.k * dtype.itemsize)


def _for_matmul(rows: int, weight: Tensor, can_stream: bool) -> tuple[Tile, bool]:
    columns = len(weight)
    if weight.dtype == torch.float32:
        return FLOAT32, False
    if rows <= 64 and columns <= 512 and weight.shape[1] >= DEEP:
        return ROUTER_TILE, False
    if rows <= 16:
        return Tile(16, 64, 128, 4, 6) if columns >= 6144 else Tile(16, 32, 128, 4, 8), False
    for tile in STREAMING_TILES + GENERAL_TILES[1:] if can_stream else GENERAL_TILES:
        mostly_used = tile.m < 2 * max(rows, 64) and tile.n < 2 * columns
        if mostly_used and cdiv(rows, tile.m) * cdiv(columns, tile.n) >= ENOUGH_PROGRAMS:
            if tile == GENERAL_TILES[-1] and can_stream and weight.shape[1] >= DEEP:
                return DEEP_TILE, True
            return tile, tile in STREAMING_TILES
    return NARROWEST_TILE, False


def _for_experts(picks: int, weights: Tensor) -> Tile:
    if weights.dtype == torch.float32:
        return FLOAT32
    each = picks / len(weights)
    # Some experts get more than their share, and a second tile would read the weights again.
    if each <= 8:
        return Tile(16, 64, 128, 4, 4)
    if each <= 40:
        return Tile(64, 128, 64, 4, 4)
    return Tile(128, 128 if each <= 128 else 256, 64, 8, 3)


def for_attention(
    head_dim: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    decodes: int,
    splits: int,
    pages: int,
    invariant: bool,
) -> Tile:
    """`decodes` counts the programs of a batch that only decodes."""
    if dtype == torch.float32 or head_dim > 256:
        return Tile(16, PAGE_SIZE, head_dim, warps=8 if head_dim > 256 else 4, stages=1)
    lines, warps, stages = 64, 4, 5
    if head_dim > 128:  # Not timed.
        lines, stages = 16 if decodes and not invariant else 32 if has_small_tiles() else 64, 3
    elif splits > 1:
        lines, stages = 64 if invariant else 16, 1 if splits == pages else 5
    # Only on Hopper does one warp of 16 lines sum along a line as four warps of 64 do.
    elif decodes and head_dim <= 64 and (is_hopper(device) or not invariant):
        lines, warps, stages = (16, 1, 3) if invariant else (16, 2, 5)
    elif decodes > 256 and not invariant:
        lines, stages = 16, 3
    line_bytes = power_of_two(head_dim) * dtype.itemsize
    tile = Tile(lines, PAGE_SIZE, head_dim, warps, stages)
    # A page's number is loaded a stage before its keys and values, so those take every other one.
    return tile.fitted(PAGE_SIZE * line_bytes, other_bytes=lines * (line_bytes + 2 * PAGE_SIZE))
