"""Products summed in float64. They are slow, and show how much of a difference is rounding."""

import torch
from torch import Tensor

from deepinfer_core.api import Layer, Target, Weight
from deepinfer_core.reference import ReferenceGemm


class Float64Gemm(ReferenceGemm):
    """The reference builds MLPs and experts from `linear`, so they change with it."""

    def __init__(self, target: Target, tile_rows: int) -> None:
        super().__init__(target)
        self.tile_rows = tile_rows

    def linear(
        self, weight: Weight, *, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
    ) -> Layer:
        # This runs once for each weight, at start-up. A backend may lay it out as it likes.
        columns = weight.data.double().T

        def run(x: Tensor) -> Tensor:
            # A BLAS picks its kernel by shape. With one shape, a row's bits do not depend on
            # how many others there are.
            padded = torch.nn.functional.pad(x.double(), (0, 0, 0, -len(x) % self.tile_rows))
            y = torch.cat([tile @ columns for tile in padded.split(self.tile_rows)])[: len(x)]
            return (y if bias is None else y + bias).to(out_dtype or x.dtype)

        return run
