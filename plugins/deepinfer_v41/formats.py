"""The released format: FP8 and FP4 matrices with power-of-two scales, and some in bfloat16."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from deepinfer_core.api import TensorSpec, Weight, WeightFormat, Weights
from deepinfer_core.layers import Plain
from deepinfer_core.reference import weight_values
from deepinfer_v41.config import TILE

BF16 = Plain("BF16")


@dataclass(frozen=True)
class Scaled(WeightFormat):
    """Codes in `NAME.weight` and scales in `NAME.scale`, laid out as `Weight` describes."""

    codes: Literal["fp8", "fp4"]

    def tensors(self, name: str, shape: tuple[int, ...]) -> Mapping[str, TensorSpec]:
        rows, columns = shape
        if self.codes == "fp8":
            codes, scale_rows = TensorSpec(shape, "F8_E4M3"), rows // TILE
        else:
            codes, scale_rows = TensorSpec((rows, columns // 2), "I8"), rows
        scales = TensorSpec((scale_rows, columns // TILE), "F8_E8M0")
        return {f"{name}.weight": codes, f"{name}.scale": scales}

    def load(self, names: Sequence[str], weights: Weights, dtype: torch.dtype) -> Weight:
        codes, scales = (
            weights.load(*(f"{name}.{part}" for name in names)).view(torch.uint8)
            for part in ("weight", "scale")
        )
        stored = Weight(codes, self.codes, scales)
        return dequantized(stored, dtype) if dtype == torch.float32 else stored

    def nbytes(self, rows: int, columns: int, element_bytes: int) -> float:
        if element_bytes == 4:
            return 4 * rows * columns
        return sum(math.prod(spec.shape) for spec in self.tensors("", (rows, columns)).values())


FP8 = Scaled("fp8")


def dequantized(weight: Weight, dtype: torch.dtype) -> Weight:
    return Weight(weight_values(weight).to(dtype))
