"""How a product with 4-bit weights is shared out. The choice never changes a bit."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import NamedTuple

from deepinfer_nvidia.csrc.driver import MAX_SHARED_BYTES, ROW_BYTES, Module
from deepinfer_nvidia.csrc.four_bit_weights import BLOCK_ROWS, Layout
from deepinfer_nvidia.csrc.tiling import BARRIER_BYTES, Output
from deepinfer_nvidia.kernels.launch import cdiv

MAX_WARPS, FEW_TOKENS, MIN_STAGES, MAX_STAGES = 20, 16, 3, 16
# Some experts get more than their share, and a second tile would read the weights again.
SPARE_PICKS = 16
# Two thread blocks of the first size fit a multiprocessor, and two of the second do not.
UNDER_HALF, OVER_HALF = 110 * 1024, 116 * 1024
# A deeper queue of weights only delays the small kernels that run while it fills.
LONG_STREAM_BYTES = 150 * 1024


class Shape(NamedTuple):
    layout: Layout
    output: Output
    matrices: int
    blocks: int
    steps: int
    segments: int
    rows: int
    """Of x, for all the matrices together."""
    listed: bool
    """Whether they are picks, which are listed by expert."""
    loose: bool
    """Whether they are picks that are too few for lists."""


class FewTokens(NamedTuple):
    """A tile of `four_bit_few.cu`."""

    tokens: int
    blocks: int
    depth: int
    room: int
    """The shared memory that it takes, unless two stages need more."""

    def threads(self, shape: Shape) -> int:
        return 32 * shape.segments * (2 * self.blocks + 1)

    def stages(self, shape: Shape) -> tuple[int, int]:
        """Return how many stages a segment gets, and the bytes of shared memory that are taken."""
        sums = self.threads(shape) * cdiv(self.tokens, 8) * 16 if shape.segments > 1 else 0
        whole_row, staged = (shape.steps, 0) if self.tokens == 1 else (0, self.tokens)
        fixed = BARRIER_BYTES + sums + 2 * whole_row * ROW_BYTES
        each = shape.segments * _stage_bytes(shape, staged, self.blocks, self.depth)
        stages = min(max((self.room - fixed) // each, 2), MAX_STAGES)
        return stages, max(fixed + stages * each, self.room)

    def module(self, shape: Shape) -> tuple[Module, str]:
        return _module("four_bit_few", shape.layout, shape.output, TOKENS=self.tokens)


class ManyTokens(NamedTuple):
    """A tile of `four_bit_matmul.cu`."""

    groups: int
    parts: int
    tokens: int
    depth: int = 1
    widths: int = 1

    @property
    def blocks(self) -> int:
        return 2 * self.groups * self.parts

    def registers(self, shape: Shape) -> int:
        """Return what a multiplying thread takes, or 0 if an even share of all is enough."""
        sums = self.tokens // 2 * (2 if shape.segments > 1 else 1)
        even, most = {1: (255, 0), 2: (168, 240), 3: (128, 160), 4: (96, 112)}[self.groups]
        if self.parts * (sums + 24) + 32 <= even:
            return 0
        return min(most, 232) if shape.listed else most

    def threads(self, shape: Shape) -> int:
        return 128 * self.groups + (128 if shape.listed or self.registers(shape) else 32)

    def stages(self, shape: Shape) -> tuple[int, int]:
        """Return how many stages fit in shared memory, and the bytes that are then taken."""
        rows = self.blocks * BLOCK_ROWS
        pitch = rows // (1 + shape.output.gated) * shape.output.itemsize + 16
        fixed = cdiv(512 + self.tokens * (pitch + 12) + 8 * rows, 1024) * 1024 + 8 * shape.matrices
        each = _stage_bytes(shape, self.tokens, self.blocks, self.depth)
        stages = min((MAX_SHARED_BYTES - fixed) // each, MAX_STAGES)
        return stages, fixed + stages * each

    def module(self, shape: Shape) -> tuple[Module, str]:
        return _module(
            "four_bit_matmul",
            shape.layout,
            shape.output,
            TOKENS=self.tokens,
            WIDTHS=self.widths,
            GROUPS=self.groups,
            PARTS=self.parts,
            BY_EXPERT=shape.listed,
            SEGMENTED=shape.segments > 1,
            REGISTERS=self.registers(shape),
        )


DENSE_TILINGS = (
    ManyTokens(1, 1, 32, 4),
    ManyTokens(4, 1, 32, 2),
    *(ManyTokens(groups, 1, 64, 2) for groups in (1, 2, 3)),
    ManyTokens(3, 1, 96),
    ManyTokens(2, 2, 96),
    ManyTokens(2, 1, 128),
)
# Segments take a second set of sums.
LARGEST_TILING, LARGEST_SEGMENTED_TILING = ManyTokens(2, 2, 128), ManyTokens(2, 1, 192)
EXPERT_TILINGS = (
    ManyTokens(4, 1, 32, 2, widths=2),
    ManyTokens(4, 1, 48, 2, widths=3),
    ManyTokens(4, 1, 64, widths=4),
    ManyTokens(2, 2, 128, widths=4),
)


def candidates(shape: Shape) -> list[ManyTokens]:
    largest = LARGEST_SEGMENTED_TILING if shape.segments > 1 else LARGEST_TILING
    tilings = EXPERT_TILINGS if shape.listed else (largest, *DENSE_TILINGS)
    return [tiling for tiling in tilings if tiling.stages(shape)[0] >= MIN_STAGES]


def estimate(tiling: ManyTokens, shape: Shape, processors: int) -> float:
    """Return a dense product's nanoseconds. The constants are fitted to 176 times on an H200."""
    tiles = cdiv(shape.rows, tiling.tokens) * cdiv(shape.blocks, tiling.blocks)
    waves = cdiv(tiles, processors)
    # The clock falls as more tensor cores work, and a lone group cannot hide its unpacking.
    token = 0.171 + 0.064 * tiles / waves / processors
    instruction = 7 + 12.6 / tiling.groups + token * tiling.tokens
    return tiling.blocks * (waves * shape.steps * 4 * instruction + 3.3 * tiling.tokens)


