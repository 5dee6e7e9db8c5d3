"""A row of logits in chunks, each with its largest logit.

One pass over the logits finds those. The row's likeliest tokens then cost one chunk each.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepinfer_nvidia.kernels.launch import await_inputs, cdiv, launch

CHUNK = tl.constexpr(2048)
# Up to so many of the likeliest tokens are found one by one. For more, a search is quicker.
MAX_LIKELIEST = tl.constexpr(128)


class Chunks(NamedTuple):
    """Each is [rows, chunks]."""

    best: Tensor
    ids: Tensor
    """int32. The lowest id that has the best value. Where NaN leaves none, it is out of range."""
    masses: Tensor
    """The logarithm of the sum of the chunk's exponentials."""

    @classmethod
    def empty(cls, logits: Tensor) -> Chunks:
        best = logits.new_empty(len(logits), cdiv(logits.shape[1], CHUNK.value))
        return cls(best, torch.empty_like(best, dtype=torch.int32), torch.empty_like(best))


@triton.jit
def load_chunk(logits: tl.tensor, VOCAB: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's token ids, their logits, and its place among all chunks."""
    draw, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    values = tl.load(logits + draw * VOCAB + tokens, tokens < VOCAB, float("-inf"))
    return tokens, values, draw * tl.cdiv(VOCAB, CHUNK) + chunk


@triton.jit
def load_partials(partials: tl.tensor, other: tl.constexpr, VOCAB: tl.constexpr) -> tl.tensor:
    CHUNKS: tl.constexpr = (VOCAB + CHUNK - 1) // CHUNK
    chunks = tl.arange(0, triton.next_power_of_2(CHUNKS))
    return tl.load(partials + tl.program_id(0) * CHUNKS + chunks, chunks < CHUNKS, other)


@triton.jit
def best_of(
    values: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    top = tl.max(values)
    return top, tl.min(tl.where(values == top, tokens, VOCAB))


@triton.jit
def log_sum_exp(values: tl.tensor) -> tl.tensor:
    peak = tl.maximum(tl.max(values), -3e38)
    return peak + tl.log(tl.sum(tl.exp(values - peak)))


@triton.jit
def _survey(
    logits: tl.tensor, best: tl.tensor, ids: tl.tensor, masses: tl.tensor, VOCAB: tl.constexpr
) -> None:
    await_inputs()
    tokens, values, place = load_chunk(logits, VOCAB)
    top, token = best_of(values, tokens, VOCAB)
    tl.store(best + place, top)
    tl.store(ids + place, token)
    tl.store(masses + place, log_sum_exp(values))


def survey(logits: Tensor) -> Chunks:
    chunks = Chunks.empty(logits)
    launch(_survey, tuple(chunks.best.shape), logits, *chunks, logits.shape[1])
    return chunks


@triton.jit
def find_likeliest(
    logits: tl.tensor, best: tl.tensor, ids: tl.tensor, count: tl.tensor, VOCAB: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the `count` largest logits of this program's row, in falling order, and their ids."""
    logits += tl.program_id(0).to(tl.int64) * VOCAB
    tops, top_ids = load_partials(best, float("-inf"), VOCAB), load_partials(ids, VOCAB, VOCAB)
    ranks = tl.arange(0, MAX_LIKELIEST)
    found, found_ids = tl.full(ranks.shape, float("-inf"), tl.float32), tl.zeros_like(ranks)
    for rank in range(count):
        value, token = best_of(tops, top_ids, VOCAB)
        token = tl.minimum(token, VOCAB - 1)
        found = tl.where(ranks == rank, value, found)
        found_ids = tl.where(ranks == rank, token, found_ids)

        # The runner-up of its chunk takes its place.
        tokens = token // CHUNK * CHUNK + tl.arange(0, CHUNK)
        values = tl.load(logits + tokens, tokens < VOCAB, float("-inf"))
        left = (values < value) | ((values == value) & (tokens > token))
        values, tokens = tl.where(left, values, float("-inf")), tl.where(left, tokens, VOCAB)
        runner_up, its_id = best_of(values, tokens, VOCAB)
        taken = tl.arange(0, tops.shape[0]) == token // CHUNK
        tops, top_ids = tl.where(taken, runner_up, tops), tl.where(taken, its_id, top_ids)
    return found, found_ids
