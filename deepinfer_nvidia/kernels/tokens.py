"""Where a step's tokens lie, in one launch."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from deepinfer_core.api import TokenPlaces
from deepinfer_nvidia.kernels.launch import FUSED, cdiv

TOKENS, SEQUENCES = tl.constexpr(32), tl.constexpr(256)
SIZES = ["sequences", "total", "table_stride", "row_stride", "history_stride"]
VIEWS = ["rows", "counts", "firsts"]


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=VIEWS)
def _lay_out_tokens(
    rows: tl.tensor,
    counts: tl.tensor,
    firsts: tl.tensor,
    page_tables: tl.tensor,
    history: tl.tensor,
    query_starts: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    token_ids: tl.tensor,
    sequences: tl.tensor,
    total: tl.tensor,
    table_stride: tl.tensor,
    row_stride: tl.tensor,
    history_stride: tl.tensor,
    TABLES: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    owners, starts, reached = tl.zeros_like(tokens), tl.zeros_like(tokens), 0
    for first in range(0, sequences + 1, SEQUENCES):
        index = first + tl.arange(0, SEQUENCES)
        sizes = tl.load(counts + index, index < sequences, 0).to(tl.int32)
        ends = reached + tl.cumsum(sizes, 0)
        tl.store(query_starts + index, ends - sizes, (index <= sequences) & (tl.program_id(0) == 0))
        passed = (ends[None, :] <= tokens[:, None]) & (index < sequences)[None, :]
        owners += tl.sum(passed.to(tl.int32), 1)
        starts += tl.sum(tl.where(passed, sizes[None, :], 0), 1)
        reached += tl.sum(sizes)

    real, row = tokens < total, tl.load(rows + owners)
    position = tl.where(row > 0, tl.load(firsts + owners) + (tokens - starts), 0)
    tl.store(token_rows + tokens, row, real)
    tl.store(positions + tokens, position, real)
    tl.store(token_ids + tokens, tl.load(history + row * history_stride + position, real), real)
    page_tables += row * row_stride + position // PAGE
    for table in tl.static_range(TABLES):
        page = tl.load(page_tables + table * table_stride.to(tl.int64), real).to(tl.int64)
        tl.store(slots + table * total + tokens, page * PAGE + position % PAGE, real)


def place_tokens(
    rows: Tensor,
    counts: Tensor,
    firsts: Tensor,
    total: int,
    page_tables: Tensor,
    page_size: int,
    history: Tensor,
) -> TokenPlaces:
    """It is no dependent launch, because later kernels read its results before they wait."""
    new, tables = rows.new_empty, len(page_tables)
    places = TokenPlaces(new(len(rows)), new(total), new(total), new(tables, total), new(total))
    _lay_out_tokens[(max(cdiv(total, TOKENS.value), 1),)](
        *(rows.contiguous(), counts.contiguous(), firsts.contiguous(), page_tables, history),
        *(*places, len(rows) - 1, total, *page_tables.stride()[:2], history.stride(0)),
        *(tables, page_size),
        **FUSED,
    )
    return places
