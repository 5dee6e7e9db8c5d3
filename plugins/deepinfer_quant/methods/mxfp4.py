"""The `mxfp4` method of gpt-oss, which quantises only stacks of experts."""

from __future__ import annotations

from functools import cached_property

from deepinfer_core.api import MatrixKind, WeightFormat
from deepinfer_quant.formats.fp4 import Mxfp4
from deepinfer_quant.methods.method import Method, Modules


class Mxfp4Method(Method, frozen=True):
    modules_to_not_convert: tuple[str, ...] = ()

    @cached_property
    def skipped(self) -> Modules:
        return Modules(self.modules_to_not_convert)

    def __call__(self, name: str, kind: MatrixKind) -> WeightFormat | None:
        quantized = kind == "stack" and name not in self.skipped
        return Mxfp4("_blocks", "_scales") if quantized else None
