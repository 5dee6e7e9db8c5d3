"""One rank's share of a product's outputs, under tensor parallelism.

Every rank reads a whole input and computes some of the outputs, which are then gathered. No sum
crosses ranks and no quantisation group is cut, so the bits are those of one device.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from deepinfer_core.api import Layer, Rewritable, TensorGroup

ALIGNMENT = 32


@dataclass(frozen=True)
class Share:
    """Ranks take equally many of `total` outputs, so shares overlap where those do not divide.

    Backends choose a kernel by whether a width is aligned. So a share begins at a multiple of
    `ALIGNMENT`, and its width leaves the same remainder as the whole.
    """

    group: TensorGroup
    total: int

    @property
    def rows(self) -> range:
        return range(start := self._start(self.group.rank), start + self._width)

    @property
    def is_whole(self) -> bool:
        return self._width == self.total

    def gather(self, outputs: Tensor) -> Tensor:
        """From each rank's [T, len(rows)] to [T, total]."""
        size, step = self.group.size, self._step
        if self.is_whole:
            return outputs
        if size * self._width == self.total:
            return self.group.join(outputs)
        parts = self.group.gather(outputs)
        ends = [min(rank * step, self.total - self.total % ALIGNMENT) for rank in range(size)]
        spans = enumerate(zip(ends, [*ends[1:], self.total], strict=True))
        pieces = [parts[r, :, a - self._start(r) : b - self._start(r)] for r, (a, b) in spans]
        return torch.cat(pieces, dim=1)

    def gathering(self, layer: Layer) -> Layer:
        """Return a layer that gives all the outputs, of which this one gives `rows`."""
        return Rewritable.of(lambda x: self.gather(layer(x)), layer)

    @property
    def _step(self) -> int:
        return -(-(self.total // ALIGNMENT) // self.group.size) * ALIGNMENT

    @property
    def _width(self) -> int:
        return self._step + self.total % ALIGNMENT

    def _start(self, rank: int) -> int:
        return min(rank * self._step, self.total - self._width)