@lru_cache(maxsize=8192)
def choose_tiling(shape: Shape, processors: int) -> FewTokens | ManyTokens:
    if shape.listed:
        tilings, wanted = candidates(shape), shape.rows / shape.matrices + SPARE_PICKS
        return next((each for each in tilings if each.tokens >= wanted), tilings[-1])
    narrow = shape.segments > 1 and shape.blocks <= processors
    if shape.loose or shape.rows <= FEW_TOKENS * (2 if narrow else 1):
        return _for_few_tokens(shape, processors)
    return min(candidates(shape), key=lambda tiling: estimate(tiling, shape, processors))


def _for_few_tokens(shape: Shape, processors: int) -> FewTokens:
    """Give each multiprocessor one tile if that can hold its share, and otherwise two at a time.

    A kernel starts while others still run, wherever there is room. So a tile that is meant to be
    alone takes more than half, or else two would share a multiprocessor while another stayed idle.
    """
    tokens = 1 if shape.loose or shape.rows == 1 else 8 if shape.rows <= 8 else FEW_TOKENS
    blocks = cdiv(shape.blocks * cdiv(shape.rows, tokens), processors)
    room = OVER_HALF if shape.segments > 1 or shape.loose else LONG_STREAM_BYTES
    if blocks > (most := (MAX_WARPS // shape.segments - 1) // 2):
        blocks, room = min(cdiv(blocks, 2), most), UNDER_HALF
    tiling = FewTokens(tokens, blocks, 2, room)
    return tiling if tiling.stages(shape)[1] == room else tiling._replace(depth=1)


def _stage_bytes(shape: Shape, tokens: int, blocks: int, depth: int) -> int:
    return depth * (2 * tokens * ROW_BYTES + blocks * shape.layout.step_bytes)


@cache
def _module(name: str, layout: Layout, output: Output, **constants: int) -> tuple[Module, str]:
    """Return the compiled source, and its kernel's name."""
    constants |= {field.upper(): value for field, value in layout._asdict().items()}
    constants |= {"GATED": output.gated, "OUT_BYTES": output.itemsize}
    tokens, widths = constants["TOKENS"], constants.get("WIDTHS", 0)
    return Module(
        f"{name}.cu", constants, [tokens * (i + 1) // widths for i in range(widths)]
    ), name
