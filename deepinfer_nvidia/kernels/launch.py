"""What all kernels share: overlapped launches, and tile sizes.

A decode step is hundreds of kernels of a few microseconds. With programmatic dependent launch,
each is already resident and waiting when the one before it ends.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Fusing a product with a sum changes its rounding. Every launch says whether it may, because
# Triton's default depends on its version and on the environment.
FUSED = {"enable_fp_fusion": True}


class Tile(NamedTuple):
    """A program computes m x n outputs, reading k of the inner dimension at a time."""

    m: int
    n: int
    k: int
    warps: int
    stages: int


@triton.jit
def await_inputs() -> None:
    """Wait for the previous kernel, and let the next one load. Call it before any write."""
    if not INTERPRETED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def await_inputs_briefly() -> None:
    """The same, for a kernel that leaves memory idle.

    It lets the next one load first, so that a product can fetch its weights in the meantime.
    """
    if not INTERPRETED:
        gdc_launch_dependents()
        gdc_wait()


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Launch a kernel that begins with `await_inputs`."""
    if all(grid):
        kernel[grid](*args, launch_pdl=True, **(FUSED | options))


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
