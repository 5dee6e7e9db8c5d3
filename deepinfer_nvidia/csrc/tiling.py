"""How `matmul.cu` shares out a product. The choice changes its speed, and never its bits."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from deepinfer_nvidia.csrc.driver import MAX_SHARED_BYTES, ROW_BYTES
from deepinfer_nvidia.kernels.launch import cdiv

WIDTHS = 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 208, 256
# By the number of groups: the sums of a wider tile would not fit in the registers.
MAX_WIDTH = {1: 256, 2: 256, 3: 192, 4: 128}
MIN_STAGES, MAX_STAGES = 4, 32
BARRIER_BYTES = 1024
# So many of a block's weights keep the memory busy. The small kernels before a product of few rows
# would queue behind any more.
IN_FLIGHT_BYTES = 48 * 1024


class Output(NamedTuple):
    itemsize: int
    gated: bool


class Tiling(NamedTuple):
    groups: int
    """Each group of four warps takes 64 rows."""
    columns: int
    depth: int
    """A stage holds this many runs of 64 inner values."""
    cluster: int = 1
    """So many tiles above each other load their columns of the weight together."""

    def held_rows(self, rows: int) -> int:
        """Return how many rows of x a stage has room for. A TMA box has a multiple of 8."""
        return min(64 * self.groups, cdiv(rows, 8) * 8)

    def chunks(self, output: Output) -> tuple[int, int]:
        """Return the bytes of a row that leave at once, and how many such a warp can buffer."""
        row_bytes = self.columns * output.itemsize // (1 + output.gated)
        chunk = gcd(row_bytes, ROW_BYTES)
        return chunk, min(row_bytes, ROW_BYTES * (2 if self.groups <= 2 else 1)) // chunk

    def stages(self, rows: int, output: Output) -> tuple[int, int]:
        """Return how many stages fit in shared memory, and the bytes that a block then takes."""
        held = self.held_rows(rows)
        pitch = prod(self.chunks(output))
        # The tensor cores read whole groups of rows, also from the last stage.
        after = max(cdiv(held, 16) * 16 * pitch, (64 * self.groups - held) * ROW_BYTES)
        each = self.depth * (held + self.columns) * ROW_BYTES
        stages = min((MAX_SHARED_BYTES - BARRIER_BYTES - after) // each, MAX_STAGES)
        return stages, BARRIER_BYTES + stages * each + after

    def tiles(self, rows: int, columns: int) -> int:
        height = 64 * self.groups * self.cluster
        return self.cluster * cdiv(rows, height) * cdiv(columns, self.columns)

    def blocks(self, rows: int, columns: int, processors: int) -> int:
        return min(self.tiles(rows, columns), processors // self.cluster * self.cluster)


def candidates(rows: int, output: Output) -> Iterator[Tiling]:
    for groups, width, cluster in product(MAX_WIDTH, WIDTHS, (1, 2)):
        whole_boxes = width % 16 == 0 or not (cluster > 1 or output.gated)
        if width <= MAX_WIDTH[groups] and whole_boxes and 64 * (groups * cluster - 1) < rows:
            # Small stages would spend their time on barriers.
            loaded = min(rows, 64 * groups) + width
            tiling = Tiling(
                groups, width, 4 if loaded <= 88 else 2 if loaded <= 160 else 1, cluster
            )
            if tiling.stages(rows, output)[0] >= MIN_STAGES:
                yield tiling


def estimate(tiling: Tiling, rows: int, columns: int, inner: int, processors: int) -> float:
    """Return nanoseconds. The constants are fitted to `deepinfer bench tiles` on an H200.

    The rule is fixed, not tuned at start-up, because that would have to compile every candidate.
    """
    tiles, held = tiling.tiles(rows, columns), tiling.held_rows(rows)
    waves = cdiv(tiles, tiling.blocks(rows, columns, processors))
    busy = tiles / waves / processors
    # What 64 inner values cost each unit. The clock falls as more tensor cores work, and a lone
    # group leaves its tensor cores idle at each barrier.
    tensor_cores = (0.85 + 0.58 * busy) * max(tiling.groups, 1.1) * tiling.columns
    inlet = 0.75 * (held + tiling.columns)
    l2 = busy * (1.4 * held + 0.9 * tiling.columns / tiling.cluster)
    memory, latency = 4.0 * columns / waves / processors, 66
    step: float = sum(each**4 for each in (tensor_cores, inlet, l2, memory, latency)) ** (1 / 4)
    return waves * (cdiv(inner, 64) * step + 100) + 1900 * (tiling.cluster - 1)


@lru_cache(maxsize=8192)
def choose_tiling(rows: int, columns: int, inner: int, output: Output, processors: int) -> Tiling:
    return min(
        candidates(rows, output), key=lambda each: estimate(each, rows, columns, inner, processors)
    )
