"""Hyper-connections in one pass over the streams.

The first kernel takes a slice of channels: it adds the last sublayer's output, collapses the new
streams, and projects them. The second sums the slices' parts in order and finishes each token.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from deepinfer_core.api import HyperConnection, HyperConnectionSpec, Residual
from deepinfer_nvidia.kernels.launch import await_inputs, cdiv, launch, power_of_two
from deepinfer_nvidia.v41 import tiles
from deepinfer_nvidia.v41.numerics import dot, load_row, narrow, opaque, widen

SLICE = tl.constexpr(128)
TOKENS = tl.constexpr(16)


@triton.jit
def _combine(
    total: tl.tensor, streams: tl.tuple, weights: tl.tensor, mask: tl.tensor, STRIDE: tl.constexpr
) -> tl.tensor:
    """Add the weighted streams. Explicit FMAs give the same bits in every form of the kernel."""
    for j in tl.static_range(len(streams)):
        total = tl.fma(tl.load(weights + j * STRIDE, mask, 0.0), widen(streams[j]), total)
    return narrow(total)


@triton.jit(do_not_specialize=["count"])
def _mix(
    streams: tl.tensor,
    output: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    new_streams: tl.tensor,
    pre: tl.tensor,
    collapsed: tl.tensor,
    projection: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    N: tl.constexpr,
    D: tl.constexpr,
    MIXES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each of its three steps is left out if its tensors are None."""
    await_inputs()
    channels = tl.program_id(0) * SLICE + tl.arange(0, SLICE)[None, :]
    if projection is not None:
        offsets = tl.arange(0, SLICE)[:, None] + SLICE * tl.arange(0, 2 * MIXES)[None, :]
        projection += tl.program_id(0) * (N * 2 * MIXES * SLICE) + offsets
        weights: tl.tuple = ()
        for j in tl.static_range(N):
            weights += (tl.load(projection + j * (2 * MIXES * SLICE)),)

    step = tl.num_programs(1) * TOKENS
    for start in tl.range(tl.program_id(1) * TOKENS, count, step, num_stages=STAGES):
        tokens = (start + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
        real = tokens < count
        mask = real & (channels < D)
        x: tl.tuple = ()
        for j in tl.static_range(N):
            x += (tl.load(streams + (tokens * N + j) * D + channels, mask, 0.0),)
        if output is not None:
            y, old, x = widen(tl.load(output + tokens * D + channels, mask, 0.0)), x, ()
            for k in tl.static_range(N):
                added = tl.load(post + tokens * N + k, real, 0.0) * y
                x += (_combine(added, old, comb + tokens * (N * N) + k, real, N),)
                tl.store(new_streams + (tokens * N + k) * D + channels, x[k], mask)
        if pre is not None:
            single = _combine(tl.zeros(mask.shape, tl.float32), x, pre + tokens * N, real, 1)
            tl.store(collapsed + tokens * D + channels, single, mask)
        if projection is not None:
            squares = tl.zeros(mask.shape, tl.float32)
            products = tl.zeros((TOKENS, 2 * MIXES), tl.float32)
            for j in tl.static_range(N):
                squares = tl.fma(widen(x[j]), widen(x[j]), squares)
                # Else each warp that needs the operand would compute it all over again.
                products = dot(opaque(x[j]), weights[j], products)
            high, low = products.reshape(TOKENS, MIXES, 2).split()
            mixes = tl.arange(0, MIXES)[None, :]
            part = parts + (tokens * tl.num_programs(0) + tl.program_id(0)) * MIXES
            tl.store(part + mixes, high + low, real & (mixes < MIXES - 1))
            tl.store(part + (MIXES - 1), tl.sum(squares, 1, keep_dims=True), real)


@triton.jit
def _sum_parts(
    parts: tl.tensor, columns: tl.tensor, SLICES: tl.constexpr, MIXES: tl.constexpr
) -> tl.tensor:
    slices = tl.arange(0, triton.next_power_of_2(SLICES))[:, None]
    wanted = (slices < SLICES) & (columns < MIXES)[None, :]
    return tl.sum(tl.load(parts + slices * MIXES + columns[None, :], wanted, 0.0), 0)


@triton.jit
def _finish(
    parts: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    base: tl.tensor,
    scales: tl.tensor,
    pre: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    eps: tl.tensor,
    norm_eps: tl.tensor,
    N: tl.constexpr,
    D: tl.constexpr,
    MIXES: tl.constexpr,
    ITERATIONS: tl.constexpr,
) -> None:
    """Two programs a token: one normalises `x` in place while the other makes the coefficients."""
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    if tl.program_id(1) == 1:
        PADDED: tl.constexpr = triton.next_power_of_2(D)
        values, channels = load_row(x + token * D, D, PADDED), tl.arange(0, PADDED)[None, :]
        values = (
            values * tl.rsqrt(tl.sum(values * values) / D + norm_eps) * load_row(gain, D, PADDED)
        )
        tl.store(x + token * D + channels, narrow(values), channels < D)
        return

    SLICES: tl.constexpr = (D + SLICE - 1) // SLICE
    SIDE: tl.constexpr = triton.next_power_of_2(N)
    parts += token * (SLICES * MIXES)
    side, cells = tl.arange(0, SIDE), tl.arange(0, SIDE * SIDE)
    cells = 2 * N + cells // SIDE * N + cells % SIDE
    squares = tl.sum(_sum_parts(parts, MIXES - 1 + tl.arange(0, 1), SLICES, MIXES))
    norm = tl.rsqrt(squares / (N * D) + norm_eps)
    for which in tl.static_range(2):
        mixes = _sum_parts(parts, which * N + side, SLICES, MIXES) * norm * tl.load(scales + which)
        gates = tl.sigmoid(mixes + tl.load(base + which * N + side, side < N, 0.0))
        gates = 2 * gates if which else gates + eps
        tl.store((post if which else pre) + token * N + side, gates, side < N)

    logits = _sum_parts(parts, cells, SLICES, MIXES) * norm * tl.load(scales + 2)
    logits = (logits + tl.load(base + cells, cells < N * (N + 2), 0.0)).reshape(SIDE, SIDE)
    logits = tl.where(side[None, :] < N, logits, float("-inf"))
    masses = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    real = (side[:, None] < N) & (side[None, :] < N)
    shares = tl.where(real, masses / tl.sum(masses, 1, keep_dims=True) + eps, 0.0)
    shares /= tl.sum(shares, 0, keep_dims=True) + eps
    for _ in range(ITERATIONS - 1):
        shares /= tl.sum(shares, 1, keep_dims=True) + eps
        shares /= tl.sum(shares, 0, keep_dims=True) + eps
    tl.store(comb + (token * N + side[:, None]) * N + side[None, :], shares, real)


def _launch_mix(
    streams: Tensor,
    *,
    leaving: tuple[Tensor, Residual] | None = None,
    pre: Tensor | None = None,
    projection: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the streams, their collapse and the projection's parts, as far as asked for."""
    count, n, d = streams.shape
    slices, mixes = cdiv(d, SLICE.value), 0 if projection is None else projection.shape[2]
    new_streams = torch.empty_like(streams) if leaving else streams
    collapsed = streams.new_empty(0 if pre is None else count, d)
    parts = streams.new_empty(count, slices, mixes, dtype=torch.float32)
    added = (leaving[0], leaving[1].post, leaving[1].comb) if leaving else (None, None, None)
    programs, stages = tiles.for_streams(cdiv(count, TOKENS.value), slices)
    launch(
        _mix,
        (slices, programs),
        *(streams, *added, new_streams, pre, collapsed, projection, parts, count),
        *(n, d, mixes, stages),
        num_warps=8,
        enable_fp_fusion=False,
    )
    return new_streams, collapsed, parts


def collapse(streams: Tensor, weights: Tensor) -> Tensor:
    return _launch_mix(streams.contiguous(), pre=weights.contiguous())[1]


class TritonHyperConnection(HyperConnection):
    def __init__(self, spec: HyperConnectionSpec) -> None:
        self.spec = spec
        # The streams are exact in bfloat16. Two bfloat16 keep 16 bits of a float32 weight, which
        # lets tensor cores do the projection. One spare row's place takes the sum of squares.
        rows, d = len(spec.projection), len(spec.gain)
        spare = max(power_of_two(rows + 1), 16) - rows
        weights = pad(spec.projection.view(rows, -1, d), (0, -d % SLICE.value, 0, 0, 0, spare))
        high = weights.bfloat16()
        halves = torch.stack([high, (weights - high).bfloat16()], dim=1)
        # [slice, stream, row, high or low, channel]
        self._projection = (
            halves.unflatten(3, (-1, SLICE.value)).permute(3, 2, 0, 1, 4).contiguous()
        )

    def enter(self, streams: Tensor, pre: Tensor) -> tuple[Tensor, Residual]:
        return self._finish(*_launch_mix(streams, pre=pre, projection=self._projection))

    def leave(self, output: Tensor, residual: Residual) -> Tensor:
        return _launch_mix(residual.streams, leaving=(output, residual))[0]

    def cross(self, output: Tensor, residual: Residual) -> tuple[Tensor, Residual]:
        streams, leaving, projection = residual.streams, (output, residual), self._projection
        return self._finish(
            *_launch_mix(streams, leaving=leaving, pre=residual.pre, projection=projection)
        )

    def _finish(self, streams: Tensor, x: Tensor, parts: Tensor) -> tuple[Tensor, Residual]:
        spec, (count, n, d) = self.spec, streams.shape
        made = parts.new_empty(count, n), parts.new_empty(count, n), parts.new_empty(count, n, n)
        launch(
            _finish,
            (count, 2),
            *(parts, x, spec.gain, spec.base, spec.scales, *made, spec.eps, spec.norm_eps),
            *(n, d, parts.shape[2], spec.iterations),
        )
        return x, Residual(streams, *made)
