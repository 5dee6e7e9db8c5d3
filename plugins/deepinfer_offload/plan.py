"""Divides the device's memory between routed experts and the engine's work."""

from __future__ import annotations

import math
from dataclasses import dataclass

from deepinfer_core.api import Footprint, Residency, Target
from deepinfer_core.reference import host_memory
from deepinfer_offload.options import OffloadOptions

SLOTS = 2
# While a layer is loaded, the device holds it as stored, as packed, and in part once more.
LOADING_LAYERS = 2.5
# Shares of the device's memory. With less than the first beside its weights, an engine cannot run.
LEAST_WORK, LITTLE_WORK = 0.03, 0.1
# A step of the usual size and one long sequence take about this much, on a device of any size.
STEP_BYTES = 9e9
# Of what the other weights leave. Beyond this, a step takes longer to compute than to stream.
MOST_WORK = 0.7
FEW_SEQUENCES = 64
# The plan counts on this share of the host's memory. A table is locked only with room beside it.
HOST_SHARE, TABLE_ROOM = 0.93, 1.18


@dataclass(frozen=True)
class MemoryPlan:
    residency: Residency
    footprint: Footprint
    objection: str | None = None
    """Why all the experts should stay on the device."""

    @property
    def slots(self) -> int:
        return round(self.residency.slots / self.footprint.layer)

    def resident(self, experts: int, skipped: bool = False) -> int:
        """Return how many of a layer's stay. With equal shares, the link is busy at every layer.

        But layers that prompts skip come first: they have no arithmetic to hide a copy behind.
        """
        room, first = self.residency.resident, self.footprint.skipped if self.slots else 0
        room, size = (room, first) if skipped else (room - first, self.footprint.experts - first)
        return min(max(int(experts * room / size), 0), experts)


def plan(target: Target, footprint: Footprint) -> MemoryPlan:
    settings, platform, experts = target.settings, target.platform, footprint.experts
    memory = platform.memory()
    room = memory.free - footprint.dense
    if platform.default_kv_cache_tokens is None and not settings.kv_cache_tokens:
        room -= (1 - settings.gpu_memory_utilization) * memory.total
    most = room - LEAST_WORK * _scale(target, memory.total, memory.free)

    def refuse(reason: str) -> MemoryPlan:
        return MemoryPlan(Residency(experts), footprint, reason)

    given = settings.resident_experts_gb
    budget = most if given is None else min(most, given * 1e9)
    if experts <= budget or not experts:
        return refuse("all the experts fit")
    wanted_slots = SLOTS
    if given is None:
        work = LITTLE_WORK * _scale(target, memory.total, memory.free)
        share = (settings.max_num_seqs or math.inf) / FEW_SEQUENCES
        if platform.host_link:
            work = max(work * min(share, 1), min(STEP_BYTES, MOST_WORK * room))
        if share <= 1:
            wanted_slots = 1  # So few sequences seldom sweep, and gain more from resident experts.
        else:
            # A batch's throughput rises with the memory for work, and one request's speed falls.
            # Their product is largest where that memory equals what the experts lack.
            wanted = min(experts - room, MOST_WORK * room)
            if platform.host_link:
                # Each byte for work sends one to the host. Its tables come first if they can stay.
                unplaced = experts + SLOTS * footprint.layer - room
                spare = (lockable - unplaced for lockable in _lockable(target, footprint))
                wanted = min(wanted, next((each for each in spare if each >= work), work))
            work = max(work, wanted)
        budget = room - work

    if platform.host_link is None:
        if most <= 0:
            return refuse("the other weights do not fit")
        if not platform.has_own_memory:  # The page cache needs room too, and so do other ranks.
            budget /= 1 if given is not None else 2 * footprint.local_ranks
        resident = max(0, budget)
        return MemoryPlan(Residency(resident, in_files=experts - resident), footprint)
    most = min(most, memory.free - footprint.dense - LOADING_LAYERS * footprint.layer)
    # With one slot, no layer can be fetched while another runs.
    slots = min(wanted_slots, int(most // footprint.layer)) * footprint.layer
    if slots <= 0:
        return refuse("the other weights and the room to load a layer's experts do not fit")
    resident = max(0, min(budget, most) - slots)
    return MemoryPlan(Residency(resident, slots, locked=experts - resident), footprint)


def _lockable(target: Target, footprint: Footprint) -> list[float]:
    """Return the host memory for one rank's experts: beside the tables, and without them.

    What is free would depend on how far the other ranks have got.
    """
    if target.settings.plugins.options("offload", OffloadOptions).pool_gb:
        return [math.inf]
    host, ranks = HOST_SHARE * host_memory().total, footprint.local_ranks
    return [(host - tables) / ranks for tables in (TABLE_ROOM * footprint.tables, 0)]


def _scale(target: Target, total: int, free: int) -> int:
    """The host's memory is shared with other programs, so there only what is free counts."""
    return total if target.platform.has_own_memory else free
