"""Experts spread over all ranks. Each pick's output comes home to be summed, as on one rank.

A layer's *slots* are numbered through the ranks, and each holds an expert or a spare copy of one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from deepinfer_core.api import Experts, Gemm, Layer, Mixture, MlpWeights, Placed, Target
from deepinfer_core.reference.dispatch import LocalDispatch
from deepinfer_core.reference.quantize import RUN, dequantize, quantize

# Tokens take an expert's copies in turn. This many turns are fair to as many as six copies.
TURNS = 60


class AllToAllDispatch(LocalDispatch):
    def __init__(self, target: Target) -> None:
        assert target.ranks
        self.ranks = target.ranks
        self.device = target.platform.device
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
        routes = _Routes(num_experts, self.slot_ranks(num_experts), self)
        if routes.load is None:
            return _Mixture(self, routes, gemm.experts(weights), shared)
        experts = gemm.movable_experts(weights)
        self.placed = (*self.placed, Placed(routes.slot_ranks, routes.load, experts, routes.place))
        return _Mixture(self, routes, experts, shared)

    def quantize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`LayerOps.quantize` to fp8. The experts would, and it changes nothing to do it twice."""
        return quantize(x, "fp8")

    def pack(self, x: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
        """Return a row of bytes for each row of the three. gloo carries no FP8 as such."""
        parts = (slots, weights, *(self.quantize(x) if self.quantizes else [x]))
        return torch.cat([part.contiguous().view(torch.uint8) for part in parts], dim=1)

    def unpack(self, rows: Tensor, picks: int, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        def read(part: Tensor, dtype: torch.dtype) -> Tensor:
            return part.clone(memory_format=torch.contiguous_format).view(dtype)

        slots, weights, x = rows.tensor_split([4 * picks, 8 * picks], dim=1)
        if self.quantizes:
            codes, scales = x.split([like.shape[1], like.shape[1] // RUN["fp8"]], dim=1)
            x = dequantize(codes, scales, "fp8").to(like.dtype)
        else:
            x = read(x, like.dtype)
        return x, read(slots, torch.int32), read(weights, torch.float32)


class _Routes:
    """Where one layer's experts are. Its tensors keep their addresses, for the sake of graphs."""

    def __init__(self, num_experts: int, slot_ranks: list[int], dispatch: AllToAllDispatch) -> None:
        self._ranks = ranks = dispatch.ranks
        self.slot_ranks = slot_ranks
        self.first = sum(rank < ranks.rank for rank in slot_ranks)
        self.end = self.first + slot_ranks.count(ranks.rank)
        # The last entry serves slot -1, which belongs to no rank.
        self.owners = torch.tensor([*slot_ranks, ranks.size], device=dispatch.device)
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
        ids, live = expert_ids.long(), self._ranks.live_tokens
        slots = self._table[tokens % len(self._table), ids]
        if live is not None:
            slots.masked_fill_(tokens >= live, -1)
        if self.load is not None:
            self.load.index_add_(0, ids.flatten(), (slots >= 0).flatten().long())
        return slots


@dataclass(frozen=True)
class _Mixture:
    dispatch: AllToAllDispatch
    routes: _Routes
    experts: Experts
    shared: Layer | None

    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        send = self._to_all if self.dispatch.ranks.same_shapes else self._to_owners
        finish = send(x, self.routes.slots(expert_ids), weights)
        shared = self.shared(x) if self.shared and len(x) else None
        outputs = finish()
        return self.dispatch.combine(outputs, shared) if len(x) else x

    def _to_all(self, x: Tensor, slots: Tensor, weights: Tensor) -> Callable[[], Tensor]:
        """Every token goes to every rank, so no shape depends on the routing."""
        ranks, (tokens, k) = self.dispatch.ranks, slots.shape
        arriving = ranks.exchange(self.dispatch.pack(x, slots, weights).repeat(ranks.size, 1))

        def finish() -> Tensor:
            outputs = ranks.exchange(self._serve(arriving(), k, x))().view(-1, x.shape[1])
            owners = self.routes.owners[slots.flatten().long()].clamp(max=ranks.size - 1)
            picks = torch.arange(tokens * k, device=x.device)
            return outputs.index_select(0, owners * (tokens * k) + picks).view(tokens, k, -1)

        return finish

    def _to_owners(self, x: Tensor, slots: Tensor, weights: Tensor) -> Callable[[], Tensor]:
        """Each pick goes only to its expert's rank."""
        ranks, (tokens, k), d = self.dispatch.ranks, slots.shape, x.shape[1]
        owners, order = self.routes.owners[slots.flatten().long()].sort(stable=True)
        counts = torch.searchsorted(owners, torch.arange(ranks.size + 1, device=x.device)).diff()
        # The host waits here, once a layer, for the sizes of the exchange.
        sent, received = torch.stack([counts, ranks.exchange(counts)()]).tolist()
        order = order[: sum(sent)]
        rows = self.dispatch.pack(
            x[order // k], *(t.reshape(-1, 1)[order] for t in (slots, weights))
        )
        arriving = ranks.exchange(rows, sent, received)

        def finish() -> Tensor:
            outputs = x.new_zeros(tokens * k, d)
            outputs[order] = ranks.exchange(self._serve(arriving(), 1, x), received, sent)()[:, 0]
            return outputs.view(tokens, k, d)

        return finish

    def _serve(self, rows: Tensor, picks: int, like: Tensor) -> Tensor:
        """Return [rows, picks, d], of which only the picks of this rank's slots mean anything."""
        if not len(rows):
            return like.new_empty(len(rows), picks, like.shape[1])
        x, slots, weights = self.dispatch.unpack(rows, picks, like)
        mine = (slots >= self.routes.first) & (slots < self.routes.end)
        return self.experts(x, (slots - self.routes.first).masked_fill_(~mine, -1), weights)
