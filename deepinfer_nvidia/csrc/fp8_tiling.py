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
# Those of the narrowest product. Every other has a multiple.
FEW_TOKENS = 8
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

    def portion(self, gathers: bool) -> int:
        """Return the tokens by which a tile that is not full can be narrower."""
        if self.units:
            return self.tokens
        return self.tokens // (4 if gathers and self.tokens % (4 * FEW_TOKENS) == 0 else 2)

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
    *(Fp8Tiling(2, 1, tokens, 2) for tokens in (16, 32, 64)),
    *(Fp8Tiling(2, 1, tokens) for tokens in (96, 128)),
    *(Fp8Tiling(2, 2, tokens) for tokens in (80, 96, 128)),
)


def candidates(form: Form, shape: Shape) -> list[Fp8Tiling]:
    """Return only those that round x themselves, if there are any."""
    # A tile that is mostly empty has fewer stages, which the estimate does not weigh.
    twice = 2 * shape.rows / shape.matrices
    widest = 32 if twice <= 32 else max(twice, 64)
    narrow = (each for each in TILINGS if each.tokens <= widest)
    fitting = [each for each in narrow if each.stages(form, shape)[0] >= MIN_STAGES]
    rounding = [*_rounding(shape, groups=1)[:1], *_rounding(shape, groups=2)[:1]]
    return [each for each in rounding if each.stages(form, shape)[0] >= MIN_STAGES] or fitting


def _rounding(shape: Shape, groups: int) -> list[Fp8Tiling]:
    units = shape.steps * STEP // UNIT
    fitting = (n for n in UNITS if 0 < shape.float_rows * team_size(units, n) <= 128 * groups)
    return [Fp8Tiling(groups, 1, FEW_TOKENS, 2, units=each) for each in fitting]


def estimate(tiling: Fp8Tiling, form: Form, shape: Shape, processors: int) -> float:
    """Return nanoseconds. The constants are fitted to `deepinfer bench v41-kernels` on an H200."""
    used = shape.matrices * (-math.expm1(-shape.rows / shape.matrices) if shape.uneven else 1)
    each, portion = shape.rows / used, tiling.portion(shape.uneven)
    shares = [max(each + shape.uneven * z * each**0.5, 1) for z in DEVIATIONS]
    widths = [math.ceil(share / portion) * portion for share in shares]
    down = statistics.fmean(cdiv(width, tiling.tokens) for width in widths)
    whole, last = divmod(used * down * shape.blocks / tiling.blocks / processors, 1)
    is_cut = tiling.tokens >= 80 and whole and last <= 0.5
    waves = whole + (last > 0) * (0.69 if is_cut else 1)
    # Wide tiles set the time of one wave, and the mean tile that of many.
    widest, mean = min(max(widths), tiling.tokens), statistics.fmean(widths) / down
    tokens = mean + (widest - mean) / waves

    # What one step costs the multiprocessor, one of its groups, its inlet, a gather and memory.
    converts = form.bits == 4
    loaded = tokens if shape.uneven or tiling.depth == 1 else tiling.tokens
    throughput = tiling.blocks * (16 + 1.03 * tokens + 64 * converts)
    latency = tiling.parts * (71 + 27 * converts)
    inlet = 1.09 * (8 * form.bits * tiling.blocks + loaded)
    gather = 3.15 * tokens * shape.uneven
    memory = 0.253 * used * shape.blocks * form.bits / waves
    bounds = throughput, latency, inlet, gather, memory
    step: float = sum(bound**6 for bound in bounds) ** (1 / 6)
    return waves * (shape.steps * step + 355 + 7.7 * tiling.blocks * tokens)


@lru_cache(maxsize=8192)
def choose_tiling(form: Form, shape: Shape, processors: int) -> Fp8Tiling:
    return min(candidates(form, shape), key=lambda each: estimate(each, form, shape, processors))
