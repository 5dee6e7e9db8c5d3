"""Shares a product's tiles out among the programs, so that all of them end together.

Programs take whole tiles in rounds. The tiles of the last two rounds are laid end to end and cut
evenly, even within a tile. One program then begins a tile's sums, first of all, and hands them to
the next, which ends them last of all. No sum changes its order, so the bits stay the same.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from deepinfer_nvidia.hopper.groups import rows_of
from deepinfer_nvidia.v41.matmul import GROUP


class Rows(NamedTuple):
    """The rows of the result: `count` for each matrix, or else those that `picks` lists."""

    count: gl.tensor
    picks: gl.tensor
    counts: gl.tensor


class Share(NamedTuple):
    """One program's work."""

    ends: gl.tensor
    """Where each matrix's tiles of rows end."""
    rounds: gl.tensor
    begin: gl.tensor
    end: gl.tensor
    """`begin` and `end` count the steps of the tiles that are cut."""
    jobs: gl.tensor


class Job(NamedTuple):
    matrix: gl.tensor
    tile_n: gl.tensor
    rows: gl.tensor
    mask: gl.tensor
    first: gl.tensor
    end: gl.tensor
    """`first` and `end` count the tile's steps."""


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def own_share(
    rows: Rows, MATRICES: gl.constexpr, M: gl.constexpr, TILES_N: gl.constexpr, STEPS: gl.constexpr
) -> Share:
    # Every warp holds all the matrices, so that none waits for another.
    PADDED: gl.constexpr = triton.next_power_of_2(MATRICES)
    matrices = gl.arange(0, PADDED, gl.BlockedLayout([(PADDED + 31) // 32], [32], [4], [0]))
    if rows.picks is None:
        sizes = gl.where(matrices < MATRICES, rows.count, 0)
    else:
        sizes = gl.load(rows.counts + matrices, matrices < MATRICES, 0)
    ends = gl.associative_scan(gl.cdiv(sizes, M), 0, _add)
    tiles, program = gl.max(ends, 0) * TILES_N, gl.program_id(0)
    programs = gl.maximum(gl.minimum(gl.num_programs(0), tiles), 1)
    rounds = tiles // programs - 1
    steps = (tiles - rounds * programs) * STEPS
    begin, end = program * steps // programs, (program + 1) * steps // programs
    jobs = gl.where(program < tiles, rounds + gl.cdiv(end, STEPS) - begin // STEPS, 0)
    return Share(ends, rounds, begin, end, jobs)


@gluon.jit
def find_job(
    number: gl.tensor,
    rows: Rows,
    share: Share,
    MATRICES: gl.constexpr,
    M: gl.constexpr,
    TILES_N: gl.constexpr,
    STEPS: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> Job:
    whole, cut = number < share.rounds, (share.end - 1) // STEPS - (number - share.rounds)
    tile = gl.minimum(number, share.rounds) * gl.num_programs(0)
    tile += gl.where(whole, gl.program_id(0), cut)
    first = gl.where(whole, 0, gl.maximum(share.begin - cut * STEPS, 0))
    end = gl.where(whole, STEPS, gl.minimum(share.end - cut * STEPS, STEPS))

    if rows.picks is None:
        size, each = rows.count, gl.cdiv(rows.count, M) * TILES_N
        matrix, tile = tile // each, tile % each
    else:
        before = share.ends * TILES_N <= tile
        matrix = gl.sum(before.to(gl.int32), 0)
        size = gl.load(rows.counts + matrix)
        tile -= gl.max(gl.where(before, share.ends, 0), 0) * TILES_N
    top, within = tile // (GROUP * TILES_N) * GROUP, tile % (GROUP * TILES_N)
    height = gl.minimum(gl.cdiv(size, M) - top, GROUP)
    places = (top + within % height) * M + rows_of(LAYOUT, M)
    if rows.picks is None:
        found = gl.where(places < size, places * MATRICES + matrix, 0)
    else:
        found = gl.load(rows.picks + matrix.to(gl.int64) * rows.count + places, places < size, 0)
    return Job(matrix, within // height, found, places < size, first, end)
