"""E2M1 codes, two to a byte, with a one-byte scale for each short run of a row."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from deepinfer_core.api import TensorSpec, Weight, Weights
from deepinfer_quant.formats.packed import (
    PackedFormat,
    read_floats,
    require_multiple,
    tensor_scale_spec,
    with_row_scales,
)

MX_GROUP, NV_GROUP = 32, 16
SMALL_E4M3 = 0x04  # 2 ** -7


@dataclass(frozen=True)
class Mxfp4(PackedFormat):
    """A scale is a power of two. The fields are what follows the matrix's name."""

    codes: str
    scales: str

    bits = 4

    def tensors(self, name: str, shape: tuple[int, ...]) -> Mapping[str, TensorSpec]:
        *rows, columns = shape
        require_multiple(name, "columns", columns, MX_GROUP)
        in_groups = (*rows, columns // MX_GROUP, MX_GROUP // 2)
        codes = TensorSpec((*rows, columns // 2), "U8", other_shapes=(in_groups,), bits=4)
        scales = TensorSpec(in_groups[:-1], "U8", dummy=127 - 7)
        return {name + self.codes: codes, name + self.scales: scales}

    def read(self, name: str, weights: Weights) -> Weight:
        exponents = weights.load(name + self.scales)
        # A byte is a float32's exponent field. Zero stands for 2 ** -127, which is subnormal.
        scales = (exponents.int() << 23).clamp(min=1 << 22).view(torch.float32).bfloat16()
        return Weight(weights.load(name + self.codes), "e2m1", scales, group_size=MX_GROUP)

    def scale_bytes(self, columns: int) -> float:
        return 2 * columns / MX_GROUP


@dataclass(frozen=True)
class Nvfp4(PackedFormat):
    """A scale is an E4M3 number in `NAME.weight_scale`, and the matrix has a second one."""

    codes: str
    global_scale: str
    divides: bool
    """The second scale divides the values, where otherwise it multiplies them."""

    bits = 4

    def tensors(self, name: str, shape: tuple[int, ...]) -> Mapping[str, TensorSpec]:
        *stack, rows, columns = shape
        require_multiple(name, "columns", columns, NV_GROUP)
        scales = TensorSpec((*stack, rows, columns // NV_GROUP), "F8_E4M3", dummy=SMALL_E4M3)
        return {
            f"{name}.{self.codes}": TensorSpec((*stack, rows, columns // 2), "U8", bits=4),
            f"{name}.weight_scale": scales,
            f"{name}.{self.global_scale}": replace(tensor_scale_spec(stack), dummy=1),
        }

    def read(self, name: str, weights: Weights) -> Weight:
        codes, scales = (weights.load(f"{name}.{part}") for part in (self.codes, "weight_scale"))
        second = read_floats(f"{name}.{self.global_scale}", weights)
        weight = Weight(codes, "e2m1", scales, group_size=NV_GROUP)
        return with_row_scales(weight, second.reciprocal() if self.divides else second)

    def scale_bytes(self, columns: int) -> float:
        return columns / NV_GROUP + 4
