"""Plans which expert each slot should hold, so that the busiest rank has as little as can be.

A *placement* gives the expert of each slot. An expert's load is shared evenly by its copies.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

# A swap that takes less than this share off the busiest rank is not worth its two moves.
MIN_RELIEF = 1e-3


def rank_loads(load: Floats, placement: Integers, slot_ranks: Integers) -> Floats:
    shares = (load / np.bincount(placement))[placement]
    return np.bincount(slot_ranks, shares).astype(np.float64)


def rebalance_experts(
    load: Floats, placement: Integers, slot_ranks: Integers, nodes: Integers
) -> Integers:
    """Improve on a placement with few moves. `nodes` gives the node of each rank.

    A new copy goes to a node that has the expert, if a spare slot there can take it. Experts change
    slots across nodes only when no swap within one helps the busiest rank.
    """
    placement = _recopy(load, placement, slot_ranks, nodes)
    shares = load / np.bincount(placement)
    for _ in range(len(placement)):
        swap = _best_swap(shares, placement, slot_ranks, nodes)
        if swap is None:
            break
        placement[swap] = placement[swap[::-1]]
    return placement


def moves(
    old: Integers, new: Integers, slot_ranks: Integers, nodes: Integers
) -> list[tuple[int, int]]:
    """Return each changed slot after the nearest slot that held its new expert."""

    def source(slot: int) -> int:
        holders = np.flatnonzero(old == new[slot])
        ranks, rank = slot_ranks[holders], slot_ranks[slot]
        return int(holders[np.argmin(1 * (ranks != rank) + (nodes[ranks] != nodes[rank]))])

    return [(source(slot), slot) for slot in np.flatnonzero(old != new).tolist()]


def _recopy(load: Floats, placement: Integers, slot_ranks: Integers, nodes: Integers) -> Integers:
    """Give the spare slots to the experts whose copies have the most to do."""
    wanted, most = np.ones(len(load), np.int64), len(np.unique(slot_ranks))
    for _ in range(len(placement) - len(load)):
        wanted[np.argmax(np.where(wanted < most, load / wanted, -1))] += 1

    placement, shares = placement.copy(), load / wanted
    surplus = np.bincount(placement) - wanted
    missing = np.repeat(np.arange(len(load)), (-surplus).clip(min=0))
    for expert in missing[np.argsort(-shares[missing], kind="stable")]:
        spare = np.flatnonzero(surplus[placement] > 0)
        ranks, holders = slot_ranks[spare], slot_ranks[placement == expert]
        rest = np.bincount(slot_ranks, shares[placement])[ranks] - shares[placement[spare]]
        abroad = ~np.isin(nodes[ranks], nodes[holders])
        # The last key counts most: a second copy on one rank would relieve nobody.
        slot = spare[np.lexsort((rest, abroad, np.isin(ranks, holders)))[0]]
        surplus[placement[slot]] -= 1
        placement[slot] = expert
    return placement


def _best_swap(
    shares: Floats, placement: Integers, slot_ranks: Integers, nodes: Integers
) -> list[int] | None:
    totals = np.bincount(slot_ranks, shares[placement])
    busiest = np.argmax(totals)
    own = np.flatnonzero(slot_ranks == busiest)
    if not len(own):
        return None
    # [own slots, all slots]: what the busier of the two ranks would have after the swap.
    shift = shares[placement[own], None] - shares[placement]
    peaks = np.maximum(totals[busiest] - shift, totals[slot_ranks] + shift)
    # Two copies on one rank would waste a slot.
    holds = np.zeros((len(totals), len(shares)), bool)
    holds[slot_ranks, placement] = True
    peaks[holds[busiest, placement] | holds[slot_ranks, placement[own, None]]] = np.inf

    for candidates in (np.where(nodes[slot_ranks] == nodes[busiest], peaks, np.inf), peaks):
        index, slot = np.unravel_index(np.argmin(candidates), peaks.shape)
        if candidates[index, slot] < totals[busiest] * (1 - MIN_RELIEF):
            return [int(own[index]), int(slot)]
    return None
