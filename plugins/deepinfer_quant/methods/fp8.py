"""The `fp8` method of Qwen's and DeepSeek's releases and of AutoFP8, and FP8 made at start-up."""

from __future__ import annotations

from functools import cached_property
from typing import Literal

from deepinfer_core.api import MatrixKind, WeightFormat
from deepinfer_quant.formats.fp8 import Fp8, Fp8OnLoad
from deepinfer_quant.methods.method import Method, Modules, Size


class Fp8Method(Method, frozen=True):
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    expert_dtype: Literal["fp8"] = "fp8"
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    weight_block_size: tuple[Size, Size] | None = None
    modules_to_not_convert: tuple[str, ...] = ()
    ignored_layers: tuple[str, ...] = ()

    @cached_property
    def skipped(self) -> Modules:
        return Modules(self.modules_to_not_convert + self.ignored_layers)

    def __call__(self, name: str, kind: MatrixKind) -> WeightFormat | None:
        if kind in ("head", "router") or name in self.skipped:
            return None
        block = self.weight_block_size
        return Fp8(block, "weight_scale_inv") if block else Fp8("tensor")


def quantize_on_load(name: str, kind: MatrixKind) -> WeightFormat | None:
    """An error in the head or a router changes a choice at once, so those stay as they are."""
    return None if kind in ("head", "router") else Fp8OnLoad()
