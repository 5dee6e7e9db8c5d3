"""Top-k and top-p without a sort. Each kernel finds the last token that a row keeps.

For a small top-k, that token is among a short list. Otherwise a radix search finds it.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepinfer_core.api import Draws
from deepinfer_nvidia.kernels.chunks import MAX_LIKELIEST, Chunks, find_likeliest
from deepinfer_nvidia.kernels.experts import ordered_bits
from deepinfer_nvidia.kernels.launch import await_inputs, launch, power_of_two

LOWEST = tl.constexpr(-(2**31))


@triton.jit
def _find_cut_in_list(
    logits: tl.tensor,
    best: tl.tensor,
    ids: tl.tensor,
    cuts: tl.tensor,
    rows: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    await_inputs()
    row = tl.load(rows + tl.program_id(0))
    temperature, top_p = tl.load(temperatures + row), tl.load(top_ps + row)
    top_k = tl.load(top_ks + row).to(tl.int32)
    if temperature > 0 and top_k <= MAX_LIKELIEST:
        values, tokens = find_likeliest(logits, best, ids, top_k, VOCAB)
        ranks = tl.arange(0, MAX_LIKELIEST)
        masses = tl.exp((values - tl.max(values)) / temperature)
        goal = tl.where(top_p < 1, top_p * tl.sum(masses), float("inf"))
        kept = tl.cumsum(masses, 0) - masses < goal
        last = ranks == tl.max(tl.where(kept & (ranks < top_k), ranks, 0))
        cuts += 2 * tl.program_id(0)
        tl.store(cuts, tl.sum(tl.where(last, ordered_bits(values), 0)))
        tl.store(cuts + 1, tl.sum(tl.where(last, tokens, 0)))


@triton.jit
def _load_keys(
    logits: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    tokens = start + tl.arange(0, BLOCK)
    values = tl.load(logits + tokens, tokens < VOCAB, float("-inf"))
    return tokens, values, ordered_bits(values)


@triton.jit
def _search(
    logits: tl.tensor,
    goal: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return the highest key such that the tokens at or above it reach `goal`, in count or mass."""
    found = tl.full((), LOWEST, tl.int64)
    for digit in range(8):
        step = tl.full((), 1 << 28, tl.int64) >> (4 * digit)
        bounds = (found + step * tl.arange(0, 16)).to(tl.int32)
        totals = tl.zeros((16, BLOCK), tl.float32)
        for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
            _, values, keys = _load_keys(logits, start, VOCAB, BLOCK)
            worth = tl.exp((values - peak) / temperature)[None, :] if BY_MASS else 1.0
            totals += tl.where(keys[None, :] >= bounds[:, None], worth, 0.0)
        found += step * tl.max(tl.where(tl.sum(totals, 1) >= goal, tl.arange(0, 16), 0))
    return found.to(tl.int32)


@triton.jit
def _above(
    logits: tl.tensor,
    key: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the count and the mass of the tokens above a key, and the mass of one token at it."""
    count = tl.zeros((BLOCK,), tl.int32)
    mass, each = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
        _, values, keys = _load_keys(logits, start, VOCAB, BLOCK)
        masses = tl.exp((values - peak) / temperature)
        count += (keys > key).to(tl.int32)
        mass += tl.where(keys > key, masses, 0.0)
        each = tl.where(keys == key, masses, each)
    return tl.sum(count), tl.sum(mass), tl.max(each)


@triton.jit
def _find_cut(
    logits: tl.tensor,
    peaks: tl.tensor,
    cuts: tl.tensor,
    rows: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    draw = tl.program_id(0).to(tl.int64)
    row, peak = tl.load(rows + draw), tl.load(peaks + draw)
    temperature, top_p = tl.load(temperatures + row), tl.load(top_ps + row)
    top_k = tl.load(top_ks + row).to(tl.int32)
    if top_k <= MAX_LIKELIEST:
        return
    logits += draw * VOCAB
    key, last = tl.full((), LOWEST, tl.int32), tl.full((), VOCAB, tl.int32)

    if temperature > 0 and (top_k < VOCAB or top_p < 1):
        if top_k < VOCAB:
            key = _search(logits, top_k.to(tl.float32), peak, temperature, False, VOCAB, BLOCK)
        count, mass, each = _above(logits, key, peak, temperature, VOCAB, BLOCK)
        ties = tl.maximum(top_k - count, 0)
        if top_p < 1:
            goal = tl.maximum(top_p * (mass + ties * each), 1e-30)
            by_mass = _search(logits, goal, peak, temperature, True, VOCAB, BLOCK)
            if by_mass >= key:
                count, mass, each = _above(logits, by_mass, peak, temperature, VOCAB, BLOCK)
                needed = tl.minimum(tl.ceil((goal - mass) / each), VOCAB).to(tl.int32)
                key, ties = by_mass, tl.minimum(tl.maximum(needed, 1), top_k - count)

        # Of the tokens that tie at the cut, those of the lowest ids stay.
        for start in range(0, VOCAB, BLOCK):
            tokens, _, keys = _load_keys(logits, start, VOCAB, BLOCK)
            tied = (keys == key).to(tl.int32)
            here = tl.sum(tied)
            if ties > 0 and here >= ties:
                last = tl.min(tl.where(tl.cumsum(tied, 0) >= ties, tokens, VOCAB))
            ties -= here
    tl.store(cuts + 2 * draw, key)
    tl.store(cuts + 2 * draw + 1, last)


def find_cuts(logits: Tensor, chunks: Chunks, peaks: Tensor, draws: Draws) -> Tensor:
    """Return [D, 2] int32: the key of the least logit that stays, and the last id that has it."""
    (count, vocab), table = logits.shape, draws.table
    cuts = logits.new_empty(count, 2, dtype=torch.int32)
    by_row = cuts, draws.rows, table.temperature, table.top_k, table.top_p
    launch(_find_cut_in_list, (count,), logits, chunks.best, chunks.ids, *by_row, vocab)
    block = min(power_of_two(vocab), 2048)
    launch(_find_cut, (count,), logits, peaks, *by_row, vocab, block, num_warps=16)
    return cuts
