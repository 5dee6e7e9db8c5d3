"""Expert-parallel load balancing: every so many steps, move experts to even out the ranks' work."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np
import torch

from deepinfer_core.api import Placed, Platform, Settings
from deepinfer_core.distributed.parallel_state import ParallelState
from deepinfer_core.distributed.placement import (
    Floats,
    Integers,
    moves,
    rank_loads,
    rebalance_experts,
)

# What is left of an interval's counts after one more interval.
DECAY = 0.75


class _Layer:
    def __init__(self, placed: Placed) -> None:
        self.placed = placed
        self.slot_ranks = np.array(placed.slot_ranks)
        self.placement = np.arange(len(self.slot_ranks)) % len(placed.load)
        self.history = np.zeros(len(placed.load))

    def peak(self, load: Floats, placement: Integers) -> float:
        return float(rank_loads(load, placement, self.slot_ranks).max())


class ExpertLoadBalancer:
    """All ranks call it for the same steps."""

    def __init__(
        self,
        placed: Sequence[Placed],
        settings: Settings,
        parallel: ParallelState,
        platform: Platform,
    ) -> None:
        self._layers = [_Layer(each) for each in placed]
        self._interval, self._min_gain = settings.eplb_interval, settings.eplb_min_gain
        self._host, self._devices, self._platform = parallel.host, parallel.devices, platform
        # A node goes by the number of its first rank.
        node = parallel.world.rank - parallel.world.local_rank
        self._nodes = np.array(parallel.host.gather([node]))[:, 0]
        self._steps = 0
        self._stall = 0.0
        self.stats = dict.fromkeys(
            ("rebalances", "moved_experts", "rebalance_stall_ms", "expert_imbalance_permille"), 0
        )

    def tick(self) -> bool:
        """Count a step that is about to run, and return whether this has held it up."""
        self._steps += 1
        if self._steps != self._interval:
            return False
        self._steps = 0
        self._platform.synchronize()  # The steps in the queue are work, and not part of the stall.
        started = time.perf_counter()
        self._rebalance()
        self._platform.synchronize()
        self._stall += time.perf_counter() - started
        self.stats["rebalance_stall_ms"] = round(1000 * self._stall)
        return True

    def forget(self) -> None:
        self._steps = 0
        for layer in self._layers:
            layer.placed.load.zero_()
            layer.history[:] = 0

    def close(self) -> None:
        """Let go of the experts' weights."""
        self._layers.clear()

    def _rebalance(self) -> None:
        loads = self._add_up([layer.placed.load for layer in self._layers])
        # Each rank plans a share of the layers, and gives zeros for the rest.
        plans, ratios = [], []
        for index, (layer, counts) in enumerate(zip(self._layers, loads, strict=True)):
            recent, mine = counts.astype(np.float64), index % self._host.size == self._host.rank
            planned = self._plan(layer, recent) if mine else np.zeros_like(layer.placement)
            plans.append(torch.from_numpy(planned))
            if recent.any():
                ratios.append(layer.peak(recent, layer.placement) * self._host.size / recent.sum())
            layer.history = DECAY * layer.history + recent
            layer.placed.load.zero_()
        if ratios:
            self.stats["expert_imbalance_permille"] = round(1000 * float(np.mean(ratios)))
        moved = sum(map(self._move, self._layers, self._add_up(plans)))
        self.stats["moved_experts"] += moved
        self.stats["rebalances"] += bool(moved)

    def _plan(self, layer: _Layer, recent: Floats) -> Integers:
        """A plan must gain on counts that it has not seen, too: on its own, even noise does."""
        if not (layer.history.any() and recent.any()):
            return layer.placement
        planned = rebalance_experts(layer.history, layer.placement, layer.slot_ranks, self._nodes)
        gain = min(
            1 - layer.peak(load, planned) / layer.peak(load, layer.placement)
            for load in (layer.history, recent)
        )
        return planned if gain > 0 and gain >= self._min_gain else layer.placement

    def _add_up(self, tensors: list[torch.Tensor]) -> list[Integers]:
        total = self._host.add_up(torch.cat(tensors).cpu())
        return [part.numpy() for part in total.split([len(tensor) for tensor in tensors])]

    def _move(self, layer: _Layer, placement: Integers) -> int:
        pairs = moves(layer.placement, placement, layer.slot_ranks, self._nodes)
        if not pairs:
            return 0
        rank, size, owners = self._host.rank, self._host.size, layer.slot_ranks
        pairs.sort(key=lambda pair: (owners[pair[0]], owners[pair[1]]))
        sources, targets = np.transpose(pairs)
        leaving, arriving = owners[sources] == rank, owners[targets] == rank
        sent = np.bincount(owners[targets[leaving]], minlength=size).tolist()
        received = np.bincount(owners[sources[arriving]], minlength=size).tolist()
        first = int(np.searchsorted(owners, rank))

        taken, given = (
            self._platform.upload(torch.from_numpy(slots - first))
            for slots in (sources[leaving], targets[arriving])
        )
        for tensor in layer.placed.experts.tensors:
            tensor[given] = self._devices.exchange(tensor[taken], sent, received)()
        layer.placed.experts.refresh()
        layer.placement = placement
        layer.placed.place(placement.tolist())
        return len(pairs)
