"""From stored tensors to the backends' operations."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from deepinfer_core.api import BuildContext, Layer, Weight
from deepinfer_core.reference.quantize import weight_values
from deepinfer_v41.config import Config


@dataclass(frozen=True)
class Loader:
    """Reads the tensors under one prefix. Matrices that are named together are joined by rows."""

    config: Config
    context: BuildContext
    prefix: str = ""

    @property
    def quantizes(self) -> bool:
        return self.context.dtype != torch.float32

    def under(self, prefix: str) -> Loader:
        return replace(self, prefix=self.prefix + prefix)

    def tensor(self, *names: str, dtype: torch.dtype | None = None) -> Tensor:
        full_names = (self.prefix + name for name in names)
        return self.context.weights.load(*full_names, dtype=dtype or self.context.dtype)

    def plain(self, *names: str, float32: bool = False, bias: bool = False) -> Layer:
        """Return the product with bfloat16 matrices. `float32` keeps its result unrounded."""
        return self.context.backends.gemm.linear(
            Weight(self.tensor(*(f"{name}.weight" for name in names))),
            bias=self.tensor(*(f"{name}.bias" for name in names)) if bias else None,
            out_dtype=torch.float32 if float32 else None,
        )

    def quantized(self, *names: str) -> Layer:
        return self.context.backends.gemm.linear(self.weight(*names))

    def weight(
        self, *names: str, format: Literal["fp8", "fp4"] = "fp8", stack: int | None = None
    ) -> Weight:
        """Return a quantised matrix, or so many stacked ones. In float32 they are dequantised."""

        def read(suffix: str) -> Tensor:
            joined = self.context.weights.load(*(f"{self.prefix}{n}.{suffix}" for n in names))
            return (joined if stack is None else joined.unflatten(0, (stack, -1))).view(torch.uint8)

        stored = Weight(read("weight"), format, read("scale"))
        return stored if self.quantizes else Weight(weight_values(stored))
