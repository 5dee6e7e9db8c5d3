"""What a step costs on this device, timed on the steps that the engine really runs."""

from __future__ import annotations

from collections import defaultdict, deque
from statistics import median

import numpy as np
from numpy.typing import NDArray

# A size's cost is the median of this many steps.
SAMPLES = 3
# After this many steps the curve is measured afresh, since its shape changes with the contexts.
LIFETIME = 1024
# How far one step may pull the whole curve towards its own time.
PULL = 0.25
# The same for its own size's cost, if the step before it had another size.
OWN_PULL = 0.2
# Kernels work in tiles, so a slightly smaller step can be this much cheaper than in proportion.
TILE_SAVING = 0.9


class CostCurve:
    """Seconds for a step by its number of tokens, at about one number of sequences.

    Sizes are timed at different moments, between which contexts grow and clocks change. So a size
    keeps its cost relative to a level, and steps of sizes that are already known move the level.
    A change of size also compares the two, which mends what a few unlucky trials got wrong.

    A size that has not been timed is as cheap as it could be, which is what makes the schedule try
    it: more tokens may cost nothing, and fewer may save in proportion and a little more.
    """

    def __init__(self) -> None:
        self._level = 1.0
        self._steps = 0
        self._last_size = 0
        self._trials: defaultdict[int, list[float]] = defaultdict(list)
        self._known: dict[int, float] = {}
        self._drafting: deque[float] = deque(maxlen=SAMPLES)

    @property
    def drafting_seconds(self) -> float:
        return median(self._drafting) * self._level if self._drafting else 0.0

    def seconds(self, sizes: NDArray[np.int64]) -> NDArray[np.float64]:
        if not self._known:
            return np.ones(len(sizes))
        known, costs = np.array(list(self._known.items())).T
        shares = sizes[:, None] / known
        bounds = (costs * np.where(shares < 1, TILE_SAVING * shares, 1)).max(axis=1)
        pairs = zip(sizes.tolist(), bounds.tolist(), strict=True)
        return np.array([self._level * self._known.get(size, bound) for size, bound in pairs])

    def record(self, size: int, seconds: float, drafting_seconds: float | None) -> None:
        self._steps += 1
        if self._steps % LIFETIME == 0:
            self._known.clear()
            self._trials.clear()
        if size in self._known:
            surprise = min(max(seconds / (self._level * self._known[size]), 0.5), 2)
            self._level *= surprise**PULL
            if size != self._last_size:
                self._known[size] *= surprise**OWN_PULL
        elif seconds > 0:
            self._trials[size].append(seconds / self._level)
            if len(self._trials[size]) == SAMPLES:
                self._known[size] = median(self._trials.pop(size))
        self._last_size = size
        if drafting_seconds is not None:
            self._drafting.append(drafting_seconds / self._level)
