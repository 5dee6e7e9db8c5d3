"""Divides the layers that have a sliding window into groups, each of which fills a page."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate

from deepinfer_core.api import StateSpec
from deepinfer_core.engine.capacity import WindowLayout

# A page that is not full wastes memory. What the window frees must have made up for that by the
# time that a sequence is so many windows long.
BREAK_EVEN_WINDOWS = 2


def lay_out_windows(state: Mapping[str, StateSpec]) -> WindowLayout | None:
    """Return None if no state is to be freed behind a window."""
    sliding = {name: spec.item_bytes for name, spec in state.items() if spec.window}
    if not sliding or not all(spec.paged for spec in state.values()):
        return None
    size = max(spec.window or 0 for spec in state.values())
    full = sum(spec.item_bytes for spec in state.values() if not spec.window)
    if not full:
        return WindowLayout(size, (tuple(sliding),), sum(sliding.values()), False)

    # A page that is a little larger than full attention needs may spare a whole group.
    least = max(full, *sliding.values())
    candidates = {least, *(total for total in accumulate(sliding.values()) if total > least)}
    layouts = (WindowLayout(size, _pack(sliding, each), each, True) for each in sorted(candidates))
    best, unfreed = min(layouts, key=_cost), BREAK_EVEN_WINDOWS * (full + sum(sliding.values()))
    return best if _cost(best) <= unfreed else None


def _cost(layout: WindowLayout) -> int:
    """Return what a sequence of the break-even length holds, for each page of one window."""
    return layout.page_bytes * (BREAK_EVEN_WINDOWS + len(layout.groups))


def _pack(sizes: Mapping[str, int], page_bytes: int) -> tuple[tuple[str, ...], ...]:
    groups: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            groups.append([])
            room = page_bytes
        groups[-1].append(name)
        room -= size
    return tuple(map(tuple, groups))
