"""The residual stream of one forward pass."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from deepinfer_core.api import Batch
from deepinfer_core.layers.norm import RMSNorm


class ResidualStream:
    """The hidden states of a batch, which each sublayer reads and adds to.

    An addition waits for the next norm, so that a backend can do both in one pass.
    """

    def __init__(self, embeddings: Tensor, batch: Batch, plans: Mapping[Any, Any]) -> None:
        self.batch = batch
        self.plans = plans
        """What each `Attention` has worked out for this batch."""
        self.beside: dict[str, Tensor] = {}
        """Further inputs of the layers, which keep a row for each token of the stream."""
        self.in_last_layer = False
        self.tapped: list[Tensor] = []
        self._sum = embeddings
        self._pending: tuple[Tensor, float | RMSNorm] | None = None
        self._taps_next = False

    def add(self, output: Tensor, scale: float | RMSNorm = 1.0) -> None:
        """Add a sublayer's output, times a number or after a norm of its own."""
        if self._pending:
            self.read()
        self._pending = output, scale

    def scale(self, factor: Tensor) -> None:
        self._sum = self.read() * factor

    def norm(self, norm: RMSNorm) -> Tensor:
        """Return the normalised hidden states."""
        if not self._pending:
            return norm(self.read())
        (output, scale), self._pending = self._pending, None
        if isinstance(scale, RMSNorm):
            normalised, self._sum = norm.add_normalized(output, scale, self._sum)
        else:
            normalised, self._sum = norm.add(output, self._sum, scale)
        self._note_tap()
        return normalised

    def read(self) -> Tensor:
        """Return the hidden states themselves, which the next `norm` may overwrite."""
        if self._pending:
            (output, scale), self._pending = self._pending, None
            if isinstance(scale, RMSNorm):
                output, scale = scale(output), 1
            self._sum = (self._sum + (output if scale == 1 else output.float() * scale)).to(
                output.dtype
            )
        self._note_tap()
        return self._sum

    def tap(self) -> None:
        """Have a copy of the present hidden states appended to `tapped`."""
        self._taps_next = True

    def drop_unwanted(self, attended: Tensor) -> Tensor:
        """Once the last keys are cached, go on with only the tokens whose outputs are wanted."""
        wanted = self.batch.outputs
        if not self.in_last_layer or wanted is None:
            return attended
        self.in_last_layer = False
        attended, self._sum = attended[wanted], self.read()[wanted]
        self.beside = {name: rows[wanted] for name, rows in self.beside.items()}
        return attended

    def _note_tap(self) -> None:
        if self._taps_next:
            self.tapped.append(self._sum.clone())
            self._taps_next = False
