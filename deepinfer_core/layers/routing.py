"""Notes which experts a forward pass picks, for a trainer that replays the routing."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Self

import torch
from torch import Tensor

from deepinfer_core.api import Batch

_PICKS: ContextVar[list[Tensor] | None] = ContextVar("picks", default=None)


class RoutingRecorder:
    """Within it, every `RoutedExperts` notes its picks, if the batch asks for them."""

    def __init__(self, batch: Batch) -> None:
        self._new: list[Tensor] | None = [] if batch.reports_routing else None
        self._layers: list[Tensor] = []

    def __enter__(self) -> Self:
        self._token = _PICKS.set(self._new)
        return self

    def __exit__(self, *_: object) -> None:
        _PICKS.reset(self._token)

    def end_layer(self, outputs: Tensor | None) -> None:
        """`outputs` says which of the tokens that the layer ran are the batch's. None: all."""
        if self._new:
            self._layers += [picks if outputs is None else picks[outputs] for picks in self._new]
            self._new.clear()

    def routed_experts(self) -> Tensor | None:
        """Return `Hidden.routed_experts`."""
        return torch.stack(self._layers, dim=1) if self._layers else None


def note_picks(expert_ids: Tensor) -> None:
    if (picks := _PICKS.get()) is not None:
        picks.append(expert_ids.to(torch.int16))
