"""Which tile serves which shape. In a product, `m` counts tokens and `n` rows of weights.

These follow from counts of registers, shared memory and programs on an H100, and have not been
timed: `benchmarks/v41_kernels.py --sweep` compares them with others. Only tiles that leave the
order of sums alone may depend on the batch.
"""

from __future__ import annotations

from deepinfer_nvidia.kernels.launch import Tile, cdiv, is_hopper
from deepinfer_nvidia.v41.weights import Packed

# So many warps mark a tile as one for a kernel that only Hopper has.
THREE_GROUPS = 12


def for_dense(tokens: int, weight: Packed, *, widens: bool) -> Tile:
    rows = weight.rows * len(weight.words)
    if tokens <= 16:
        return Tile(16, 64, 256, 4, 4)
    if tokens <= 32:
        return Tile(32, 64, 256, 4, 4)
    if tokens * rows <= 132 * 64 * 64 or tokens <= 64:
        return Tile(64, 64, 128, 4, 4)
    if widens or not is_hopper(weight.words.device):
        return Tile(128, 128, 64, 4, 4)
    # The smaller tile is slower, but may leave fewer multiprocessors idle in the last round.
    rounds = [cdiv(cdiv(tokens, 128) * rows // n, 132) * n for n in (128, 256)]
    if 1.15 * rounds[0] < rounds[1]:
        return Tile(128, 128, 128, THREE_GROUPS, 4)
    return Tile(128, 256, 64, THREE_GROUPS, 5)


def for_experts(picks: int, weight: Packed) -> Tile:
    each = picks / len(weight.words)
    if each <= 10:
        return Tile(16, 128, 128, 4, 4)
    if each <= 24:
        return Tile(32, 128, 128, 4, 4)
    if each <= 64:
        return Tile(64, 128, 128, 4, 3)
    if is_hopper(weight.words.device):
        return Tile(128, 256, 64, THREE_GROUPS, 5)
    return Tile(128, 128, 64, 4, 4)


def for_attention(heads: int, width: int) -> Tile:
    """`m` heads by `n` entries. This one does set the order of sums, so it ignores the batch."""
    if heads * width < 64 * 512:
        return Tile(min(max(heads, 16), 64), 32, width, 4, 2)
    return Tile(max(64 * 512 // max(width, 512), 16), 64 * 512 // max(width, 512), width, 8, 3)


def for_scores(tokens: int) -> Tile:
    """`m` tokens by `n` keys."""
    return Tile(tokens, 64 if tokens > 1 else 128, 0, 4, 4)


def for_choice(rows: int) -> tuple[int, int]:
    """Return how many ranks a program reads at once, and its warps."""
    return 4096, 8 if rows > 132 else 16


def for_streams(token_tiles: int, slices: int) -> tuple[int, int]:
    """Return how many programs share a slice's tokens, and their stages."""
    return min(token_tiles, max(1056 // slices, 1)), 1
