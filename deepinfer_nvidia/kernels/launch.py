"""What all kernels share: overlapped launches, and tile sizes.

A decode step is hundreds of kernels of a few microseconds. With programmatic dependent launch,
each is already resident and waiting when the one before it ends. That came with Hopper.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Fusing a product with a sum changes its rounding. Every launch says whether it may, because
# Triton's default depends on its version and on the environment.
FUSED = {"enable_fp_fusion": True}
# What a program may take on Ada, most of Ampere and compute capability 12. Hopper allows 227 KiB.
SMALL_SHARED_BYTES = 99 * 1024


class Tile(NamedTuple):
    """A program computes m x n outputs, reading k of the inner dimension at a time."""

    m: int
    n: int
    k: int
    warps: int
    stages: int

    def fitted(self, stage_bytes: int, other_bytes: int = 0) -> Tile:
        """Return it with no more stages than the chip has room for, which changes no bit.

        With `mma.sync` one stage is in registers, and each of the others takes `stage_bytes`.
        """
        if not has_small_tiles():
            return self
        room = 1 + (SMALL_SHARED_BYTES - other_bytes) // stage_bytes
        return self._replace(stages=min(self.stages, room))


@triton.jit
def await_inputs() -> None:
    """Wait for the previous kernel, and let the next one load. Call it before any write."""
    if not INTERPRETED and cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def await_inputs_briefly() -> None:
    """The same, for a kernel that leaves memory idle.

    It lets the next one load first, so that a product can fetch its weights in the meantime.
    """
    if not INTERPRETED and cuda_capability_geq(9):
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Begin to bring these lines of 128 bytes into L2, as of weights before `await_inputs`."""
    if not INTERPRETED:
        ASK: tl.constexpr = "prefetch.global.L2 [$1];"
        tl.inline_asm_elementwise(ASK, "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def opaque(x: tl.tensor) -> tl.tensor:
    """Return `x`, at no cost. Triton will not move, repeat or overlap the work that makes it."""
    if not INTERPRETED:
        PACK: tl.constexpr = 32 // x.dtype.primitive_bitwidth
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, PACK)
    return x


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Launch a kernel that begins with `await_inputs`."""
    if all(grid):
        kernel[grid](*args, launch_pdl=architecture() >= 90, **(FUSED | options))


def architecture() -> int:
    """Return what Triton compiles for on the current device, as 89 for sm_89. 0: it interprets."""
    return 0 if INTERPRETED else _architecture_of(triton.runtime.driver.active.get_current_device())


@cache
def _architecture_of(device: int) -> int:
    return int(triton.runtime.driver.active.get_current_target().arch)


def has_small_tiles() -> bool:
    """Whether the chip multiplies with `mma.sync` alone, and has little shared memory."""
    return architecture() // 10 in (8, 12)


@cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 4  # The interpreter runs one program at a time, so any number will do.
    return torch.cuda.get_device_properties(device).multi_processor_count


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


# Triton's own versions of these two take microseconds a call, as they also serve inside kernels.
def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
