"""The `gptq` method, as AutoGPTQ, GPTQModel, Optimum and AutoRound write it."""

from __future__ import annotations

import re
from functools import cached_property
from itertools import chain
from typing import Annotated, Literal

from pydantic import AliasChoices, BeforeValidator, Field, field_validator

from deepinfer_core.api import MatrixKind, WeightFormat
from deepinfer_quant.formats.int4 import GptqInt4
from deepinfer_quant.methods.method import GroupSize, Method, Modules, Section, lowercase

_SKIP, _CHANGE = "-:", "+:"


class Override(Section, frozen=True):
    bits: Literal[4] = 4
    group_size: GroupSize | None = None
    desc_act: bool | None = None
    adapter: None = None


class Gptq(Method, frozen=True):
    """Zero points are stored whatever `sym` says."""

    bits: Literal[4]
    group_size: GroupSize = 128
    desc_act: bool = True
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"], BeforeValidator(lowercase)] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    pack_dtype: Literal["int32"] = "int32"
    is_marlin_format: Literal[False] = False
    rotation: None = None
    adapter: None = None

    lm_head: bool = False
    autoround_version: str | None = None
    modules_in_block_to_quantize: tuple[tuple[str, ...], ...] = ()
    dynamic: dict[str, Override] = Field(default_factory=dict)
    """The first pattern that fits a matrix skips it, or changes its parameters."""

    @field_validator("dynamic")
    @classmethod
    def _check_patterns(cls, dynamic: dict[str, Override]) -> dict[str, Override]:
        for rule in dynamic:
            try:
                _pattern(rule)
            except re.error as error:
                raise ValueError(f"{rule!r} is no regular expression: {error}") from None
        return dynamic

    @cached_property
    def listed(self) -> Modules:
        return Modules(chain(*self.modules_in_block_to_quantize))

    @cached_property
    def rules(self) -> list[tuple[re.Pattern[str], Override | None]]:
        rules = self.dynamic.items()
        return [(_pattern(rule), None if rule.startswith(_SKIP) else own) for rule, own in rules]

    def __call__(self, name: str, kind: MatrixKind) -> WeightFormat | None:
        own = next((own for pattern, own in self.rules if pattern.match(name)), Override())
        if own is None or not self._covers(name, kind):
            return None
        size = own.group_size or self.group_size
        act_order = self.desc_act if own.desc_act is None else own.desc_act
        first_version = self.checkpoint_format == "gptq"
        return GptqInt4(None if size == -1 else size, act_order, zeros_less_one=first_version)

    def _covers(self, name: str, kind: MatrixKind) -> bool:
        if kind in ("head", "stack"):
            return kind == "head" and self.lm_head
        if self.modules_in_block_to_quantize:
            return name in self.listed
        # Of the writers, only AutoRound quantises a router without saying so.
        return kind == "linear" or self.autoround_version is not None


def _pattern(rule: str) -> re.Pattern[str]:
    return re.compile(rule.removeprefix(_SKIP).removeprefix(_CHANGE))
