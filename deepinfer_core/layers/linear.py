"""Products with one matrix."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from deepinfer_core.api import (
    BuildContext,
    Layer,
    MatrixKind,
    TensorGroup,
    TensorSpec,
    WeightFormat,
)
from deepinfer_core.layers.matrix import Matrix, Plain
from deepinfer_core.layers.module import Operation
from deepinfer_core.layers.share import Share


class Linear(Operation):
    """One product with all the matrices of `outputs`, which gives each one's name and width.

    `stored` is the type that the checkpoint must have. With `out_dtype=torch.float32` the result
    is not rounded to the engine's type.
    """

    _share: Share | None = None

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

    def split(self, group: TensorGroup) -> None:
        if self.weight.splits:
            self._share = Share(group, self.weight.rows)
            self.weight.keep(self._share.rows)

    def keep(self, *runs: range) -> None:
        """In place of `split`: give only these outputs, and leave gathering to the parent."""
        self.weight.keep(*runs)
        self._share, self.widths = None, list(map(len, runs))

    def make(self, context: BuildContext) -> Layer:
        weight, bias, share = self.weight.read_kept(context), None, self._share
        if self._biases:
            bias = self.weight.cut_rows(context.weights.load(*self._biases, dtype=context.dtype))
        product = context.backends.gemm.linear(weight, bias=bias, out_dtype=self.out_dtype)
        return share.gathering(product) if share else product

    def __call__(self, x: Tensor) -> Tensor:
        return self.run(x)
