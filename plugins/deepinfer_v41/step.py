"""What the layers of one forward pass hand on to each other."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import replace

import torch
from torch import Tensor

from deepinfer_core.api import Batch, Platform, Selection
from deepinfer_v41.hyper_connection import Streams
from deepinfer_v41.replay import Replay, raise_floors
from deepinfer_v41.shared_attention import SharedAttention


class Step:
    """Its tensors have one row for each token of `batch`, which shrinks under replay."""

    streams: Streams

    def __init__(
        self,
        batch: Batch,
        attention: SharedAttention,
        replay: Replay,
        platform: Platform,
        taps: Container[int] = (),
    ) -> None:
        self._attention, self._replay, self._platform = attention, replay, platform
        self._begin(batch)
        self.is_media = batch.history[batch.token_rows, batch.positions] < 0
        self.selection: Selection | None = None
        """The latest indexer's."""
        self.candidates: Tensor | None = None
        self.engram_rows: dict[int, Callable[[], Tensor]] = {}
        """For each Engram layer still to come, what gives its rows for the step's whole batch."""
        self.wanted_taps = taps
        self.taps: dict[int, Tensor] = {}
        self.kept: Tensor | None = None
        """Where the tokens were in the step's whole batch. None: all are still here."""

    @property
    def is_empty(self) -> bool:
        return not len(self.batch.positions)

    def leave_out_early_tokens(self, layer: int, x: Tensor) -> Tensor:
        """Drop the prompt tokens that this layer need not run, from `x` too."""
        chunks = self.batch.chunks
        floors = [self._replay.floor(layer, chunk) for chunk in chunks]
        if all(floor <= chunk.floor for floor, chunk in zip(floors, chunks, strict=True)):
            return x
        batch, kept = raise_floors(self.batch, floors, self._platform)
        self._begin(batch)
        self.is_media = self.is_media[kept]
        if self.selection is not None:
            entries = self.selection.entries[kept]
            self.selection = replace(self.selection, entries=entries, blocks=None)
        if self.candidates is not None:
            self.candidates = self.candidates[kept]
        self.taps = {layer: tap[kept] for layer, tap in self.taps.items()}
        self.kept = kept if self.kept is None else self.kept[kept]
        self.streams.keep(kept)
        return x[kept]

    def _begin(self, batch: Batch) -> None:
        self.batch = batch
        floors = [0] * batch.num_decodes + [chunk.floor for chunk in batch.chunks]
        uploaded = self._platform.upload(torch.tensor(floors)) if any(floors) else None
        self.plan = self._attention.plan(batch, uploaded) if floors else None
