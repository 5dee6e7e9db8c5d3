"""Where each token of a batch stands in its sequence: one record that all the kernels read."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepinfer_core.api import Batch
from deepinfer_nvidia.kernels.launch import await_inputs, cdiv, launch

FIELDS = tl.constexpr(8)
BLOCK = tl.constexpr(128)


@triton.jit
def read_place(places: tl.tensor, token: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return a token's position and row, how many tokens of its sequence come before and after it
    in the batch, and its sequence's floor. For padding, the number after it is negative."""
    record = places + token * FIELDS
    position, row = tl.load(record), tl.load(record + 1).to(tl.int64)
    return position, row, tl.load(record + 2), tl.load(record + 3), tl.load(record + 4)


@triton.jit
def read_slot(places: tl.tensor, token: tl.tensor) -> tl.tensor:
    return tl.load((places + token * FIELDS + 6).to(tl.pointer_type(tl.int64)))


@triton.jit
def _write(places: tl.tensor, tokens: tl.tensor, mask: tl.tensor, values: tl.tuple) -> None:
    for field in tl.static_range(len(values)):
        tl.store(places + tokens * FIELDS + field, values[field], mask)


@triton.jit(
    do_not_specialize=["count", "sequences"],
    do_not_specialize_on_alignment=["positions", "rows", "slots", "starts", "floors"],
)
def _place_tokens(
    places: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    floors: tl.tensor,
    count: tl.tensor,
    sequences: tl.tensor,
) -> None:
    await_inputs()
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    low, high = tl.zeros((BLOCK,), tl.int32), tl.full((BLOCK,), sequences, tl.int32)
    while tl.max(high - low) > 1:
        middle = (low + high) // 2
        reached = tl.load(starts + middle) <= tokens
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    before, after = tokens - tl.load(starts + low), tl.load(starts + low + 1) - 1 - tokens
    floor = 0 if floors is None else tl.load(floors + low)
    mask = tokens < count
    position, row = tl.load(positions + tokens, mask), tl.load(rows + tokens, mask)
    _write(places, tokens, mask, (position, row, before, after, floor))
    slot = tl.load(slots + tokens, mask)
    tl.store((places + tokens * FIELDS + 6).to(tl.pointer_type(tl.int64)), slot, mask)


def place_tokens(batch: Batch, floors: Tensor | None) -> Tensor:
    count = len(batch.positions)
    places = batch.positions.new_empty(count, FIELDS.value, dtype=torch.int32)
    tensors = batch.positions, batch.token_rows, batch.slots, batch.query_starts
    launch(
        _place_tokens,
        (cdiv(count, BLOCK.value),),
        *(places, *map(Tensor.contiguous, tensors), floors, count, len(batch.rows)),
    )
    return places


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["rows", "starts"])
def _place_blocks(
    places: tl.tensor, rows: tl.tensor, starts: tl.tensor, count: tl.tensor, SIZE: tl.constexpr
) -> None:
    await_inputs()
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    block, before, mask = tokens // SIZE, tokens % SIZE, tokens < count
    position, row = tl.load(starts + block, mask) + before, tl.load(rows + block, mask)
    _write(places, tokens, mask, (position, row, before, SIZE - 1 - before, 0))


def place_blocks(rows: Tensor, starts: Tensor, size: int) -> Tensor:
    """For blocks of drafts, which have no slots."""
    count = len(rows) * size
    places = rows.new_empty(count, FIELDS.value, dtype=torch.int32)
    arguments = places, rows.contiguous(), starts.contiguous(), count, size
    launch(_place_blocks, (cdiv(count, BLOCK.value),), *arguments)
    return places
