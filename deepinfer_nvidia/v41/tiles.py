"""Which tile serves which shape. In a product, `m` counts tokens and `n` rows of weights.

The tiles were timed on an H200 with `deepinfer bench v41-kernels`. Only those that leave
the order of sums alone may depend on the batch.
"""

from __future__ import annotations

from deepinfer_nvidia.kernels.launch import Tile, power_of_two


def for_product(tokens: int) -> Tile:
    if tokens <= 32:
        return Tile(max(power_of_two(tokens), 16), 64, 256, 4, 4)
    return Tile(64, 128, 128, 4, 3) if tokens <= 64 else Tile(128, 128, 64, 4, 4)


def for_attention(heads: int, width: int) -> Tile:
    """`m` heads by `n` entries. This one does set the order of sums, so it ignores the batch."""
    if heads * width < 64 * 512:
        return Tile(min(max(heads, 16), 64), 32, width, 4, 2)
    return Tile(max(64 * 512 // max(width, 512), 16), 64 * 512 // max(width, 512), width, 8, 3)


def for_scores(tokens: int) -> Tile:
    """`m` tokens by `n` keys."""
    return Tile(tokens, 64 if tokens > 1 else 128, 0, 4, 4)


def for_choice(length: int, least: int) -> tuple[int, int]:
    """Return how many of a row's ranks a program takes, and its warps."""
    span = max(4096 if length <= 4096 else 16384 if length <= 16384 else 32768, least)
    return span, 4 if span == 4096 else 8


def for_projection(tokens: int) -> Tile:
    """Of a hyper-connection: `m` tokens by `n` of its 64 rows."""
    if tokens <= 64:
        return Tile(16, 16, 512, 2, 3)
    return Tile(64, 32, 128, 4, 4) if tokens <= 256 else Tile(64, 64, 64, 4, 4)
