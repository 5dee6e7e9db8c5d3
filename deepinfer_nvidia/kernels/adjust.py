"""Penalties, masks and biases: what changes the logits before the draw."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepinfer_core.api import Draws
from deepinfer_nvidia.kernels.launch import await_inputs, cdiv, launch

BLOCK = tl.constexpr(2048)
# A token's tally is how often the output holds it, plus this if the prompt holds it.
IN_PROMPT = tl.constexpr(1 << 30)


@triton.jit(do_not_specialize=["history_stride"])
def _tally(
    tallies: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    history: tl.tensor,
    prompt_length: tl.tensor,
    history_stride: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    await_inputs()
    draw = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + draw)
    places = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tokens = tl.load(
        history + row * history_stride + places, places < tl.load(positions + draw), -1
    )
    generated = places >= tl.load(prompt_length + row)
    tl.atomic_add(tallies + draw * VOCAB + tokens, 1, (tokens >= 0) & generated, sem="relaxed")
    tl.atomic_or(
        tallies + draw * VOCAB + tokens, IN_PROMPT, (tokens >= 0) & ~generated, sem="relaxed"
    )


@triton.jit
def _penalize_and_mask(
    logits: tl.tensor,
    out: tl.tensor,
    tallies: tl.tensor,
    masks: tl.tensor,
    rows: tl.tensor,
    repetition: tl.tensor,
    frequency: tl.tensor,
    presence: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    await_inputs()
    draw = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = tokens < VOCAB
    values = tl.load(logits + draw * VOCAB + tokens, real)
    if tallies is not None:
        row = tl.load(rows + draw)
        tally = tl.load(tallies + draw * VOCAB + tokens, real)
        count, factor = tally & (IN_PROMPT - 1), tl.load(repetition + row)
        repeated = tl.where(values > 0, tl.div_rn(values, factor), values * factor)
        values = tl.where(tally > 0, repeated, values) - tl.load(frequency + row) * count
        values -= tl.where(count > 0, tl.load(presence + row), 0.0)
    if masks is not None:
        words = tl.load(masks + draw * tl.cdiv(VOCAB, 32) + tokens // 32, real)
        values = tl.where((words >> (tokens % 32)) & 1 != 0, values, float("-inf"))
    tl.store(out + draw * VOCAB + tokens, values, real)


@triton.jit
def _bias(
    logits: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    counts: tl.tensor,
    ids: tl.tensor,
    values: tl.tensor,
    banned_until: tl.tensor,
    ENTRIES: tl.constexpr,
    VOCAB: tl.constexpr,
) -> None:
    await_inputs()
    draw = tl.program_id(0).to(tl.int64)
    row, index = tl.load(rows + draw), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    used, entries = index < tl.load(counts + row), row * ENTRIES + index
    targets = logits + draw * VOCAB + tl.load(ids + entries, used, 0)
    biased = tl.load(targets, used) + tl.load(values + entries, used)
    banned = tl.load(positions + draw) < tl.load(banned_until + entries, used, 0)
    tl.store(targets, tl.where(banned, float("-inf"), biased), used)


def adjust(logits: Tensor, draws: Draws) -> Tensor:
    """Return a changed copy of the logits, or they themselves if nothing applies."""
    needs, table, rows, block = draws.needs, draws.table, draws.rows, BLOCK.value
    if not (needs.penalties or needs.bias or draws.masks is not None):
        return logits
    count, vocab = logits.shape
    tallies, out = None, torch.empty_like(logits)
    if needs.penalties:
        tallies, history = torch.zeros_like(logits, dtype=torch.int32), draws.history
        launch(
            _tally,
            (count, cdiv(history.shape[1], block)),
            *(
                tallies,
                rows,
                draws.positions,
                history,
                table.prompt_length,
                history.stride(0),
                vocab,
            ),
        )
    launch(
        _penalize_and_mask,
        (count, cdiv(vocab, block)),
        *(logits, out, tallies, draws.masks, rows),
        *(table.repetition_penalty, table.frequency_penalty, table.presence_penalty, vocab),
        enable_fp_fusion=False,
    )
    if needs.bias:
        entries = table.bias_ids.shape[1]
        launch(
            _bias,
            (count, cdiv(entries, block)),
            *(out, rows, draws.positions, table.bias_count, table.bias_ids, table.bias_values),
            *(table.banned_until, entries, vocab),
        )
    return out
