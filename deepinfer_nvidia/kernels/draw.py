"""The Gumbel-max draw and the softmax's normaliser: each chunk of a row, and then their merger."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepinfer_core.api import Draws
from deepinfer_nvidia.kernels.experts import ordered_bits
from deepinfer_nvidia.kernels.launch import await_inputs, cdiv, launch

CHUNK = tl.constexpr(2048)
GOLDEN = tl.constexpr(0x9E3779B97F4A7C15)


@triton.jit
def _mix(z: tl.tensor) -> tl.tensor:
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@triton.jit
def _gumbel(stream: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The noise that the reference sampler defines."""
    key = _mix(stream.to(tl.uint64) + position.to(tl.uint64) * GOLDEN)
    bits = _mix(key + tokens.to(tl.uint64) * GOLDEN)
    v = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-63, 1 - 2.0**-24)
    # -log(1 - v), by its series where the subtraction would lose v.
    series = v * (1 + v * (1 / 2 + v * (1 / 3 + v * (1 / 4 + v * (1 / 5 + v * (1 / 6))))))
    return -tl.log(tl.where(v < 1 / 16, series, -tl.log(1 - v)))


@triton.jit
def _load_chunk(logits: tl.tensor, VOCAB: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's token ids, their logits, and its place among all chunks."""
    draw, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    values = tl.load(logits + draw * VOCAB + tokens, tokens < VOCAB, float("-inf"))
    return tokens, values, draw * tl.cdiv(VOCAB, CHUNK) + chunk


@triton.jit
def _load_partials(partials: tl.tensor, other: tl.constexpr, VOCAB: tl.constexpr) -> tl.tensor:
    CHUNKS: tl.constexpr = (VOCAB + CHUNK - 1) // CHUNK
    chunks = tl.arange(0, triton.next_power_of_2(CHUNKS))
    return tl.load(partials + tl.program_id(0) * CHUNKS + chunks, chunks < CHUNKS, other)


@triton.jit
def _store_best(
    scores: tl.tensor, tokens: tl.tensor, best: tl.tensor, best_id: tl.tensor, VOCAB: tl.constexpr
) -> None:
    top = tl.max(scores)
    tl.store(best, top)
    # The bound also holds when NaN makes every comparison false.
    tl.store(best_id, tl.minimum(tl.min(tl.where(scores == top, tokens, VOCAB)), VOCAB - 1))


@triton.jit
def _chunk_best(logits: tl.tensor, best: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr) -> None:
    await_inputs()
    tokens, values, place = _load_chunk(logits, VOCAB)
    _store_best(values, tokens, best + place, ids + place, VOCAB)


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
    tokens, scores, place = _load_chunk(logits, VOCAB)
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
        scores += _gumbel(tl.load(streams + row), tl.load(positions + draw), tokens)
    _store_best(scores, tokens, best + place, ids + place, VOCAB)


@triton.jit
def _merge_best(
    best: tl.tensor, ids: tl.tensor, out: tl.tensor, out_ids: tl.tensor, VOCAB: tl.constexpr
) -> None:
    await_inputs()
    scores, tokens = _load_partials(best, float("-inf"), VOCAB), _load_partials(ids, VOCAB, VOCAB)
    _store_best(scores, tokens, out + tl.program_id(0), out_ids + tl.program_id(0), VOCAB)


def _best(kernel: object, logits: Tensor, *arguments: Tensor | None) -> tuple[Tensor, Tensor]:
    count, vocab = logits.shape
    grid = count, cdiv(vocab, CHUNK.value)
    partials = logits.new_empty(grid), logits.new_empty(grid, dtype=torch.int32)
    merged = logits.new_empty(count), logits.new_empty(count, dtype=torch.int64)
    # Unfused, so that a row's scores are the same whichever stages its batch mates switch on.
    launch(kernel, grid, logits, *partials, *arguments, vocab, enable_fp_fusion=False)
    launch(_merge_best, (count,), *partials, *merged, vocab, num_warps=1)
    return merged


def largest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's largest logit, and the lowest id that has it."""
    return _best(_chunk_best, logits)


def draw(logits: Tensor, peaks: Tensor, cuts: Tensor | None, draws: Draws) -> Tensor:
    table = draws.table
    parameters = draws.rows, draws.positions, table.stream, table.temperature, table.min_p
    return _best(_chunk_draw, logits, peaks, cuts, *parameters)[1]


@triton.jit
def _log_sum_exp(values: tl.tensor) -> tl.tensor:
    peak = tl.maximum(tl.max(values), -3e38)
    return peak + tl.log(tl.sum(tl.exp(values - peak)))


@triton.jit
def _chunk_mass(logits: tl.tensor, partials: tl.tensor, VOCAB: tl.constexpr) -> None:
    await_inputs()
    _, values, place = _load_chunk(logits, VOCAB)
    tl.store(partials + place, _log_sum_exp(values))


@triton.jit
def _merge_mass(partials: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr) -> None:
    await_inputs()
    tl.store(out + tl.program_id(0), _log_sum_exp(_load_partials(partials, float("-inf"), VOCAB)))


def log_sum_exp(logits: Tensor) -> Tensor:
    count, vocab = logits.shape
    grid = count, cdiv(vocab, CHUNK.value)
    partials, out = logits.new_empty(grid), logits.new_empty(count)
    launch(_chunk_mass, grid, logits, partials, vocab)
    launch(_merge_mass, (count,), partials, out, vocab, num_warps=1)
    return out
