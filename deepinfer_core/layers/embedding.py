"""From tokens to vectors, and from vectors to logits."""

from __future__ import annotations

import torch
from torch import Tensor

from deepinfer_core.api import BuildContext, Cost, Layer, TensorGroup, Weight, Work
from deepinfer_core.layers.matrix import Matrix, Plain
from deepinfer_core.layers.module import Operation, Parameter
from deepinfer_core.layers.share import Share


class Embedding(Parameter):
    _share: Share | None = None

    def __init__(
        self, name: str, vocab_size: int, width: int, *, scale: float = 1, stored: str | None = None
    ) -> None:
        super().__init__(f"{name}.weight", vocab_size, width, stored=stored)
        self.scale = scale

    def split_channels(self, group: TensorGroup) -> None:
        """It is not `split`, because whoever shares `data`, as a tied head does, needs it whole."""
        self._share = share = Share(group, self.spec.shape[1])
        self.kept = len(share.rows) / share.total

    def read(self, context: BuildContext) -> Tensor:
        table = super().read(context)
        if self._share is None:
            return table
        return table[:, self._share.rows.start : self._share.rows.stop].contiguous()

    def __call__(self, token_ids: Tensor) -> Tensor:
        vectors = self.data.index_select(0, token_ids)
        if self._share:
            vectors = self._share.gather(vectors)
        return vectors if self.scale == 1 else vectors * self.scale


class LMHead(Operation):
    """Gives float32 logits.

    A head that is `tied` to an embedding shares its memory. But a checkpoint or an adapter may
    hold a head that differs all the same, and transformers then uses that one.
    """

    _share: Share | None = None

    def __init__(
        self,
        name: str,
        vocab_size: int,
        width: int,
        *,
        tied: Embedding | None = None,
        stored: str | None = None,
    ) -> None:
        format = Plain(stored, tied_to=tied.names[0] if tied else None)
        self.weight = Matrix(width, {name: vocab_size}, format, "head")
        self._tied, self._borrows = tied, False

    def split(self, group: TensorGroup) -> None:
        if self.weight.splits:
            self._share = Share(group, self.weight.rows)
            self.weight.keep(self._share.rows)

    def make(self, context: BuildContext) -> Layer:
        weight, share = self.weight.read(context), self._share
        self._borrows = self._is_the_embedding(weight)
        if self._tied and self._borrows:
            table = self._tied.data
            rows = table[share.rows.start : share.rows.stop] if share else table
            weight = Weight(rows, borrowed=True)
        else:
            weight = self.weight.cut(weight)
        product = context.backends.gemm.linear(weight, out_dtype=torch.float32)
        return share.gathering(product) if share else product

    def rebind(self, context: BuildContext) -> bool:
        if self._borrows:
            if self._is_the_embedding(self.weight.read(context)):
                return super().rebind(context)
            self.bind(context)  # To write in place would be to overwrite the embedding.
            return False
        in_place = super().rebind(context)
        self._borrows &= not in_place
        return in_place

    def _is_the_embedding(self, weight: Weight) -> bool:
        plain = weight.format == "plain"
        return plain and self._tied is not None and torch.equal(weight.data, self._tied.data)

    def cost(self, work: Work, rows: int) -> Cost:
        return self.weight.cost(work, rows)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.run(hidden)
