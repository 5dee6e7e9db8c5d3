"""Shares a product's tiles out among the programs, so that all of them end together.

Programs take whole tiles in rounds. The tiles of the last two rounds are laid end to end and cut
evenly, even within a tile. A program then begins a tile's sums before its other cut work, and hands
them to the next, which ends them last. No sum changes its order, so the bits stay the same.
"""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from deepinfer_nvidia.v41.matmul import GROUP


class Product(NamedTuple):
    """Its rows are `count` for each matrix, or else those that `picks` lists."""

    count: gl.tensor
    picks: gl.tensor
    counts: gl.tensor
    matrices: gl.tensor
    tiles_n: gl.tensor
    steps: gl.tensor


class Share(NamedTuple):
    """One program's work."""

    ends: gl.tensor
    """Where each matrix's tiles end."""
    rounds: gl.tensor
    begin: gl.tensor
    end: gl.tensor
    """`begin` and `end` count the steps of the tiles that are cut."""
    jobs: gl.tensor


class Job(NamedTuple):
    matrix: gl.tensor
    tile_n: gl.tensor
    top: gl.tensor
    size: gl.tensor
    """It takes the matrix's own rows from `top` on, of `size` in all."""
    first: gl.tensor
    end: gl.tensor
    """`first` and `end` count the tile's steps."""


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def own_share(
    product: Product, M: gl.constexpr, MAX_MATRICES: gl.constexpr, CUTS: gl.constexpr = True
) -> Share:
    # Every warp holds all the matrices, so that none waits for another.
    matrices = gl.arange(0, MAX_MATRICES, gl.BlockedLayout([MAX_MATRICES // 32], [32], [4], [0]))
    if product.picks is None:
        sizes = gl.where(matrices < product.matrices, product.count, 0)
    else:
        sizes = gl.load(product.counts + matrices, matrices < product.matrices, 0)
    ends = gl.associative_scan(gl.cdiv(sizes, M), 0, _add) * product.tiles_n
    tiles, program = gl.max(ends, 0), gl.program_id(0)
    programs = gl.maximum(gl.minimum(gl.num_programs(0), tiles), 1)
    rounds = tiles // programs - 1
    steps = (tiles - rounds * programs) * product.steps
    begin, end = program * steps // programs, (program + 1) * steps // programs
    if not CUTS or tiles % programs * 8 > programs * 7:
        # Handing sums over would cost more than the few idle programs do.
        begin, end = begin - begin % product.steps, end - end % product.steps
    jobs = rounds + gl.cdiv(end, product.steps) - begin // product.steps
    return Share(ends, rounds, begin, end, gl.where(program < tiles, jobs, 0))


@gluon.jit
def find_job(number: gl.tensor, product: Product, share: Share, M: gl.constexpr) -> Job:
    tile, first, end = number * gl.num_programs(0) + gl.program_id(0), 0, product.steps
    if number >= share.rounds:
        cut = (share.end - 1) // product.steps - (number - share.rounds)
        tile = share.rounds * gl.num_programs(0) + cut
        first = gl.maximum(share.begin - cut * product.steps, 0)
        end = gl.minimum(share.end - cut * product.steps, product.steps)

    before = share.ends <= tile
    matrix = gl.sum(before.to(gl.int32), 0)
    tile -= gl.max(gl.where(before, share.ends, 0), 0)
    size = product.count if product.picks is None else gl.load(product.counts + matrix)
    band, within = tile // (GROUP * product.tiles_n) * GROUP, tile % (GROUP * product.tiles_n)
    height = gl.minimum(gl.cdiv(size, M) - band, GROUP)
    return Job(matrix, within // height, (band + within % height) * M, size, first, end)


@gluon.jit
def find_rows(product: Product, job: Job, numbers: gl.tensor) -> gl.tuple:
    """Return where these rows of a tile lie in the result, and which of them exist."""
    places = job.top + numbers
    if product.picks is None:
        rows = places * product.matrices + job.matrix
    else:
        picks = product.picks + job.matrix.to(gl.int64) * product.count
        rows = gl.load(picks + places, places < job.size, 0)
    return rows, places < job.size
