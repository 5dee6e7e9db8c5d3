"""Products with packed weights, for chips without Hopper's: dense, block-diagonal, and by expert.

Every quantised value is exact in bfloat16, so the weights are widened to that in registers. The
product is formed transposed, because tensor cores take their left operand from there, and let the
right one be as narrow as 16 tokens.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepinfer_core.api import Weight
from deepinfer_nvidia.kernels.experts import PickLists, find_picks
from deepinfer_nvidia.kernels.launch import await_inputs, cdiv, launch, opaque
from deepinfer_nvidia.kernels.matmul import limited, store_rows
from deepinfer_nvidia.v41 import tiles
from deepinfer_nvidia.v41.numerics import dot, narrow, widen
from deepinfer_nvidia.v41.packing import GROW
from deepinfer_nvidia.v41.quantize import round_to_fp8
from deepinfer_nvidia.v41.weights import pack, unpack_tile

# Programs walk this many tiles of tokens for each tile of weights, which keeps both in L2.
GROUP = tl.constexpr(8)


@triton.jit
def find_tile(
    picks: tl.tensor,
    counts: tl.tensor,
    count: tl.tensor,
    tiles_m: tl.tensor,
    MATRICES: tl.constexpr,
    TILES_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's matrix, its tile of the weights, its rows of the result, and a mask.

    With picks there are spare programs, whose matrix is MATRICES or more.
    """
    PER_GROUP: tl.constexpr = GROUP * TILES_N
    first, within = tl.program_id(0) // PER_GROUP * GROUP, tl.program_id(0) % PER_GROUP
    height = tl.minimum(tiles_m - first, GROUP)
    tile_m, tile_n = first + within % height, within // height
    if picks is None:
        matrix, tokens = tl.program_id(1), tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
        rows, mask = tokens * MATRICES + matrix, tokens < count
    else:
        matrix, rows, mask = find_picks(picks, counts, count, tile_m, MATRICES, BLOCK_M)
    return matrix, tile_n, rows, mask


@triton.jit
def _activate(
    products: tl.tensor, factors: tl.tensor, rows: tl.tensor, LIMIT: tl.constexpr
) -> tl.tensor:
    """From bfloat16 [tokens, rows of a gated matrix] to half as many activations."""
    TOKENS: tl.constexpr = products.shape[0]
    ROWS: tl.constexpr = products.shape[1]
    halves = widen(products).reshape(TOKENS, ROWS // 16, 2, 8).permute(0, 1, 3, 2)
    gate, up = halves.reshape(TOKENS, ROWS // 2, 2).split()
    gate, up = limited(gate, up, LIMIT)
    activation = gate * tl.sigmoid(gate) * up
    if factors is not None:
        activation *= tl.load(factors + rows)[:, None]
    return narrow(activation)


@triton.jit(do_not_specialize=["count", "tiles_m"])
def _packed_matmul(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    factors: tl.tensor,
    picks: tl.tensor,
    counts: tl.tensor,
    count: tl.tensor,
    tiles_m: tl.tensor,
    PICKS_PER_ROW: tl.constexpr,
    LIMIT: tl.constexpr,
    MATRICES: tl.constexpr,
    BITS: tl.constexpr,
    WIDTH: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    await_inputs()
    matrix, tile_n, rows, mask = find_tile(
        picks, counts, count, tiles_m, MATRICES, N // BLOCK_N, BLOCK_M
    )
    if picks is not None and matrix >= MATRICES:
        return

    slabs = (matrix.to(tl.int64) * N + tile_n * BLOCK_N) // 16 + tl.arange(0, BLOCK_N // 16)
    words += slabs[:, None] * (K * BITS // 2) + tl.arange(0, BLOCK_K * BITS // 2)[None, :]
    scales += slabs[:, None] * (K // 8) + tl.arange(0, BLOCK_K // 8)[None, :]
    x += (rows // PICKS_PER_ROW).to(tl.int64)[None, :] * K + tl.arange(0, BLOCK_K)[:, None]
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(K // BLOCK_K):
        weights = unpack_tile(
            tl.load(words + step * (BLOCK_K * BITS // 2)),
            tl.load(scales + step * (BLOCK_K // 8)),
            BITS,
        )
        # The product has to end here. Left to run on, Triton 3.6 lets the next step's unpacking
        # overwrite the registers that it reads. Another program fills the gap.
        total = opaque(dot(weights, tl.load(x + step * BLOCK_K, mask[None, :], 0.0), total))

    values = total.T * GROW
    if out.dtype.element_ty == tl.bfloat16:
        values = narrow(values)
    if LIMIT is not None:
        values = _activate(values, factors, rows, LIMIT)
    store_rows(out + rows.to(tl.int64) * WIDTH, mask, values, tile_n, WIDTH)


class PackedProduct:
    """A product with a stack of `matrices`, or with one whose rows make so many.

    A `limit` marks a gated matrix, whose result is the activation.
    """

    def __init__(self, weight: Weight, matrices: int = 1, limit: float | None = None) -> None:
        self._weight, self._limit = pack(weight, matrices, gated=limit is not None), limit
        self.tensors: tuple[Tensor, ...] = self._weight.words, self._weight.scales

    def __call__(
        self,
        x: Tensor,
        *,
        dtype: torch.dtype | None = None,
        lists: PickLists | None = None,
        expected_picks: int = 0,
        factors: Tensor | None = None,
    ) -> Tensor:
        """Quantise `x`, and multiply it. An activation is multiplied by its pick's `factors`.

        Without `lists`, each matrix takes its share of every row of `x`. With them, the result has
        a row for each pick, and `x` one for each token or each pick.
        """
        weight, matrices = self._weight, len(self._weight.words)
        count, groups = (lists.picks.shape[1], 1) if lists else (len(x), matrices)
        x = round_to_fp8(x, weight.columns, groups)
        out = x.new_empty(count, groups * weight.outputs, dtype=dtype)
        tile = tiles.for_product(cdiv(expected_picks, matrices) if lists else count)
        tiles_m = lists.max_tiles(tile.m) if lists else cdiv(count, tile.m)
        launch(
            _packed_matmul,
            (tiles_m * (weight.rows // tile.n), groups),
            *(x, *self.tensors, out, factors, *(lists or (None, None)), count, tiles_m),
            *(count // max(len(x), 1), self._limit, matrices, weight.bits, weight.outputs),
            *(weight.rows, weight.columns, tile.m, tile.n, tile.k),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return out
