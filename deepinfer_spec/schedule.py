"""Confidence-scheduled verification: each step takes the budget with the most tokens a second."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from deepinfer_core.api import Budgets, DraftPolicy, Outcome, Platform
from deepinfer_spec.calibration import Calibration
from deepinfer_spec.costs import CostCurve

# The share of time that may be lost to finding out whether drafts would pay again.
PROBING_SHARE = 0.01
# The weight of the newest step in what is expected of the next.
NEWEST_WEIGHT = 0.2
POINTS_PER_DRAFT = 8
# A step with drafts is taken to cost at least this much more than one without. Otherwise one
# unlucky timing of the latter would make drafts look free, and it would never be timed again.
LEAST_EXTRA_COST = 0.03


class _Choice(NamedTuple):
    budget: int
    loss: float
    """The time that it wastes, in steps without drafts. Negative if it saves time."""


class ConfidenceSchedule(DraftPolicy):
    """The device shares a budget out by this step's chances. The host, which runs ahead of the
    device, has to set that budget by the chances of earlier steps."""

    def __init__(self, platform: Platform, calibration: Calibration, max_drafts: int) -> None:
        self._calibration = calibration
        self._runs_ahead = platform.device.type != "cpu" or platform.supports_graphs
        self._costs: defaultdict[int, CostCurve] = defaultdict(CostCurve)
        self._drafts_each = np.linspace(0, max_drafts, POINTS_PER_DRAFT * max_drafts + 1)
        self._recent_gains: NDArray[np.float64] | None = None
        self._expected = _Choice(0, 0.0)
        self._allowance = 0.0

    def wants_drafts(self, budgets: Budgets) -> bool:
        gains = self._drafts_each if self._recent_gains is None else self._recent_gains
        self._expected = self._best(budgets, gains)
        self._allowance += PROBING_SHARE
        if self._expected.loss > self._allowance:
            return False
        self._allowance = 0.0
        return True

    def budget(self, budgets: Budgets, chances: Tensor) -> int:
        if self._runs_ahead:
            return self._expected.budget
        return self._best(budgets, self._gains(chances.numpy())).budget

    def learn(self, outcome: Outcome) -> None:
        self._calibration.learn(outcome)
        if outcome.seconds is not None:
            curve = self._curve(outcome.sequences)
            curve.record(outcome.size, outcome.seconds, outcome.drafting_seconds)
        if len(outcome.chances):
            gains = self._gains(outcome.chances)
            earlier = gains if self._recent_gains is None else self._recent_gains
            self._recent_gains = earlier + NEWEST_WEIGHT * (gains - earlier)

    def _curve(self, sequences: int) -> CostCurve:
        return self._costs[(sequences - 1).bit_length()]

    def _gains(self, chances: ArrayLike) -> NDArray[np.float64]:
        """Return the drafts accepted for each sequence, by `_drafts_each` verified for each."""
        sequences = np.shape(chances)[0]
        sums = np.append(0, np.sort(chances, axis=None)[::-1].cumsum()) / sequences
        return np.asarray(np.interp(self._drafts_each, np.arange(len(sums)) / sequences, sums))

    def _best(self, budgets: Budgets, gains: NDArray[np.float64]) -> _Choice:
        counts, sizes = np.array(list(budgets.sizes.items())).T
        curve = self._curve(budgets.sequences)
        tokens_each = 1 + np.interp(counts / budgets.sequences, self._drafts_each, gains)
        seconds = curve.seconds(sizes)
        seconds[1:] = np.maximum(seconds[1:], (1 + LEAST_EXTRA_COST) * seconds[0])
        steps = (seconds + curve.drafting_seconds) / seconds[0]
        best = np.argmax(tokens_each / steps)
        return _Choice(int(counts[best]), float(steps[best] - tokens_each[best]))
