"""RMS norm, with the residual sum before it."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from deepinfer_nvidia.kernels.launch import await_inputs_briefly, launch, power_of_two


@triton.jit
def _normalize(values: tl.tensor, gains: tl.tensor, eps: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return values * tl.rsqrt(tl.sum(values * values) / D + eps) * gains


@triton.jit
def _rms_norm(
    x: tl.tensor,
    x_gain: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    D: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, triton.next_power_of_2(D))
    mask = columns < D
    gains = tl.load(gain + columns, mask).to(tl.float32)
    if x_gain is not None:
        x_gains = tl.load(x_gain + columns, mask, 0.0).to(tl.float32)
    await_inputs_briefly()  # Only now: the gains come from memory, and no step writes them.
    values = tl.load(x + row * x_stride + columns, mask, 0.0).to(tl.float32)
    if residual is not None:
        stream = tl.load(residual + row * D + columns, mask, 0.0)
        if x_gain is not None:
            values = _normalize(values, x_gains, eps, D).to(stream.dtype).to(tl.float32)
        stream = (stream.to(tl.float32) + values * scale).to(stream.dtype)
        tl.store(residual + row * D + columns, stream, mask)
        values = stream.to(tl.float32)
    tl.store(out + row * D + columns, _normalize(values, gains, eps, D), mask)


def rms_norm(
    x: Tensor,
    gain: Tensor,
    eps: float,
    *,
    residual: Tensor | None = None,
    scale: float = 1.0,
    x_gain: Tensor | None = None,
) -> Tensor:
    """With a contiguous `residual`, first add `scale * x` to it in place, and normalise that.

    With `x_gain` too, `x` is normalised before it is added.
    """
    rows, d = x.shape
    out = x.new_empty(rows, d)
    warps = min(max(power_of_two(d) // 512, 1), 16)
    arguments = x, x_gain, residual, gain, out, x.stride(0), float(eps), float(scale), d
    launch(_rms_norm, (rows,), *arguments, num_warps=warps)
    return out
