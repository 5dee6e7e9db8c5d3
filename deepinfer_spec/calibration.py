"""Turns a drafter's confidences into chances, by counting how often each has been right."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from deepinfer_core.api import Outcome, Platform

# Confidences are logits. They fall into bins of this width, up to this far from 0.
BIN_WIDTH = 0.5
LIMIT = 6.0
# A bin starts as if this many drafts had borne its confidence out, and remembers this many.
PRIOR_DRAFTS = 4
REMEMBERED_DRAFTS = 256


class Calibration:
    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._claimed = 1 / (1 + np.exp(-np.arange(-LIMIT, LIMIT + BIN_WIDTH, BIN_WIDTH)))
        self._right, self._judged = np.zeros((2, len(self._claimed)))
        # Graphs read it from this fixed address.
        self._chances = torch.tensor(self._claimed, dtype=torch.float32, device=platform.device)

    def bins(self, confidences: Tensor) -> Tensor:
        clamped = confidences.nan_to_num(-LIMIT).clamp(-LIMIT, LIMIT)
        return ((clamped + LIMIT) / BIN_WIDTH).round().long()

    def chances(self, bins: Tensor) -> Tensor:
        return self._chances[bins]

    def learn(self, outcome: Outcome) -> None:
        """`outcome.notes` are the drafts' bins."""
        if (bins := outcome.notes) is None:
            return
        slots, size = np.arange(bins.shape[1]), len(self._claimed)
        self._right += np.bincount(bins[slots < outcome.right[:, None]], minlength=size)
        self._judged += np.bincount(bins[slots < outcome.judged[:, None]], minlength=size)
        fading = REMEMBERED_DRAFTS / np.maximum(self._judged, REMEMBERED_DRAFTS)
        self._right *= fading
        self._judged *= fading

        chances = (self._right + PRIOR_DRAFTS * self._claimed) / (self._judged + PRIOR_DRAFTS)
        self._chances.copy_(self._platform.upload(torch.from_numpy(chances.astype(np.float32))))
