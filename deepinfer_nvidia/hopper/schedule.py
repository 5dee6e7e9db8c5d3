"""Shares the tiles of the experts' product out among the programs, which take them in turns."""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# Programs walk this many tiles of tokens for each tile of weights, which keeps both in L2.
BAND = gl.constexpr(8)


class Product(NamedTuple):
    """Its rows are those that `picks` lists, of `count` in all."""

    count: gl.tensor
    picks: gl.tensor
    counts: gl.tensor
    matrices: gl.tensor
    tiles_n: gl.tensor
    steps: gl.tensor


class Job(NamedTuple):
    matrix: gl.tensor
    tile_n: gl.tensor
    top: gl.tensor
    size: gl.tensor
    """It takes the matrix's own rows from `top` on, of `size` in all."""


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def tile_ends(product: Product, M: gl.constexpr, MAX_MATRICES: gl.constexpr) -> gl.tensor:
    """Return where each matrix's tiles end. Every warp holds all, so none waits for another."""
    matrices = gl.arange(0, MAX_MATRICES, gl.BlockedLayout([MAX_MATRICES // 32], [32], [4], [0]))
    sizes = gl.load(product.counts + matrices, matrices < product.matrices, 0)
    return gl.associative_scan(gl.cdiv(sizes, M), 0, _add) * product.tiles_n


@gluon.jit
def find_job(tile: gl.tensor, product: Product, ends: gl.tensor, M: gl.constexpr) -> Job:
    before = ends <= tile
    matrix = gl.sum(before.to(gl.int32), 0)
    tile -= gl.max(gl.where(before, ends, 0), 0)
    size = gl.load(product.counts + matrix)
    band, within = tile // (BAND * product.tiles_n) * BAND, tile % (BAND * product.tiles_n)
    height = gl.minimum(gl.cdiv(size, M) - band, BAND)
    return Job(matrix, within // height, (band + within % height) * M, size)


@gluon.jit
def find_rows(product: Product, job: Job, numbers: gl.tensor) -> gl.tuple:
    """Return where these rows of a tile lie in the result, and which of them exist."""
    places, picks = job.top + numbers, product.picks + job.matrix.to(gl.int64) * product.count
    return gl.load(picks + places, places < job.size, 0), places < job.size
