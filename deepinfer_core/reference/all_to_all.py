"""Experts spread over all ranks. Each pick's output comes home to be summed, as on one rank.

A layer's *slots* are numbered through the ranks, and each holds an expert or a spare copy of one.
Rows travel as bytes, because gloo carries no FP8.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from deepinfer_core.api import Experts, Gemm, Layer, Mixture, MlpWeights, Placed, Rewritable, Target
from deepinfer_core.reference.dispatch import LocalDispatch
from deepinfer_core.reference.quantize import RUN, dequantize, quantize
from deepinfer_core.reference.rounds import Rounds

# Tokens take an expert's copies in turn. This many turns are fair to as many as six copies.
TURNS = 60
PICK_BYTES = 8  # An int32 slot and a float32 weight.
ROW_ALIGNMENT = 16  # A device then reads rows in wide loads.
CACHE_LINE = 128  # Encoded rows are read where they arrive, many times and in pieces of this size.

Meanwhile = Callable[[], Tensor | None]
"""Runs the shared expert once, and returns its output."""


class AllToAllDispatch(LocalDispatch):
    def __init__(self, target: Target) -> None:
        assert target.ranks
        self.ranks = target.ranks
        self.rounds = Rounds(target.ranks)
        self.platform, self.device = target.platform, target.platform.device
        self.quantizes = "quantized_weights" in target.features
        self.moves = bool(target.settings.eplb_interval)
        self.spares = target.settings.num_redundant_experts

    def slot_ranks(self, num_experts: int) -> list[int]:
        size = self.ranks.size
        slots = min(max(num_experts + self.spares, size), num_experts * size)
        return [slot * size // slots for slot in range(slots)]

    def held(self, num_experts: int) -> list[int]:
        owners = enumerate(self.slot_ranks(num_experts))
        return [slot % num_experts for slot, rank in owners if rank == self.ranks.rank]

    def mixture(
        self,
        num_experts: int,
        load: Callable[[Sequence[int]], MlpWeights],
        *,
        gemm: Gemm,
        shared: Layer | None = None,
    ) -> Mixture:
        weights = load(self.held(num_experts))
        if not self.moves:
            return self.around(num_experts, gemm.experts(weights), gemm=gemm, shared=shared)
        routes = _Routes(num_experts, self.slot_ranks(num_experts), self)
        assert routes.load is not None
        experts = gemm.movable_experts(weights)
        self.placed = (*self.placed, Placed(routes.slot_ranks, routes.load, experts, routes.place))
        return _Mixture(self, routes, experts, shared, self._encoder(gemm))

    def around(
        self, num_experts: int, experts: Experts, *, gemm: Gemm, shared: Layer | None = None
    ) -> Mixture:
        routes = _Routes(num_experts, self.slot_ranks(num_experts), self)
        return Rewritable.of(_Mixture(self, routes, experts, shared, self._encoder(gemm)), experts)

    def _encoder(self, gemm: Gemm) -> Layer | None:
        return gemm.encoder() if self.quantizes else None

    def quantize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`LayerOps.quantize` to fp8. The experts would, and it changes nothing to do it twice."""
        return quantize(x, "fp8")

    def dequantize(self, codes: Tensor, scales: Tensor) -> Tensor:
        """The reverse, to bfloat16, which is exact. Both inputs are slices of wider rows."""
        return dequantize(codes, scales, "fp8").bfloat16()

    def pack(self, x: Tensor, picks: int, encode: Layer | None) -> Tensor:
        """Return a row of bytes for each token, which ends in room for so many picks."""
        parts, room = self.parts(x, picks, encode)
        return torch.cat([*parts, parts[0].new_zeros(len(x), room)], dim=1)

    def parts(self, x: Tensor, picks: int, encode: Layer | None) -> tuple[Sequence[Tensor], int]:
        """Return what `pack` joins, and the bytes of the room."""
        parts: Sequence[Tensor]
        if encode:
            parts, alignment = [encode(x)], CACHE_LINE
        else:
            parts = self.quantize(x) if self.quantizes else [x.contiguous().view(torch.uint8)]
            alignment = ROW_ALIGNMENT
        width = sum(part.shape[1] for part in parts)
        return parts, PICK_BYTES * picks + -(width + PICK_BYTES * picks) % alignment

    def pack_sorted(
        self, x: Tensor, slots: Tensor, weights: Tensor, order: Tensor, encode: Layer | None
    ) -> tuple[Tensor, Tensor]:
        """Return a row for each pick, in an `order` of them all, and each one's place there."""
        places = torch.empty_like(order)
        places[order] = torch.arange(len(order), device=x.device)
        return _rows_of(order, self.pack(x, 1, encode), slots, weights), places

    def own_picks(self, rows: Tensor, picks: int, own: range) -> tuple[Tensor, Tensor]:
        """Return the ids and weights of the picks in packed rows. Another rank's have the id -1."""
        slots, weights = _picks_in(rows, picks)
        ids = (slots - own.start).masked_fill_((slots < own.start) | (slots >= own.stop), -1)
        return ids, weights.clone(memory_format=torch.contiguous_format)

    def unpack(self, rows: Tensor, like: Tensor) -> Tensor:
        width = like.shape[1]
        if self.quantizes:
            return self.dequantize(rows[:, :width], rows[:, width : width + width // RUN["fp8"]])
        return rows.view(like.dtype)[:, :width].contiguous()

    def combine_rows(self, rows: Tensor, places: Tensor, shared: Tensor | None) -> Tensor:
        """`combine`, where the [T, k] `places` say which of the rows is each pick's output."""
        return self.combine(rows[places], shared)


def _with_picks(rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    for room, values in zip(_picks_in(rows, slots.shape[1]), (slots, weights), strict=True):
        room.copy_(values)
    return rows


def _rows_of(picks: Tensor, packed: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    rows = packed.index_select(0, picks // slots.shape[1])
    return _with_picks(rows, slots.reshape(-1, 1)[picks], weights.reshape(-1, 1)[picks])


def _picks_in(rows: Tensor, picks: int) -> tuple[Tensor, Tensor]:
    """Return views of the slots and the weights at the end of packed rows."""
    return rows.view(torch.int32)[:, -2 * picks : -picks], rows.view(torch.float32)[:, -picks:]


class _Routes:
    """Where one layer's experts are. Its tensors keep their addresses, for the sake of graphs."""

    def __init__(self, num_experts: int, slot_ranks: list[int], dispatch: AllToAllDispatch) -> None:
        self._ranks = ranks = dispatch.ranks
        self.slot_ranks = slot_ranks
        self.owners = torch.tensor(slot_ranks, device=dispatch.device)
        starts = [bisect_left(slot_ranks, rank) for rank in range(ranks.size + 1)]
        self.slot_starts = torch.tensor(starts, dtype=torch.int32, device=dispatch.device)
        self.own = range(*starts[ranks.rank : ranks.rank + 2])
        turns = TURNS if len(slot_ranks) > num_experts else 1
        self._table = self.owners.new_empty(turns, num_experts, dtype=torch.int32)
        self.load = self.owners.new_zeros(num_experts) if dispatch.moves else None
        self.place([slot % num_experts for slot in range(len(slot_ranks))])

    def place(self, experts: Sequence[int]) -> None:
        turns, num_experts = self._table.shape
        copies: list[list[int]] = [[] for _ in range(num_experts)]
        for slot, expert in enumerate(experts):
            copies[expert].append(slot)
        # Ranks begin at different copies, or a step of one token each would use only the first.
        starts = range(self._ranks.rank, self._ranks.rank + turns)
        self._table.copy_(torch.tensor([[c[turn % len(c)] for c in copies] for turn in starts]))

    def slots(self, expert_ids: Tensor) -> Tensor:
        """Return the int32 slot of each pick, or -1 for padding, and count the picks."""
        tokens = torch.arange(len(expert_ids), device=expert_ids.device)[:, None]
        slots, live = expert_ids, self._ranks.live_tokens
        if self.load is not None or len(self._table) > 1:  # Or else each is in its first slot.
            slots = self._table[tokens % len(self._table), expert_ids.long()]
        if live is not None:
            slots = torch.where(tokens < live, slots, -1)
        if self.load is not None:
            self.load.index_add_(0, expert_ids.flatten().long(), (slots >= 0).flatten().long())
        return slots


@dataclass
class _Mixture:
    dispatch: AllToAllDispatch
    routes: _Routes
    experts: Experts
    shared: Layer | None
    encode: Layer | None
    _no_rows: Tensor | None = None

    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        same_shapes = self.dispatch.ranks.same_shapes
        if not len(x) and not same_shapes:
            return self._answer(x)

        @cache
        def shared() -> Tensor | None:
            """It runs while the first rows travel."""
            return self.shared(x) if self.shared and len(x) else None

        exchange = self._to_all if same_shapes else self._to_owners
        return exchange(x, self.routes.slots(expert_ids), weights, shared)

    def _to_all(self, x: Tensor, slots: Tensor, weights: Tensor, meanwhile: Meanwhile) -> Tensor:
        """Every token goes to every rank, so no shape depends on the routing."""
        size, (tokens, k), d = self.dispatch.ranks.size, slots.shape, x.shape[1]
        rows = _with_picks(self.dispatch.pack(x, k, self.encode), slots, weights)
        owners = self.routes.owners[slots.long()].flatten()
        outputs = x.new_empty(tokens * k, d)
        for run in self.dispatch.rounds.of_tokens(tokens, size * k):
            picks, count = slice(run.start * k, run.stop * k), len(run) * k
            sources = owners[picks] * count + torch.arange(count, device=x.device)
            answers = self._round(rows[run.start : run.stop].repeat(size, 1), k, x, meanwhile)
            torch.index_select(answers.view(-1, d), 0, sources, out=outputs[picks])
            del answers
        return self.dispatch.combine(outputs.view(tokens, k, d), meanwhile()) if tokens else x

    def _to_owners(self, x: Tensor, slots: Tensor, weights: Tensor, meanwhile: Meanwhile) -> Tensor:
        """Each pick goes only to its expert's rank."""
        dispatch, (tokens, k), d = self.dispatch, slots.shape, x.shape[1]
        order, counts = dispatch.rounds.sort(slots, self.routes.slot_starts)
        counted = dispatch.platform.download([counts])
        # One round is usual, and its rows keep the device busy while the host waits for counts.
        *ready, places = dispatch.pack_sorted(x, slots, weights, order, self.encode)
        # A lone round needs no such room, but start-up must measure what several would take.
        outputs, end = x.new_empty(tokens * k, d), 0
        rounds = dispatch.rounds.cut(order, counted()[0].tolist())
        if len(rounds) == 1 and len(rounds[0].picks) == len(order):
            outputs = self._round(ready.pop(), 1, x, meanwhile, *rounds[0][1:])[:, 0]
            return dispatch.combine_rows(outputs, places.view(-1, k), meanwhile())

        ready.clear()
        places.zero_()  # Padding has no row.
        for picks, sent, received in rounds:
            ready.append(_rows_of(picks, dispatch.pack(x, 1, self.encode), slots, weights))
            start, end = end, end + len(picks)
            outputs[start:end] = self._round(ready.pop(), 1, x, meanwhile, sent, received)[:, 0]
            places[picks] = torch.arange(start, end, device=x.device)
        return dispatch.combine_rows(outputs, places.view(-1, k), meanwhile())

    def _answer(self, nothing: Tensor) -> Tensor:
        """Serve the other ranks, with no tokens. The device waits for each call that this makes."""
        if self._no_rows is None:
            self._no_rows = self.dispatch.pack(nothing, 1, self.encode)
        for _, sent, received in self.dispatch.rounds.of_nothing(nothing.device):
            self._round(self._no_rows, 1, nothing, lambda: None, sent, received)
        return nothing

    def _round(
        self,
        rows: Tensor,
        picks: int,
        like: Tensor,
        meanwhile: Meanwhile,
        sent: Sequence[int] = (),
        received: Sequence[int] = (),
    ) -> Tensor:
        """Send rows out, and return [rows, picks, d]: what the ranks that got them answer."""
        ranks = self.dispatch.ranks
        arriving = ranks.exchange(rows, sent, received)
        meanwhile()
        rows = arriving()
        del arriving  # It holds the rows that were sent.
        if not len(rows):
            return ranks.exchange(like.new_empty(0, picks, like.shape[1]), received, sent)()
        slots, weights = self.dispatch.own_picks(rows, picks, self.routes.own)
        if not self.encode:
            rows = self.dispatch.unpack(rows, like)
        # Only the picks of this rank's slots mean anything.
        rows = self.experts(rows, slots, weights)
        return ranks.exchange(rows, received, sent)()
