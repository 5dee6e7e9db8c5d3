"""E4M3 codes, with a scale for the whole matrix, for each row, or for each block."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch

from deepinfer_core.api import TensorPart, TensorSpec, Weight, Weights
from deepinfer_core.layers import Plain
from deepinfer_quant.formats.packed import (
    PackedFormat,
    count_groups,
    read_floats,
    scales_spec,
    tensor_scale_spec,
    with_row_scales,
)

E4M3_MAX = 448


@dataclass(frozen=True)
class Fp8(PackedFormat):
    """Codes in `NAME.weight`, and scales in `NAME.weight_scale` or `NAME.weight_scale_inv`.

    Despite the second name, either multiplies the codes.
    """

    per: Literal["tensor", "channel"] | tuple[int, int]
    """What shares a scale. Two numbers are the rows and columns of a block."""
    scale: Literal["weight_scale", "weight_scale_inv"] = "weight_scale"
    weight_only: bool = False
    """The checkpoint does not say that its activations are FP8 too."""

    bits = 8

    def tensors(self, name: str, shape: tuple[int, ...]) -> Mapping[str, TensorSpec]:
        *stack, rows, columns = shape
        if self.per == "tensor":
            scales = tensor_scale_spec(stack)
            # AutoFP8 and transformers write the same method, and name this tensor differently.
            scales = replace(scales, also=(TensorPart(f"{name}.weight_scale_inv", scales.shape),))
        elif self.per == "channel":
            scales = scales_spec((*stack, rows, 1), (*stack, rows))
        else:
            down, across = map(count_groups, (rows, columns), self.per)
            scales = scales_spec((*stack, down, across), (*stack, down, 1, across, 1))
        codes = TensorSpec(shape, "F8_E4M3", bits=8)
        return {f"{name}.weight": codes, f"{name}.{self.scale}": scales}

    def read(self, name: str, weights: Weights) -> Weight:
        codes = weights.load(f"{name}.weight")
        weight = Weight(codes, "e4m3", may_round_input=not self.weight_only)
        scales = read_floats(f"{name}.{self.scale}", weights)
        if isinstance(self.per, str):
            return with_row_scales(weight, scales)
        (height, width), (rows, columns) = self.per, weight.shape
        of_rows = torch.arange(rows, device=scales.device) // height
        return replace(weight, scales=scales[..., of_rows, :], group_size=min(width, columns))

    def scale_bytes(self, columns: int) -> float:
        return 4 * (1 if isinstance(self.per, str) else count_groups(columns, self.per[1]))


@dataclass(frozen=True)
class Fp8OnLoad(PackedFormat, Plain):
    """Stored as floats, and rounded as it is read. Each row's largest value becomes 448."""

    bits = 8

    def tensors(self, name: str, shape: tuple[int, ...]) -> Mapping[str, TensorSpec]:
        return {f"{name}.weight": TensorSpec(shape, bits=8)}

    def read(self, name: str, weights: Weights) -> Weight:
        values = read_floats(f"{name}.weight", weights)
        # A GPU would turn a division by a Python number into a product, which rounds otherwise.
        scales = values.abs().amax(-1, keepdim=True).clamp(min=2**-100) * (1 / E4M3_MAX)
        codes = (values / scales).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
        weight = Weight(codes.view(torch.uint8), "e4m3", may_round_input=True)
        return with_row_scales(weight, scales)

    def scale_bytes(self, columns: int) -> float:
        return 4

    def ignores(self, tensor: str) -> bool:
        return False
