"""Products with one matrix."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from deepinfer_core.api import BuildContext, Layer, MatrixKind, TensorSpec, WeightFormat
from deepinfer_core.layers.matrix import Matrix, Plain
from deepinfer_core.layers.module import Operation


class Linear(Operation):
    """One product with all the matrices of `outputs`, which gives each one's name and width.

    `stored` is the type that the checkpoint must have. With `out_dtype=torch.float32` the result
    is not rounded to the engine's type.
    """

    def __init__(
        self,
        in_features: int,
        outputs: Mapping[str, int],
        *,
        bias: bool = False,
        out_dtype: torch.dtype | None = None,
        stored: str | None = None,
        format: WeightFormat | None = None,
        kind: MatrixKind = "linear",
    ) -> None:
        self.weight = Matrix(in_features, outputs, format or Plain(stored), kind)
        biased = outputs if bias else {}
        self._biases = {f"{name}.bias": TensorSpec((n,), stored) for name, n in biased.items()}
        self.widths, self.out_dtype = list(outputs.values()), out_dtype

    def own_tensors(self) -> Mapping[str, TensorSpec]:
        return self._biases

    def make(self, context: BuildContext) -> Layer:
        weight = self.weight.read(context)
        bias = context.weights.load(*self._biases, dtype=context.dtype) if self._biases else None
        return context.backends.gemm.linear(weight, bias=bias, out_dtype=self.out_dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return self.run(x)
