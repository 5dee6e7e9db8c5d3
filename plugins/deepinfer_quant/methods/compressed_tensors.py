"""The `compressed-tensors` method, as LLM Compressor writes it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from deepinfer_core.api import MatrixKind, WeightFormat
from deepinfer_quant.formats.fp4 import MX_GROUP, NV_GROUP, Mxfp4, Nvfp4
from deepinfer_quant.formats.fp8 import Fp8
from deepinfer_quant.formats.int4 import CompressedInt4
from deepinfer_quant.methods.method import GroupSize, Method, Section, Size, lowercase

Layout = Literal[
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
]
_PATTERN = "re:"


def _check_target(target: str) -> str:
    if target.startswith(_PATTERN):
        try:
            re.compile(target.removeprefix(_PATTERN))
        except re.error as error:
            raise ValueError(f"no regular expression: {error}") from None
    return target


Target = Annotated[str, AfterValidator(_check_target)]


class Targets:
    """Modules, by their exact names, by patterns, or by their classes in transformers."""

    def __init__(self, targets: Iterable[str]) -> None:
        self._names = set(targets)
        patterns = (name for name in self._names if name.startswith(_PATTERN))
        self._patterns = [re.compile(name.removeprefix(_PATTERN)) for name in patterns]
        self._has_stacks = any(re.fullmatch(r"[A-Z]\w*Experts\w*", name) for name in self._names)

    def closeness(self, name: str, kind: MatrixKind) -> int:
        """Return 0 for a matrix that is no target. A name beats a pattern, and that a class."""
        if name in self._names:
            return 3
        if any(pattern.match(name) for pattern in self._patterns):
            return 2
        return int(self._has_stacks if kind == "stack" else "Linear" in self._names)


class WeightArguments(Section, frozen=True):
    num_bits: int = 8
    type: Annotated[str, BeforeValidator(lowercase)] = "int"
    symmetric: bool = True
    strategy: Annotated[str, BeforeValidator(lowercase)] | None = None
    group_size: GroupSize | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: Literal["weight", "static", "group", "dynamic"] | bool = False
    dynamic: Literal[False] = False

    @model_validator(mode="after")
    def _check_format(self) -> Self:
        assert self.weight_format
        return self

    @cached_property
    def weight_format(self) -> WeightFormat:
        group = None if self.group_size == -1 else self.group_size
        per = self.strategy or ("group" if group else "channel" if self.group_size else "tensor")
        # With `weight` and `static`, the columns were put back in their order before saving.
        act_order = self.actorder in (True, "group", "dynamic")
        codes = f"{self.type}{self.num_bits}"
        if codes == "int4" and per == ("group" if group else "channel"):
            return CompressedInt4(group, self.symmetric, act_order)
        if self.symmetric and not act_order:
            match codes, per:
                case "float8", "tensor":
                    return Fp8("tensor")
                case "float8", "channel":
                    return Fp8("channel")
                case "float8", "block" if self.block_structure:
                    return Fp8(self.block_structure)
                case "float4", "group" if group == MX_GROUP:
                    return Mxfp4(".weight_packed", ".weight_scale")
                case "float4", "tensor_group" if group == NV_GROUP:
                    return Nvfp4("weight_packed", "weight_global_scale", divides=True)
        extras = {f" of {group}": group, ", with zero points": not self.symmetric}
        extras[", with act-order"] = act_order
        variant = "".join(words for words, applies in extras.items() if applies)
        raise ValueError(f"{codes} per {per}{variant}")


class ActivationArguments(Section, frozen=True):
    num_bits: int = 8
    type: Annotated[str, BeforeValidator(lowercase)] = "int"


class Group(Section, frozen=True):
    targets: tuple[Target, ...]
    weights: WeightArguments | None = None
    input_activations: ActivationArguments = ActivationArguments()
    format: Literal[Layout, "dense"] | None = None

    @cached_property
    def weight_format(self) -> WeightFormat | None:
        format = self.weights.weight_format if self.weights else None
        inputs = self.input_activations
        if isinstance(format, Fp8) and (inputs.type, inputs.num_bits) != ("float", 8):
            return replace(format, weight_only=True)
        return format

    @cached_property
    def modules(self) -> Targets:
        return Targets(self.targets)


class Sparsity(Section, frozen=True):
    format: Literal["dense"] = "dense"


class CompressedTensors(Method, frozen=True):
    format: Layout
    config_groups: dict[str, Group]
    ignore: tuple[Target, ...] = ()
    quantization_status: Literal["compressed", "frozen"] = "compressed"
    sparsity_config: Sparsity = Sparsity()
    transform_config: dict[str, Any] = Field({}, max_length=0)
    """Rotations, of which some would have to be applied to the activations."""

    @cached_property
    def skipped(self) -> Targets:
        return Targets(self.ignore)

    def __call__(self, name: str, kind: MatrixKind) -> WeightFormat | None:
        if self.skipped.closeness(name, kind):
            return None
        fits = [
            (group.modules.closeness(name, kind), group) for group in self.config_groups.values()
        ]
        closeness, group = max(fits, key=lambda fit: fit[0], default=(0, None))
        return group.weight_format if closeness and group else None
