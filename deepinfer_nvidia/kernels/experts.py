"""The mixture of experts. A *pick* is one of a token's k choices: pick = token * k + slot.

Picks are listed by expert, but activations stay in the order of the picks. The products gather and
scatter rows through the lists, so nothing is permuted or padded in memory.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepinfer_core.api import MlpWeights
from deepinfer_nvidia.kernels.launch import (
    Tile,
    await_inputs,
    await_inputs_briefly,
    cdiv,
    launch,
    power_of_two,
)
from deepinfer_nvidia.kernels.matmul import Gate, activate, dot_rows, interleave, store_rows

# So many fit in any tile. A product finds them sooner by itself than through lists.
FEW_PICKS = 16
# One for each warp. A program for each token would be bound by the rate at which programs start.
ROUTED_TOKENS = tl.constexpr(4)


class PickLists(NamedTuple):
    picks: Tensor
    """[experts, all picks] int32. An expert's own come first, and the rest is unwritten."""
    counts: Tensor | None
    """[experts] int32. None: no list was made, and `picks` is [1, all picks], their experts."""

    def max_tiles(self, tile_rows: int) -> int:
        experts, total = self.picks.shape
        if self.counts is None:
            return total
        return min(total, (total + experts * (tile_rows - 1)) // tile_rows)


@triton.jit(do_not_specialize=["total"])
def _list_picks(
    expert_ids: tl.tensor,
    picks: tl.tensor,
    counts: tl.tensor,
    total: tl.tensor,
    EACH: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    await_inputs_briefly()
    expert, start = tl.program_id(0), tl.program_id(1) * EACH * THREADS + tl.arange(0, THREADS)
    # A thread's picks are listed together, so that one scan places them all.
    found, own = tl.zeros_like(start), tl.zeros_like(start)
    for turn in tl.static_range(EACH):
        index = start + turn * THREADS
        mine = (tl.load(expert_ids + index, index < total, -1) == expert).to(tl.int32)
        found, own = found | mine << turn, own + mine
    first = 0
    if tl.num_programs(1) == 1:
        tl.store(counts + expert, tl.sum(own))
    else:
        # Blocks take their places in any order, which moves rows but changes none.
        first = tl.atomic_add(counts + expert, tl.sum(own), sem="relaxed")
    places = picks + expert.to(tl.int64) * total + (first + tl.cumsum(own, 0) - own)
    for turn in tl.static_range(EACH):
        mine = found >> turn & 1
        tl.store(places, start + turn * THREADS, mine != 0)
        places += mine


def list_picks(expert_ids: Tensor, experts: int, *, few_in_place: bool = False) -> PickLists:
    """List the picks of [T, k] int32 ids. One that names no expert is in no list."""
    total = expert_ids.numel()
    if few_in_place and total <= FEW_PICKS:
        return PickLists(expert_ids.reshape(1, total).contiguous(), None)
    # One block needs no counts of zero, whose launch would keep the product from starting early.
    each, warps = (4, 4) if total <= 512 else (16, 16)
    blocks = max(cdiv(total, each * 32 * warps), 1)
    counts = expert_ids.new_empty(experts) if blocks == 1 else expert_ids.new_zeros(experts)
    lists = PickLists(expert_ids.new_empty(experts, total), counts)
    ids = expert_ids.contiguous()
    launch(_list_picks, (experts, blocks), ids, *lists, total, each, 32 * warps, num_warps=warps)
    return lists


@triton.jit
def find_picks(
    picks: tl.tensor,
    counts: tl.tensor,
    total: tl.tensor,
    tile: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a tile's expert (EXPERTS or more if there is no such tile), its picks, and a mask."""
    if counts is None:
        # An expert's first pick takes the others too, each in the row of its own number.
        rows, expert = tl.arange(0, BLOCK_M), tl.load(picks + tile)
        mask = tl.load(picks + rows, rows < total, -1) == expert
        leads = (expert >= 0) & (tl.min(tl.where(mask, rows, BLOCK_M)) == tile)
        return tl.where(leads, expert, EXPERTS), tl.where(mask, rows, 0), mask
    else:
        experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
        sizes = tl.load(counts + experts, experts < EXPERTS, 0)
        tiles = tl.cdiv(sizes, BLOCK_M)
        before = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(before.to(tl.int32))
        places = (tile - tl.sum(tl.where(before, tiles, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
        mask = places < tl.sum(tl.where(experts == expert, sizes, 0))
        return expert, tl.load(picks + expert.to(tl.int64) * total + places, mask, 0), mask


class Ending(NamedTuple):
    """What becomes of the products of picks."""

    factors: Tensor | None = None
    """One for each pick. It multiplies a gated product's activation, or else the bias."""
    biases: Tensor | None = None
    gated: bool = False
    gate: Gate | None = None


class Endings:
    """Those of a stack's two products. It interleaves the gated bias in place."""

    def __init__(self, weights: MlpWeights) -> None:
        self.biases: tuple[Tensor, ...] = weights.biases or ()
        self._gate = Gate.of(weights)
        if self.biases:
            interleave(self.biases[0][..., None])

    def __call__(self, factors: Tensor) -> tuple[Ending, Ending]:
        factors, (first, second) = factors.contiguous(), self.biases or (None, None)
        down = Ending() if second is None else Ending(factors, second)
        return Ending(factors, first, True, self._gate), down


@triton.jit
def store_picks(
    products: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    tile_n: tl.tensor,
    weight_rows: tl.tensor,
    factors: tl.tensor,
    biases: tl.tensor,
    GATED: tl.constexpr,
    GATE: tl.constexpr,
    N: tl.constexpr,
) -> None:
    if biases is not None:
        bias = tl.load(biases + weight_rows).to(tl.float32)[None, :]
        if GATED:
            products += bias
        else:
            products = tl.fma(tl.load(factors + rows)[:, None], bias, products)
    if GATED:
        activation = activate(products, GATE) * tl.load(factors + rows)[:, None]
        store_rows(out + rows.to(tl.int64) * (N // 2), mask, activation, tile_n, N // 2)
    else:
        store_rows(out + rows.to(tl.int64) * N, mask, products, tile_n, N)


@triton.jit(do_not_specialize=["total"])
def _expert_matmul(
    x: tl.tensor,
    weights: tl.tensor,
    factors: tl.tensor,
    biases: tl.tensor,
    GATED: tl.constexpr,
    GATE: tl.constexpr,
    out: tl.tensor,
    picks: tl.tensor,
    counts: tl.tensor,
    total: tl.tensor,
    x_stride: tl.tensor,
    PICKS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    await_inputs()
    tile_m, tile_n = tl.program_id(0) // tl.cdiv(N, BLOCK_N), tl.program_id(0) % tl.cdiv(N, BLOCK_N)
    expert, rows, mask = find_picks(picks, counts, total, tile_m, EXPERTS, BLOCK_M)
    if expert >= EXPERTS:
        return
    columns = tl.minimum(tile_n * BLOCK_N + tl.arange(0, BLOCK_N), N - 1)
    weight_rows = expert.to(tl.int64) * N + columns
    x_rows = x + (rows // PICKS_PER_ROW).to(tl.int64) * x_stride
    products = dot_rows(x_rows, mask, weights + weight_rows * K, K, BLOCK_K)
    store_picks(products, out, rows, mask, tile_n, weight_rows, factors, biases, GATED, GATE, N)


def expert_matmul(
    x: Tensor, weights: Tensor, lists: PickLists, tile: Tile, ending: Ending
) -> Tensor:
    """Return a row for each pick: its row of x, which is its token's or its own, by its expert."""
    (experts, N, K), total = weights.shape, lists.picks.shape[1]
    out = x.new_empty(total, N // 2 if ending.gated else N)
    launch(
        _expert_matmul,
        (lists.max_tiles(tile.m) * cdiv(N, tile.n),),
        *(x, weights, *ending, out, *lists, total, x.stride(0), total // max(len(x), 1)),
        *(experts, N, K, tile.m, tile.n, tile.k),
        num_warps=tile.warps,
        num_stages=tile.stages,
        # Left to itself the compiler takes a few more, and only one program fits a multiprocessor.
        maxnreg=128 if tile.warps == 8 and tile.n <= 128 else None,
    )
    return out


@triton.jit
def _sum_slots(
    outputs: tl.tensor,
    places: tl.tensor,
    shared: tl.tensor,
    out: tl.tensor,
    D: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs_briefly()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < D
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(SLOTS):
        row = token * SLOTS + slot if places is None else tl.load(places + token * SLOTS + slot)
        values = tl.load(outputs + row * D + columns, mask).to(tl.float32)
        total += values
    if shared is not None:
        total += tl.load(shared + token * D + columns, mask).to(tl.float32)
    tl.store(out + token * D + columns, total, mask)


def sum_slots(outputs: Tensor, shared: Tensor | None, places: Tensor | None = None) -> Tensor:
    """`outputs` is [T, k, d], or else has the rows that the [T, k] int64 `places` name."""
    (tokens, slots), d = (outputs if places is None else places).shape[:2], outputs.shape[-1]
    out, block = outputs.new_empty(tokens, d), min(power_of_two(d), 1024)
    shared = None if shared is None else shared.contiguous()
    arguments = outputs.contiguous(), places, shared, out, d, slots, block
    launch(_sum_slots, (tokens, cdiv(d, block)), *arguments)
    return out


@triton.jit
def ordered_bits(values: tl.tensor) -> tl.tensor:
    """Map float32 to int32 of the same order. NaN becomes some integer like any other value."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit(do_not_specialize=["count"])
def _route(
    logits: tl.tensor,
    expert_ids: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    await_inputs_briefly()
    tokens = tl.program_id(0).to(tl.int64) * ROUTED_TOKENS + tl.arange(0, ROUTED_TOKENS)[:, None]
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))[None, :]
    logits += tl.minimum(tokens, count - 1) * EXPERTS
    values = tl.load(logits + experts, experts < EXPERTS, float("-inf"))
    TAKEN: tl.constexpr = -(2**31)
    keys = tl.where(experts < EXPERTS, ordered_bits(values), TAKEN)
    slots = tl.full(keys.shape, -1, tl.int32)
    for slot in tl.static_range(TOP_K):
        tied = tl.where(keys == tl.max(keys, 1, keep_dims=True), experts, EXPERTS)
        best = experts == tl.min(tied, 1, keep_dims=True)
        slots, keys = tl.where(best, slot, slots), tl.where(best, TAKEN, keys)
    masses = tl.exp(values - tl.max(values, 1, keep_dims=True))
    total = tl.sum(tl.where(slots >= 0, masses, 0.0) if RENORMALIZE else masses, 1, keep_dims=True)
    chosen = (slots >= 0) & (tokens < count)
    tl.store(expert_ids + tokens * TOP_K + slots, experts, chosen)
    tl.store(weights + tokens * TOP_K + slots, masses / total, chosen)


def route(logits: Tensor, top_k: int, *, renormalize: bool) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    ids = logits.new_empty(tokens, top_k, dtype=torch.int32)
    weights = logits.new_empty(tokens, top_k)
    arguments = logits.contiguous(), ids, weights, tokens, experts, top_k, renormalize
    launch(_route, (cdiv(tokens, ROUTED_TOKENS.value),), *arguments)
    return ids, weights
