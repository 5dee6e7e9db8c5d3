"""The `modelopt` method, as NVIDIA's Model Optimizer writes it."""

from __future__ import annotations

from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from deepinfer_core.api import MatrixKind, WeightFormat
from deepinfer_quant.formats.fp4 import NV_GROUP, Nvfp4
from deepinfer_quant.formats.fp8 import Fp8
from deepinfer_quant.methods.method import Method, Modules, Section, Size

Algorithm = Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4"]
_UPPERCASE = BeforeValidator(lambda value: value.upper() if isinstance(value, str) else value)


class Scheme(Section, frozen=True):
    quant_algo: Annotated[Literal[Algorithm, "MIXED_PRECISION"], _UPPERCASE]
    group_size: Size | None = None
    pre_quant_scale: Literal[False] = False

    @model_validator(mode="after")
    def _check_group_size(self) -> Self:
        if "NVFP4" in self.quant_algo and self.group_size not in (None, NV_GROUP):
            raise ValueError(f"NVFP4 has groups of {NV_GROUP}, not of {self.group_size}")
        return self

    @cached_property
    def weight_format(self) -> WeightFormat | None:
        match self.quant_algo:
            case "FP8":
                return Fp8("tensor")
            case "FP8_PER_CHANNEL_PER_TOKEN":
                return Fp8("channel")
            case "FP8_PB_WO":
                return Fp8((self.group_size or 128, self.group_size or 128), weight_only=True)
            case "NVFP4" | "W4A16_NVFP4":
                return Nvfp4("weight", "weight_scale_2", divides=False)
            case "MIXED_PRECISION":
                return None


class ModelOpt(Scheme, Method, frozen=True):
    ignore: tuple[str, ...] = ()
    exclude_modules: tuple[str, ...] = ()
    """As hf_quant_config.json spells `ignore`."""
    quantized_layers: dict[str, Scheme] = Field(default_factory=dict)
    """With mixed precision, the scheme of each quantised matrix, or of a module that holds it."""

    @cached_property
    def skipped(self) -> Modules:
        return Modules(self.ignore + self.exclude_modules)

    def __call__(self, name: str, kind: MatrixKind) -> WeightFormat | None:
        module = name
        while module and module not in self.quantized_layers:
            module = module.rpartition(".")[0]
        if module:
            return self.quantized_layers[module].weight_format
        return self.weight_format if kind == "linear" and name not in self.skipped else None
