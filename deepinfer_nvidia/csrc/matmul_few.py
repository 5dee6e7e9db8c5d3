"""Launches `matmul_few.cu`."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from torch import Tensor

from deepinfer_nvidia.csrc.driver import ROW_BYTES, Module, pack, tensor_map
from deepinfer_nvidia.csrc.tiling import BARRIER_BYTES, IN_FLIGHT_BYTES, Output
from deepinfer_nvidia.kernels.launch import cdiv, multiprocessors, power_of_two

# With eight rows, `matmul.cu` is as quick. Streaming x, for up to 48 rows, was slower than that.
MAX_ROWS = 4
# The tensor cores take so many rows of x, and at most so many of the weight.
READ_ROWS, MIN_COLUMNS, MAX_COLUMNS = 8, 8, 64
STAGE_LINES, MAX_STAGES = 192, 64
# The rest is left to a block of `attention_few.cu`.
SHARED_BYTES = 177 * 1024
MAX_X_BYTES = 64 * 1024


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    """A stage holds this many runs of 64 inner values."""

    @staticmethod
    def of(rows: int, columns: int, processors: int) -> Tile:
        """A tile has whole pairs of gate and up, and a stage has a multiple of eight lines."""
        waves = cdiv(columns, MAX_COLUMNS * processors)
        width = max(2 * cdiv(columns, 2 * waves * processors), MIN_COLUMNS)
        shallowest = 4 if width % 4 else 2
        depth = next((each for each in (8, 4) if each * width <= STAGE_LINES), shallowest)
        return Tile(power_of_two(rows), width, depth)

    @property
    def stage_bytes(self) -> int:
        return self.depth * self.columns * ROW_BYTES

    def stages(self, steps: int, waves: int) -> tuple[int, int]:
        """Return how many stages a block has, and the bytes that it then takes."""
        # The tensor cores read on past the last stage, and past x.
        after = max(steps * self.depth * self.rows + READ_ROWS, MAX_COLUMNS) * ROW_BYTES
        room = (SHARED_BYTES - BARRIER_BYTES - after) // self.stage_bytes
        stages = min(room, waves * steps, MAX_STAGES)
        return stages, BARRIER_BYTES + stages * self.stage_bytes + after


def takes(rows: int, inner: int) -> bool:
    return rows <= MAX_ROWS and inner % 64 == 0 and 2 * power_of_two(rows) * inner <= MAX_X_BYTES


@cache
def module(tile: Tile, output: Output, gelu: bool) -> Module:
    constants = {name.upper(): size for name, size in tile._asdict().items()}
    constants |= {"GATED": output.gated, "GELU": gelu, "OUT_BYTES": output.itemsize}
    return Module("matmul_few.cu", constants, [READ_ROWS], leaves_room=True)


def multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, output: Output, gelu: bool
) -> None:
    """The next kernel may start before the previous one has ended."""
    (rows, inner), columns, processors = x.shape, len(weight), multiprocessors(x.device)
    tile = Tile.of(rows, columns, processors)
    tiles, steps = cdiv(columns, tile.columns), cdiv(inner, 64 * tile.depth)
    stages, shared_bytes = tile.stages(steps, cdiv(tiles, processors))
    in_flight = min(max(IN_FLIGHT_BYTES // tile.stage_bytes, 2), stages)
    sizes, box = (64, columns, inner // 64), (64, tile.columns, tile.depth)
    module(tile, output, gelu).launch(
        "linear_few",
        tensor_map(weight.data_ptr(), sizes, (inner, 64), box, fetched_bytes=ROW_BYTES),
        pack("3P7i", x, bias, out, x.stride(0), rows, columns, inner, steps, stages, in_flight),
        blocks=min(tiles, processors),
        threads=160,
        shared_bytes=shared_bytes,
    )
