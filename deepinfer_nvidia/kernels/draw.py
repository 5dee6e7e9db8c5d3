"""The Gumbel-max draw: each chunk of a row, and then their merger."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepinfer_core.api import Draws
from deepinfer_nvidia.kernels.chunks import Chunks, best_of, load_chunk, load_partials
from deepinfer_nvidia.kernels.experts import ordered_bits
from deepinfer_nvidia.kernels.launch import INTERPRETED, await_inputs, launch

GOLDEN = tl.constexpr(0x9E3779B97F4A7C15)
LN_2 = tl.constexpr(math.log(2))


@triton.jit
def _mix(z: tl.tensor) -> tl.tensor:
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@triton.jit
def _log2(x: tl.tensor) -> tl.tensor:
    """For a normal number. It errs by about 2^-22, and is one instruction."""
    if INTERPRETED:
        return tl.log2(x)
    else:
        APPROXIMATE: tl.constexpr = "lg2.approx.ftz.f32 $0, $1;"
        return tl.inline_asm_elementwise(APPROXIMATE, "=r,r", [x], tl.float32, True, 1)


@triton.jit
def _gumbel(stream: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The noise that the reference sampler defines."""
    key = _mix(stream.to(tl.uint64) + position.to(tl.uint64) * GOLDEN)
    bits = _mix(key + tokens.to(tl.uint64) * GOLDEN)
    v = tl.minimum(tl.fma(bits.to(tl.float32), 2.0**-64, 2.0**-64), 1 - 2.0**-24)
    # -log(1 - v), by its series where the subtraction would lose v.
    series = v * tl.fma(v, tl.fma(v, tl.fma(v, tl.fma(v, 1 / 5, 1 / 4), 1 / 3), 1 / 2), 1.0)
    return -LN_2 * _log2(tl.where(v < 1 / 16, series, -LN_2 * _log2(1 - v)))


@triton.jit
def _chunk_draw(
    logits: tl.tensor,
    best: tl.tensor,
    ids: tl.tensor,
    peaks: tl.tensor,
    cuts: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    streams: tl.tensor,
    temperatures: tl.tensor,
    min_ps: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    await_inputs()
    tokens, scores, place = load_chunk(logits, VOCAB)
    draw = tl.program_id(0)
    row = tl.load(rows + draw)
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        keys = ordered_bits(scores)
        scores = (scores - tl.load(peaks + draw)) / temperature
        if cuts is not None:
            key, last = tl.load(cuts + 2 * draw), tl.load(cuts + 2 * draw + 1)
            kept = (keys > key) | ((keys == key) & (tokens <= last))
            kept &= tl.exp(scores) >= tl.load(min_ps + row)
            scores = tl.where(kept, scores, float("-inf"))
        # The noise costs more than the memory does, and truncation leaves most chunks empty.
        if cuts is None or tl.max(scores) > float("-inf"):
            scores += _gumbel(tl.load(streams + row), tl.load(positions + draw), tokens)
    top, token = best_of(scores, tokens, VOCAB)
    tl.store(best + place, top)
    tl.store(ids + place, token)


@triton.jit
def _merge_best(
    best: tl.tensor, ids: tl.tensor, out: tl.tensor, out_ids: tl.tensor, VOCAB: tl.constexpr
) -> None:
    await_inputs()
    scores, tokens = load_partials(best, float("-inf"), VOCAB), load_partials(ids, VOCAB, VOCAB)
    top, token = best_of(scores, tokens, VOCAB)
    tl.store(out + tl.program_id(0), top)
    tl.store(out_ids + tl.program_id(0), tl.minimum(token, VOCAB - 1))


def largest(chunks: Chunks, vocab: int) -> tuple[Tensor, Tensor]:
    """Return each row's largest value, and the lowest id that has it."""
    count = len(chunks.best)
    merged = chunks.best.new_empty(count), chunks.best.new_empty(count, dtype=torch.int64)
    launch(_merge_best, (count,), chunks.best, chunks.ids, *merged, vocab, num_warps=1)
    return merged


def draw(logits: Tensor, peaks: Tensor, cuts: Tensor | None, draws: Draws) -> Tensor:
    table, vocab, noisy = draws.table, logits.shape[1], Chunks.empty(logits)
    launch(
        _chunk_draw,
        tuple(noisy.best.shape),
        *(logits, noisy.best, noisy.ids, peaks, cuts, draws.rows, draws.positions),
        *(table.stream, table.temperature, table.min_p, vocab),
        # Unfused, so that a row's scores are the same whichever stages its batch mates switch on.
        enable_fp_fusion=False,
    )
    return largest(noisy, vocab)[1]
