"""The `awq` method, as AutoAWQ writes it."""

from __future__ import annotations

from functools import cached_property
from typing import Annotated, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from deepinfer_core.api import MatrixKind, WeightFormat
from deepinfer_quant.formats.int4 import AwqInt4
from deepinfer_quant.methods.method import GroupSize, Method, Modules, lowercase


class Awq(Method, frozen=True):
    """The `gemm` layout stores zero points whatever `zero_point` says."""

    bits: Literal[4] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    version: Annotated[Literal["gemm"], BeforeValidator(lowercase)] = Field(
        "gemm", validation_alias=AliasChoices("version", "format")
    )
    modules_to_not_convert: tuple[str, ...] = ()

    @cached_property
    def skipped(self) -> Modules:
        return Modules(self.modules_to_not_convert)

    def __call__(self, name: str, kind: MatrixKind) -> WeightFormat | None:
        if kind != "linear" or name in self.skipped:
            return None
        return AwqInt4(None if self.group_size == -1 else self.group_size)
