"""What the layers of one forward pass hand on to each other, besides the residual."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from deepinfer_core.api import Batch, Platform, Selection, SparseAttention


class Step:
    """Its tensors have one row for each token of `batch`, which shrinks under replay."""

    def __init__(self, batch: Batch, attention: SparseAttention, platform: Platform) -> None:
        self._attention = attention
        self._platform = platform
        self._begin(batch)
        self.is_media = batch.history[batch.token_rows, batch.positions] < 0
        self.selection: Selection | None = None
        """The latest indexer's."""
        self.candidates: Tensor | None = None
        self.taps: dict[int, Tensor] = {}
        self.kept: Tensor | None = None
        """Where the tokens were in the step's whole batch. None: all are still here."""

    def narrow(self, batch: Batch, kept: Tensor) -> None:
        """Go on with `batch`, which holds only the tokens `kept`."""
        self._begin(batch)
        self.is_media = self.is_media[kept]
        if self.selection is not None:
            self.selection = replace(
                self.selection, entries=self.selection.entries[kept], blocks=None
            )
        if self.candidates is not None:
            self.candidates = self.candidates[kept]
        self.taps = {layer: tap[kept] for layer, tap in self.taps.items()}
        self.kept = kept if self.kept is None else self.kept[kept]

    def _begin(self, batch: Batch) -> None:
        self.batch = batch
        floors = [0] * batch.num_decodes + [chunk.floor for chunk in batch.chunks]
        uploaded = self._platform.upload(torch.tensor(floors)) if any(floors) else None
        self.plan = self._attention.plan(batch, uploaded) if floors else None
