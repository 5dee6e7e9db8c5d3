"""The tensors of the KV cache, and of any other state that the model has declared."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from deepinfer_core.api import Platform, StateSpec
from deepinfer_core.engine.capacity import Capacity
from deepinfer_core.engine.device.upload import upload
from deepinfer_core.engine.sequence import SchedulerOutput

# State moves in pieces of about this size, which bounds the device's scratch memory.
PIECE_BYTES = 32 << 20
# An item of this size is worth a launch of its own, which spares it the way through scratch memory.
LARGE_BYTES = 4 << 20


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
        """Copy pages and snapshots, and write what has arrived from outside the device."""
        self.paged.copy(scheduled.page_copies)
        self.per_sequence.copy(scheduled.saves)
        self.per_sequence.copy(scheduled.restores)
        self.per_sequence.write(scheduled.arrived_rows)
        self.paged.write(scheduled.arrived_pages)


class StateItems:
    """Pages, or else rows and snapshot slots. An item's payload is its part of every tensor."""

    def __init__(self, platform: Platform, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self._platform = platform
        self._widths = [tensor[0].nbytes for tensor in tensors]
        self.item_bytes = sum(self._widths)
        self._piece = max(1, PIECE_BYTES // max(1, self.item_bytes))

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Queue copies from each first item to its second. No item is both."""
        if not pairs:
            return
        indices = upload(self._platform, np.transpose(pairs))
        for tensor, width in zip(self.tensors, self._widths, strict=True):
            pieces = pairs if width >= LARGE_BYTES else indices.split(PIECE_BYTES // width, dim=1)
            for source, target in pieces:
                tensor[target] = tensor[source]

    def read(self, items: Sequence[int]) -> Callable[[], list[memoryview]]:
        """Queue copies to the host. Any thread may call the result, which waits for them."""
        downloads = []
        for first in range(0, len(items), self._piece):
            index = self._platform.upload(torch.tensor(items[first : first + self._piece]))
            parts = [tensor.index_select(0, index).view(len(index), -1) for tensor in self.tensors]
            joined = torch.cat([part.view(torch.uint8) for part in parts], dim=1)
            downloads.append(self._platform.download([joined]))
        return lambda: [row.data for wait in downloads for row in wait()[0].numpy()]

    def write(self, payloads: Sequence[tuple[memoryview, int]]) -> None:
        """Queue copies of payloads into the items beside them."""
        for first in range(0, len(payloads), self._piece):
            piece, items = zip(*payloads[first : first + self._piece], strict=True)
            index = self._platform.upload(torch.tensor(items))
            joined = self._platform.upload(torch.from_numpy(np.stack(piece)))
            for tensor, part in zip(self.tensors, joined.split(self._widths, dim=1), strict=True):
                aligned = part.clone(memory_format=torch.contiguous_format)
                tensor[index] = aligned.view(tensor.dtype).view(-1, *tensor.shape[1:])
