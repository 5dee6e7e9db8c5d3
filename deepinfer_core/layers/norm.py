"""Normalisation."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from deepinfer_core.api import BuildContext
from deepinfer_core.layers.module import Parameter


class RMSNorm(Parameter):
    """`data` is the gain. A `divisor` of the result is folded into it, which spares a pass.

    With an `offset`, the gain is that plus the stored weight, and is kept in float32. `gain`
    ends the tensor's name.
    """

    def __init__(
        self,
        name: str,
        width: int,
        eps: float,
        *,
        gain: str = "weight",
        offset: float = 0,
        divisor: float = 1,
        stored: str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(f"{name}.{gain}", width, stored=stored, dtype=dtype)
        self.eps, self.offset, self.divisor = eps, offset, divisor
        if offset:
            self.dtype, self.spec = torch.float32, replace(self.spec, dummy=1 - offset)

    def read(self, context: BuildContext) -> Tensor:
        gain = super().read(context)
        if self.offset:
            gain = gain + self.offset
        return gain if self.divisor == 1 else gain / self.divisor

    def bind(self, context: BuildContext) -> None:
        super().bind(context)
        self._ops = context.backends.layer_ops

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.rms_norm(x, self.data, self.eps)

    def add(self, x: Tensor, residual: Tensor, scale: float = 1.0) -> tuple[Tensor, Tensor]:
        """Return the norm of `residual + scale * x`, and that sum. Both inputs may be reused."""
        return self._ops.add_rms_norm(x, residual, self.data, self.eps, scale=scale)

    def add_normalized(self, x: Tensor, norm: RMSNorm, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Like `add`, for `norm(x)`."""
        if norm.eps != self.eps:
            return self.add(norm(x), residual)
        return self._ops.sandwich_norm(x, norm.data, residual, self.data, self.eps)
