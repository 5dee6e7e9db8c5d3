"""Launches `fp8_matmul.cu`, and chooses its tiling. The choice never changes a bit."""

from __future__ import annotations

import math
import statistics
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from deepinfer_core.api import Weight
from deepinfer_nvidia.csrc import fp8_weights
from deepinfer_nvidia.csrc.driver import MAX_SHARED_BYTES, ROW_BYTES, Module, pack, tensor_map
from deepinfer_nvidia.csrc.fp8_weights import BLOCK_ROWS, STEP
from deepinfer_nvidia.csrc.tiling import BARRIER_BYTES, MAX_STAGES, Output
from deepinfer_nvidia.kernels.experts import PickLists
from deepinfer_nvidia.kernels.launch import cdiv, multiprocessors
from deepinfer_nvidia.v41.fp8_rows import to_fp8_rows

NOTE_BYTES = 16
# A thread stores up to so many outputs at once.
STORED_TOGETHER = 8
# Six equally likely distances of an expert's picks from their mean, in standard deviations.
DEVIATIONS = -1.4, -0.7, -0.2, 0.2, 0.7, 1.4


class Fp8Tiling(NamedTuple):
    groups: int
    parts: int
    """Each group of four warps takes so many blocks of the weights' rows."""
    tokens: int
    depth: int = 1
    """The steps that a group has in flight."""

    @property
    def blocks(self) -> int:
        return self.groups * self.parts

    def stages(self, bits: int, matrices: int) -> tuple[int, int]:
        """Return how many stages fit in shared memory, and the bytes that are then taken."""
        fixed = BARRIER_BYTES + 2 * self.groups * self.tokens * NOTE_BYTES + 8 * matrices
        weights = self.blocks * BLOCK_ROWS * (STEP * bits // 8 + 4)
        each = self.depth * (self.tokens * ROW_BYTES + weights)
        stages = min((MAX_SHARED_BYTES - fixed) // each, MAX_STAGES)
        return stages, fixed + stages * each


TILINGS = (
    *(Fp8Tiling(1, 1, tokens, 2) for tokens in (16, 32, 64)),
    *(Fp8Tiling(2, 1, tokens, 2) for tokens in (16, 32, 48, 64)),
    *(Fp8Tiling(2, 1, tokens) for tokens in (96, 128)),
    *(Fp8Tiling(4, 1, tokens) for tokens in (16, 32, 48)),
    *(Fp8Tiling(2, 2, tokens) for tokens in (64, 80, 96, 112, 128)),
)


class Shape(NamedTuple):
    bits: int
    matrices: int
    blocks: int
    steps: int
    rows: int
    """Of x, for all the matrices together."""
    uneven: bool
    """Whether the matrices' shares of those rows are only known on the device."""


def estimate(tiling: Fp8Tiling, shape: Shape, processors: int) -> float:
    """Return nanoseconds. The constants are fitted to `deepinfer bench v41-kernels` on an H200."""
    used = shape.matrices * (-math.expm1(-shape.rows / shape.matrices) if shape.uneven else 1)
    each, half = shape.rows / used, tiling.tokens // 2
    shares = [max(each + shape.uneven * z * each**0.5, 1) for z in DEVIATIONS]
    halves = [math.ceil(share / half) for share in shares]
    down = statistics.fmean(cdiv(count, 2) for count in halves)
    waves = math.ceil(used * down * shape.blocks / tiling.blocks / processors)
    # Wide tiles set the time of one wave, and the mean tile that of many.
    widest, mean = min(max(halves), 2), statistics.fmean(halves) / down
    tokens, converts = half * (mean + (widest - mean) / waves), shape.bits == 4

    # What one step costs the multiprocessor, one of its groups, its inlet, and the memory.
    throughput = tiling.blocks * (26 + 1.23 * tokens + 56 * converts)
    latency = tiling.parts * (50 + 1.49 * tokens + 22 * converts)
    inlet = 1.15 * (8 * shape.bits * tiling.blocks + tokens)
    memory = 0.25 * used * shape.blocks * shape.bits / waves
    step: float = sum(bound**6 for bound in (throughput, latency, inlet, memory)) ** (1 / 6)
    return waves * (shape.steps * step + 1180 + 3.8 * tiling.blocks * tokens)


@lru_cache(maxsize=8192)
def choose_tiling(shape: Shape, processors: int) -> Fp8Tiling:
    return min(TILINGS, key=lambda tiling: estimate(tiling, shape, processors))


@cache
def module(tiling: Fp8Tiling, bits: int, output: Output) -> Module:
    constants = {name.upper(): value for name, value in tiling._asdict().items()}
    constants |= {"BITS": bits, "GATED": output.gated, "OUT_BYTES": output.itemsize}
    return Module("fp8_matmul.cu", constants, [tiling.tokens, tiling.tokens // 2])


class Fp8Product:
    """`v41.matmul.PackedProduct` on Hopper's FP8 tensor cores."""

    def __init__(self, weight: Weight, matrices: int = 1, limit: float | None = None) -> None:
        self._bits, self._limit = 8 if weight.format == "fp8" else 4, limit
        self._outputs = weight.data.shape[:-1].numel() // matrices // (1 if limit is None else 2)
        packed = fp8_weights.pack(weight, matrices, gated=limit is not None)
        self.tensors: tuple[Tensor, ...] = (packed,)

    def __call__(
        self,
        x: Tensor,
        *,
        dtype: torch.dtype | None = None,
        lists: PickLists | None = None,
        expected_picks: int = 0,
        factors: Tensor | None = None,
    ) -> Tensor:
        [weights], processors = self.tensors, multiprocessors(x.device)
        matrices, blocks, steps, _ = weights.shape
        codes, notes = to_fp8_rows(x, steps * STEP, matrices, lists, factors)
        rows, width = len(codes), cdiv(self._outputs, STORED_TOGETHER) * STORED_TOGETHER
        out = x.new_empty(rows, width, dtype=dtype)
        if rows:
            expected = max(expected_picks, 1) if lists else rows
            shape = Shape(self._bits, matrices, blocks, steps, expected, lists is not None)
            tiling = choose_tiling(shape, processors)
            stages, shared_bytes = tiling.stages(self._bits, matrices)
            across, tokens = blocks // tiling.blocks, tiling.tokens
            down = lists.max_tiles(tokens) if lists else matrices * cdiv(len(x), tokens)
            pointers = weights, lists.counts if lists else None, notes, out
            sizes = matrices, len(x), across, steps, width, stages
            pairs = steps * STEP // 2
            module(tiling, self._bits, Output(out.itemsize, self._limit is not None)).launch(
                "fp8_matmul",
                tensor_map(codes.data_ptr(), (pairs, rows), (pairs,), (STEP // 2, tokens // 2)),
                pack("4P6if", *pointers, *sizes, self._limit),
                blocks=min(down * across, processors),
                threads=128 * (tiling.groups + 1),
                shared_bytes=shared_bytes,
            )
        out = out[:, : self._outputs].contiguous()
        return out if lists else out.view(len(x), matrices * self._outputs)
