"""How `fp8_matmul.cu` shares out a product. The choice changes its speed, and never its bits."""

from __future__ import annotations

import math
import statistics
from functools import lru_cache
from typing import NamedTuple

from deepinfer_nvidia.csrc.driver import MAX_SHARED_BYTES, ROW_BYTES
from deepinfer_nvidia.csrc.fp8_rows import UNIT, team_size
from deepinfer_nvidia.csrc.fp8_weights import BLOCK_ROWS, STEP
from deepinfer_nvidia.csrc.tiling import BARRIER_BYTES, MAX_STAGES
from deepinfer_nvidia.kernels.launch import cdiv

MIN_STAGES = 3
# A product rounds x itself if that has at most so many rows, and each thread so many units of them.
MAX_FLOAT_ROWS, UNITS = 16, (2, 4, 8)
# Six equally likely distances of an expert's picks from their mean, in standard deviations.
DEVIATIONS = -1.4, -0.7, -0.2, 0.2, 0.7, 1.4


class Form(NamedTuple):
    """What a product's kernel depends on, apart from its tiling."""

    bits: int
    by_runs: bool
    step_scales: bool
    row_scales: bool = False
    biased: bool = False
    gated: int = 0
    """1 for SwiGLU, and 2 for another activation."""
    out_bytes: int = 2


class Shape(NamedTuple):
    matrices: int
    blocks: int
    steps: int
    rows: int
    """Of x, for all the matrices together."""
    uneven: bool
    """Whether the matrices' shares of those rows are only known on the device."""
    float_rows: int = 0
    """Of a bfloat16 x, if each matrix takes at most eight and the product may round them itself."""


class Fp8Tiling(NamedTuple):
    groups: int
    parts: int
    """Each group of four warps takes so many blocks of the weights' rows."""
    tokens: int
    depth: int = 1
    """The steps that a group has in flight."""
    units: int = 0
    """What a thread rounds of x. 0: another kernel has."""

    @property
    def blocks(self) -> int:
        return self.groups * self.parts

    def stages(self, form: Form, shape: Shape) -> tuple[int, int]:
        """Return how many stages fit in shared memory, and the bytes that are then taken."""
        rows = self.blocks * BLOCK_ROWS
        outputs = self.tokens * (rows * form.out_bytes // (2 if form.gated else 1) + 28) + 8 * rows
        fixed = BARRIER_BYTES + outputs + 8 * shape.matrices
        each = rows * (STEP * form.bits // 8 + 4 * form.step_scales)
        if self.units:
            fixed += (shape.float_rows | 1) * shape.steps * STEP + ROW_BYTES
        else:
            each += self.tokens * ROW_BYTES
        stages = min((MAX_SHARED_BYTES - fixed) // (self.depth * each), MAX_STAGES)
        return stages, fixed + stages * self.depth * each


TILINGS = (
    *(Fp8Tiling(1, 1, tokens, 2) for tokens in (16, 32, 64)),
    *(Fp8Tiling(2, 1, tokens, 2) for tokens in (16, 32, 48, 64)),
    *(Fp8Tiling(2, 1, tokens) for tokens in (96, 128)),
    *(Fp8Tiling(4, 1, tokens) for tokens in (16, 32, 48)),
    *(Fp8Tiling(2, 2, tokens) for tokens in (64, 80, 96, 112, 128)),
)


def candidates(form: Form, shape: Shape) -> list[Fp8Tiling]:
    """Return only those that round x themselves, if there are any."""
    fitting = [each for each in TILINGS if each.stages(form, shape)[0] >= MIN_STAGES]
    rounding = [*_rounding(shape, groups=1)[:1], *_rounding(shape, groups=2)[:1]]
    return [each for each in rounding if each.stages(form, shape)[0] >= MIN_STAGES] or fitting


def _rounding(shape: Shape, groups: int) -> list[Fp8Tiling]:
    units = shape.steps * STEP // UNIT
    fitting = (n for n in UNITS if 0 < shape.float_rows * team_size(units, n) <= 128 * groups)
    return [Fp8Tiling(groups, 1, 8, 2, units=each) for each in fitting]


def estimate(tiling: Fp8Tiling, form: Form, shape: Shape, processors: int) -> float:
    """Return nanoseconds. The constants are fitted to `deepinfer bench v41-kernels` on an H200."""
    used = shape.matrices * (-math.expm1(-shape.rows / shape.matrices) if shape.uneven else 1)
    each, half = shape.rows / used, tiling.tokens // 2
    shares = [max(each + shape.uneven * z * each**0.5, 1) for z in DEVIATIONS]
    halves = [math.ceil(share / half) for share in shares]
    down = statistics.fmean(cdiv(count, 2) for count in halves)
    waves = math.ceil(used * down * shape.blocks / tiling.blocks / processors)
    # Wide tiles set the time of one wave, and the mean tile that of many.
    widest, mean = min(max(halves), 2), statistics.fmean(halves) / down
    tokens, converts = half * (mean + (widest - mean) / waves), form.bits == 4

    # What one step costs the multiprocessor, one of its groups, its inlet, and the memory.
    throughput = tiling.blocks * (26 + 1.23 * tokens + 56 * converts)
    latency = tiling.parts * (50 + 1.49 * tokens + 22 * converts)
    inlet = 1.15 * (8 * form.bits * tiling.blocks + tokens)
    memory = 0.25 * used * shape.blocks * form.bits / waves
    step: float = sum(bound**6 for bound in (throughput, latency, inlet, memory)) ** (1 / 6)
    return waves * (shape.steps * step + 600 + 1.5 * tiling.blocks * tokens)


@lru_cache(maxsize=8192)
def choose_tiling(form: Form, shape: Shape, processors: int) -> Fp8Tiling:
    return min(candidates(form, shape), key=lambda each: estimate(each, form, shape, processors))
