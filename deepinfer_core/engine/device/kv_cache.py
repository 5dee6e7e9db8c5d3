"""The tensors of the KV cache, and of any other state that the model has declared."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepinfer_core.api import Platform, StateSpec
from deepinfer_core.engine.capacity import Capacity
from deepinfer_core.engine.device.upload import upload
from deepinfer_core.engine.sequence import SchedulerOutput, WindowPage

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
        groups = capacity.windows.groups if capacity.windows else ()
        others = [name for name in specs if not any(name in group for group in groups)]
        if capacity.windows:
            shape = items[True], capacity.windows.page_bytes
            pages = torch.zeros(shape, dtype=torch.uint8, device=platform.device)
            self.tensors = _side_by_side(pages, specs, [others, *groups])
        else:
            self.tensors = {
                name: torch.zeros(
                    items[spec.paged], *spec.shape, dtype=spec.dtype, device=platform.device
                )
                for name, spec in specs.items()
            }
        self.paged, self.per_sequence = (
            StateItems(platform, [self.tensors[key] for key in others if specs[key].paged == paged])
            for paged in (True, False)
        )
        self.windows = WindowItems(
            [StateItems(platform, [self.tensors[name] for name in group]) for group in groups]
        )
        self.companions: StateItems | WindowItems = self.windows if groups else self.per_sequence
        """What a prefix hit needs beside its pages."""

    def update(self, scheduled: SchedulerOutput) -> None:
        """Copy pages and snapshots, and write what has arrived from outside the device."""
        self.paged.copy(scheduled.page_copies)
        self.windows.copy(scheduled.window_copies)
        self.per_sequence.copy(scheduled.saves)
        self.per_sequence.copy(scheduled.restores)
        self.per_sequence.write(scheduled.arrived_rows)
        self.paged.write(scheduled.arrived_pages)
        self.windows.write(scheduled.arrived_window_pages)


def _side_by_side(
    pages: Tensor, specs: Mapping[str, StateSpec], groups: Sequence[Sequence[str]]
) -> dict[str, Tensor]:
    """Divide each page's bytes among the state of a group, anew for each group."""
    tensors = {}
    for group in groups:
        bounds = pairwise(accumulate((specs[name].item_bytes for name in group), initial=0))
        for name, (start, end) in zip(group, bounds, strict=True):
            spec = specs[name]
            tensors[name] = pages[:, start:end].view(spec.dtype).unflatten(1, spec.shape)
    return tensors


class WindowItems:
    """Like `StateItems`, for window pages. A payload is those of all its groups."""

    def __init__(self, groups: Sequence[StateItems]) -> None:
        self._groups = groups
        self.item_bytes = sum(group.item_bytes for group in groups)

    def copy(self, pairs: Sequence[tuple[WindowPage, WindowPage]]) -> None:
        for index, group in enumerate(self._groups):
            group.copy([(source[index], target[index]) for source, target in pairs])

    def read(self, items: Sequence[Any]) -> Callable[[], list[memoryview]]:
        waits = [
            group.read([at[index] for at in items]) for index, group in enumerate(self._groups)
        ]
        return lambda: [
            memoryview(b"".join(parts)) for parts in zip(*(wait() for wait in waits), strict=True)
        ]

    def write(self, payloads: Sequence[tuple[memoryview, WindowPage]]) -> None:
        start = 0
        for index, group in enumerate(self._groups):
            end = start + group.item_bytes
            group.write([(payload[start:end], at[index]) for payload, at in payloads])
            start = end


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
        if not self.tensors:
            return lambda: [memoryview(b"")] * len(items)
        downloads = []
        for first in range(0, len(items), self._piece):
            index = self._platform.upload(torch.tensor(items[first : first + self._piece]))
            parts = [tensor.index_select(0, index).view(len(index), -1) for tensor in self.tensors]
            joined = torch.cat([part.view(torch.uint8) for part in parts], dim=1)
            downloads.append(self._platform.download([joined]))
        return lambda: [row.data for wait in downloads for row in wait()[0].numpy()]

    def write(self, payloads: Sequence[tuple[memoryview, int]]) -> None:
        """Queue copies of payloads into the items beside them."""
        for first in range(0, len(payloads) if self.tensors else 0, self._piece):
            piece, items = zip(*payloads[first : first + self._piece], strict=True)
            index = self._platform.upload(torch.tensor(items))
            joined = self._platform.upload(torch.from_numpy(np.stack(piece)))
            for tensor, part in zip(self.tensors, joined.split(self._widths, dim=1), strict=True):
                aligned = part.clone(memory_format=torch.contiguous_format)
                tensor[index] = aligned.view(tensor.dtype).view(-1, *tensor.shape[1:])
