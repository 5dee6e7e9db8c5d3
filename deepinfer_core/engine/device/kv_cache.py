"""The tensors of the KV cache, and of any other state that the model has declared."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from deepinfer_core.api import Platform, StateSpec
from deepinfer_core.engine.device.upload import upload
from deepinfer_core.engine.kv_transfer.entries import StateItems
from deepinfer_core.engine.scheduler import Capacity
from deepinfer_core.engine.sequence import SchedulerOutput


class KVCache:
    """The model writes it. The engine only copies whole pages, rows and snapshots."""

    def __init__(
        self, platform: Platform, capacity: Capacity, specs: Mapping[str, StateSpec]
    ) -> None:
        self._platform = platform
        items = {True: 1 + capacity.num_pages, False: capacity.num_rows + capacity.num_snapshots}
        self.tensors = {
            name: torch.zeros(
                items[spec.paged], *spec.shape, dtype=spec.dtype, device=platform.device
            )
            for name, spec in specs.items()
        }
        self.paged, self.per_sequence = (
            StateItems(platform, [self.tensors[key] for key in specs if specs[key].paged == paged])
            for paged in (True, False)
        )

    def update(self, scheduled: SchedulerOutput) -> None:
        """Save and restore snapshots, and write what has arrived from outside the device."""
        for copies in (scheduled.saves, scheduled.restores):
            if copies:
                sources, targets = upload(self._platform, np.transpose(copies))
                for tensor in self.per_sequence.tensors:
                    tensor[targets] = tensor[sources]
        self.per_sequence.write(scheduled.arrived_rows)
        self.paged.write(scheduled.arrived_pages)
