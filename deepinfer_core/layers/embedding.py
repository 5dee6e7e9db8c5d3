"""From tokens to vectors, and from vectors to logits."""

from __future__ import annotations

import torch
from torch import Tensor

from deepinfer_core.api import BuildContext, Cost, Layer, Weight, Work
from deepinfer_core.layers.matrix import Matrix, Plain
from deepinfer_core.layers.module import Operation, Parameter


class Embedding(Parameter):
    def __init__(
        self, name: str, vocab_size: int, width: int, *, scale: float = 1, stored: str | None = None
    ) -> None:
        super().__init__(f"{name}.weight", vocab_size, width, stored=stored)
        self.scale = scale

    def __call__(self, token_ids: Tensor) -> Tensor:
        vectors = self.data.index_select(0, token_ids)
        return vectors if self.scale == 1 else vectors * self.scale


class LMHead(Operation):
    """Gives float32 logits. A head that is `tied` to an embedding has no tensor of its own."""

    def __init__(
        self,
        name: str,
        vocab_size: int,
        width: int,
        *,
        tied: Embedding | None = None,
        stored: str | None = None,
    ) -> None:
        self._matrix = Matrix(width, {name: vocab_size}, Plain(stored))
        self.weight = tied or self._matrix

    def make(self, context: BuildContext) -> Layer:
        if isinstance(self.weight, Embedding):
            weight = Weight(self.weight.data, borrowed=True)
        else:
            weight = self.weight.read(context)
        return context.backends.gemm.linear(weight, out_dtype=torch.float32)

    def cost(self, work: Work, rows: int) -> Cost:
        return self._matrix.cost(work, rows)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.run(hidden)
