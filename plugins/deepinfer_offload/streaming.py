"""Experts in page-locked host memory, which the device fetches without the host waiting.

A *slot* has room for all of a layer's experts, and the layers take turns at the slots. A layer is
packed and run just as if it were resident, with the same ids and so the same kernels and bits:
only its tensors now point into a slot, whose rows are filled before each use.

A small step gathers the rows that it picked. A large one picks nearly all, so it *sweeps*: the copy
stream brings the next layer's into the other slot while this layer runs.
"""

from __future__ import annotations

import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import torch
from torch import Tensor

from deepinfer_core.api import (
    Dispatch,
    ExpertOffload,
    Experts,
    Gemm,
    MovableExperts,
    Rewritable,
    Target,
)
from deepinfer_offload.dispatch import Load, OffloadingDispatch
from deepinfer_offload.host_buffers import HostBuffers
from deepinfer_offload.plan import MemoryPlan
from deepinfer_offload.slots import move_into

# A sweep moves bytes about a tenth faster than a gather. With so many picks for each expert, less
# than a tenth go unpicked, even if routing is uneven.
SWEEP_PICKS = 4


@dataclass(eq=False)
class _Slot:
    memory: Tensor
    holds: _Layer | None = None
    """The layer that a sweep has brought, or is bringing. It is forgotten when the pass ends."""
    arrival: Any = None
    """The event of a copy that the engine's queue has not yet waited for."""
    released: Any = None
    """The event after which nothing that is queued uses the slot."""


@dataclass(eq=False)
class _Layer:
    experts: MovableExperts
    slot: _Slot
    count: int
    kept: int
    resident: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """For each tensor, the slot's first rows and their source on the device."""
    streamed: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """The other rows, and their source on the host."""
    following: weakref.ref[_Layer] | None = None
    """The layer that last came after this one. A wrong guess costs only time."""


class HostOffload(ExpertOffload):
    def __init__(self, target: Target, plan: MemoryPlan) -> None:
        assert target.platform.host_link
        super().__init__(plan.residency)
        self._plan = plan
        self._link, self._device = target.platform.host_link, target.platform.device
        self._buffers, self._ranks = HostBuffers(target, plan), target.ranks
        self._slots: list[_Slot] = []
        self._pool: dict[object, deque[_Layer]] = defaultdict(deque)
        self._turns = count()
        self._in_pass = self._profiling = False
        self._previous: _Layer | None = None

    def stats(self) -> dict[str, int]:
        return {"streamed_experts": int(self._reported)}

    def check(self) -> None:
        self._buffers.check()

    def wrap(self, dispatch: Dispatch) -> Dispatch:
        self._buffers.promise()
        self._link.prepare()
        for _ in range(self._plan.slots):
            self._slots.append(_Slot(torch.empty(0, dtype=torch.uint8, device=self._device)))
        # The device counts, since a graph's replay runs no Python.
        self._fetched = torch.zeros(1, dtype=torch.int64, device=self._device)
        self._reported = self._link.allocate(8).view(torch.int64).zero_()
        return OffloadingDispatch(dispatch, self._experts)

    @contextmanager
    def profile_run(self) -> Iterator[None]:
        """Every pick goes to one expert, which takes the same memory and no time on the link."""
        self._profiling = True
        try:
            yield
        finally:
            self._profiling = False

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        """No copy outlasts a pass, since a graph may follow that uses the slots unannounced."""
        self._in_pass, start = True, self._link.mark()
        for slot in self._slots:
            slot.released = start
        try:
            yield
        finally:
            if self._previous:  # A pass over long prompts may end early, and the next one too.
                self._previous.following = None
            self._in_pass, self._previous = False, None
            for slot in self._slots:
                self._await(slot)
                slot.holds = None
        self._reported.copy_(self._fetched, non_blocking=True)

    def _experts(self, held: Sequence[int], load: Load, gemm: Gemm) -> Experts:
        pack = self._pooled if self._buffers.is_pool else self._pack
        layer = pack(held, load, gemm, self._next_slot())

        def run(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
            return self._run(layer, x, expert_ids, weights)

        # Sleep frees these. New weights may call for other kernels, so they replace the operation.
        tensors = [layer.slot.memory, *(source for _, source in layer.resident)]
        return Rewritable(run, tensors, kernel=object())

    def _pack(self, held: Sequence[int], load: Load, gemm: Gemm, slot: _Slot) -> _Layer:
        weights = load(held)
        kept = self._plan.resident(len(held), weights.skipped)
        experts = gemm.movable_experts(weights)
        del weights  # Loading has no room for them beside the copies below.
        layer = _Layer(experts, slot, len(held), kept)
        for rows in move_into(slot.memory, experts):
            resident, streamed = rows[: layer.kept], rows[layer.kept :]
            if layer.kept:
                layer.resident.append((resident, resident.clone()))
            if len(streamed):
                layer.streamed.append((streamed, self._buffers.keep(streamed)))
        return layer

    def _pooled(self, held: Sequence[int], load: Load, gemm: Gemm, slot: _Slot) -> _Layer:
        """Once a benchmark's pool is full, a layer repeats an earlier one of its shape."""
        first = load(held[:1])
        alike = self._pool[slot, len(held), first.down.shape, first.skipped]
        if not (alike and self._buffers.full):
            alike.append(self._pack(held, load, gemm, slot))
            return alike[-1]
        alike.rotate()
        return replace(alike[0], resident=[(rows, own.clone()) for rows, own in alike[0].resident])

    def _next_slot(self) -> _Slot:
        return self._slots[next(self._turns) % len(self._slots)]

    def _run(self, layer: _Layer, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        slot, picks = layer.slot, expert_ids.numel()
        if self._ranks and self._ranks.same_shapes:  # The rows have room for every rank's picks.
            picks //= self._ranks.size
        if self._profiling:
            expert_ids, picks = torch.full_like(expert_ids, layer.count - 1), 0
        if self._in_pass:
            if self._previous and self._previous is not layer:
                self._previous.following = weakref.ref(layer)
            self._previous = layer
            if picks >= SWEEP_PICKS * layer.count:
                self._sweep(layer)
                following = layer.following and layer.following()
                if following and following.slot is not slot:
                    self._sweep(following)

        self._await(slot)
        if slot.holds is layer:
            for rows, source in layer.resident:
                rows.copy_(source)
        else:
            self._gather(layer, expert_ids)
        layer.experts.refresh()
        outputs = layer.experts(x, expert_ids, weights)
        if self._in_pass:
            slot.released = self._link.mark()
        return outputs

    def _sweep(self, layer: _Layer) -> None:
        if (slot := layer.slot).holds is not layer:
            slot.holds = layer
            slot.arrival = self._link.copy(layer.streamed, after=slot.released)
            self._fetched += layer.count - layer.kept

    def _await(self, slot: _Slot) -> None:
        if slot.arrival is not None:
            self._link.wait(slot.arrival)
            slot.arrival = None

    def _gather(self, layer: _Layer, expert_ids: Tensor) -> None:
        layer.slot.holds = None
        # For an id of -1 a backend may read the first expert, and take indices from it.
        marks = expert_ids.new_zeros(layer.count)
        marks.index_fill_(0, expert_ids.flatten().clamp(min=0).long(), 1)
        resident, streamed = marks[: layer.kept], marks[layer.kept :]
        for pairs, wanted in ((layer.streamed, streamed), (layer.resident, resident)):
            for rows, source in pairs:
                self._link.gather(rows, source, wanted)
        self._fetched += streamed.sum()
