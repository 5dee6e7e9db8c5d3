"""Experts over several GPUs: the portable exchange, with our kernels at either end."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepinfer_core.api import Layer
from deepinfer_core.reference import AllToAllDispatch
from deepinfer_nvidia.kernels.experts import sum_slots
from deepinfer_nvidia.kernels.launch import await_inputs, cdiv, launch, power_of_two
from deepinfer_nvidia.v41.numerics import as_bits, as_float, narrow
from deepinfer_nvidia.v41.quantize import to_codes

MAX_BLOCK, PICKS_AT_ONCE, WORDS_AT_ONCE = 1024, 256, 512
RUN = tl.constexpr(32)


@triton.jit
def _from_fp8(
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    codes_stride: tl.tensor,
    scales_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    runs = tl.program_id(1) * (BLOCK // RUN) + tl.arange(0, BLOCK // RUN)[:, None]
    channels = runs * RUN + tl.arange(0, RUN)[None, :]
    code = tl.load(codes + row * codes_stride + channels, channels < WIDTH, 0).to(tl.uint32)
    scale = tl.load(scales + row * scales_stride + runs, runs < WIDTH // RUN, 0).to(tl.uint32)
    # From bits and whole numbers alone, which is exact on any device. `to_codes` makes no NaN.
    size = code & 0x7F
    value = tl.where(size < 8, size.to(tl.float32) * 2.0**-9, as_float((size + (120 << 3)) << 20))
    value = as_float(as_bits(value * as_float(scale << 23)) | (code & 0x80) << 24)
    tl.store(out + row * WIDTH + channels, narrow(value), channels < WIDTH)


def from_fp8(codes: Tensor, scales: Tensor) -> Tensor:
    """Return the bfloat16 values of what `to_codes` gave. Its scales are never zero."""
    rows, width = codes.shape
    out, block = (
        codes.new_empty(rows, width, dtype=torch.bfloat16),
        min(power_of_two(width), MAX_BLOCK),
    )
    arguments = codes, scales, out, codes.stride(0), scales.stride(0), width, block
    launch(_from_fp8, (rows, cdiv(width, block)), *arguments)
    return out


@triton.jit(do_not_specialize=["count"])
def _invert(order: tl.tensor, places: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    await_inputs()
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(places + tl.load(order + index, index < count, 0), index, index < count)


@triton.jit
def _spread(
    words: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    WORDS: tl.constexpr,
    OUT_WORDS: tl.constexpr,
    PICKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Read a token's row once, and write it for each pick, which takes the last two words."""
    await_inputs()
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(words + token * WORDS + columns, columns < WORDS, 0)
    for index in tl.static_range(PICKS):
        pick = token * PICKS + index
        slot, weight = tl.load(slots + pick), tl.load(weights + pick).to(tl.int32, bitcast=True)
        row = tl.where(columns == OUT_WORDS - 2, slot, row)
        row = tl.where(columns == OUT_WORDS - 1, weight, row)
        tl.store(out + tl.load(places + pick) * OUT_WORDS + columns, row, columns < OUT_WORDS)


@triton.jit(do_not_specialize=["count", "first", "end"])
def _own_picks(
    words: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    WORDS: tl.constexpr,
    PICKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    words += (index // PICKS + 1) * WORDS - PICKS + index % PICKS
    slots = tl.load(words - PICKS, index < count)
    mine = (slots >= first) & (slots < end)
    tl.store(ids + index, tl.where(mine, slots - first, -1), index < count)
    tl.store(weights + index, as_float(tl.load(words, index < count)), index < count)


class TritonAllToAll(AllToAllDispatch):
    def quantize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return to_codes(x, "fp8")

    def dequantize(self, codes: Tensor, scales: Tensor) -> Tensor:
        return from_fp8(codes, scales)

    def pack_sorted(
        self, x: Tensor, slots: Tensor, weights: Tensor, order: Tensor, encode: Layer | None
    ) -> tuple[Tensor, Tensor]:
        (tokens, k), (parts, room) = slots.shape, self.parts(x, 1, encode)
        places, width = torch.empty_like(order), sum(part.shape[1] for part in parts) + room
        rows = parts[0].new_empty(tokens * k, width)
        if len(parts) > 1 or parts[0].shape[1] % 4:
            parts = [torch.cat([*parts, rows.new_zeros(tokens, room)], dim=1)]
        words = parts[0].view(torch.int32)
        launch(
            _invert, (cdiv(len(order), PICKS_AT_ONCE),), order, places, len(order), PICKS_AT_ONCE
        )
        launch(
            _spread,
            (tokens, cdiv(width // 4, WORDS_AT_ONCE)),
            *(words, slots.contiguous(), weights.contiguous(), places, rows.view(torch.int32)),
            *(words.shape[1], width // 4, k, WORDS_AT_ONCE),
        )
        return rows, places

    def own_picks(self, rows: Tensor, picks: int, own: range) -> tuple[Tensor, Tensor]:
        words, count = rows.view(torch.int32), len(rows) * picks
        ids = words.new_empty(len(rows), picks)
        weights = torch.empty_like(ids, dtype=torch.float32)
        sizes = count, own.start, own.stop, words.shape[1], picks, PICKS_AT_ONCE
        launch(_own_picks, (cdiv(count, PICKS_AT_ONCE),), words, ids, weights, *sizes)
        return ids, weights

    def combine(self, outputs: Tensor, shared: Tensor | None) -> Tensor:
        return sum_slots(outputs, shared)

    def combine_rows(self, rows: Tensor, places: Tensor, shared: Tensor | None) -> Tensor:
        return sum_slots(rows, shared, places)
