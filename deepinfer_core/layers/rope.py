"""Rotary position embeddings, of each type that transformers has for text."""

from __future__ import annotations

import math
from typing import Any, Literal, Self

import torch
from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from deepinfer_core.api import BuildContext
from deepinfer_core.layers.module import Module


class RotaryEmbedding(Module):
    """`frequencies` is float32: the angle by which one position turns each pair."""

    table: Tensor
    """As in `Rotary`, with every entry multiplied by `magnitude`."""

    def __init__(self, frequencies: Tensor, magnitude: float = 1.0) -> None:
        # A layer that is not loaded holds no tensor.
        self.frequencies, self.magnitude = frequencies.tolist(), magnitude

    def bind(self, context: BuildContext) -> None:
        positions = torch.arange(context.max_model_len, dtype=torch.float32)
        angles = positions[:, None] * torch.tensor(self.frequencies, dtype=torch.float32)
        table = torch.cat([angles.cos(), angles.sin()], dim=-1).mul_(self.magnitude)
        self.table = table.to(context.platform.device)

    def rebind(self, context: BuildContext) -> bool:
        return True


_NEEDED = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor",),
}


class RopeParameters(BaseModel, frozen=True, allow_inf_nan=False):
    """The `rope_parameters` of a config.json, with the config's other RoPE keys filled in."""

    rope_type: Literal[
        "default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional"
    ] = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: float = Field(gt=1)
    head_dim: PositiveInt = Field(multiple_of=2)
    max_position_embeddings: PositiveInt
    original_max_position_embeddings: int = Field(gt=1)
    partial_rotary_factor: float = Field(1, ge=0, le=1)
    factor: PositiveFloat = 1
    attention_factor: PositiveFloat | None = None

    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    truncate: bool = True
    mscale: float = Field(0, ge=0)
    mscale_all_dim: float = Field(0, ge=0)
    short_factor: tuple[PositiveFloat, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _refuse_nesting(cls, values: dict[str, Any]) -> dict[str, Any]:
        if nested := [key for key, value in values.items() if isinstance(value, dict)]:
            raise ValueError(f"parameters for each type of layer ({nested[0]}) are not supported")
        return values

    @model_validator(mode="after")
    def _check(self) -> Self:
        if absent := [k for k in _NEEDED.get(self.rope_type, ()) if k not in self.model_fields_set]:
            raise ValueError(f"{self.rope_type} RoPE needs {', '.join(absent)}")
        if self.rotary_dim % 2 or not self.rotary_dim:
            raise ValueError("partial_rotary_factor must give a positive, even number of channels")
        if self.rope_type == "longrope" and 2 * len(self.short_factor) != self.rotary_dim:
            raise ValueError(f"short_factor must have {self.rotary_dim // 2} numbers")
        if self.rope_type == "llama3" and self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        return self

    @property
    def rotary_dim(self) -> int:
        """Proportional RoPE pairs all channels, and leaves the slowest pairs unturned."""
        whole = self.rope_type == "proportional"
        return self.head_dim if whole else int(self.head_dim * self.partial_rotary_factor)

    @property
    def max_positions(self) -> int:
        """Dynamic scaling adds none: past the limit, it changes all angles with the length."""
        stretched = {
            "linear": self.max_position_embeddings,
            "yarn": self.original_max_position_embeddings,
        }
        length = stretched.get(self.rope_type, 0) * self._stretch
        return int(max(self.max_position_embeddings, min(length, 1 << 24)))

    def embedding(self) -> RotaryEmbedding:
        exponents = torch.arange(0, self.rotary_dim, 2, dtype=torch.float32) / self.rotary_dim
        plain: Tensor = 1.0 / self.rope_theta**exponents
        match self.rope_type:
            case "default" | "dynamic":
                return RotaryEmbedding(plain)
            case "linear" | "proportional":
                plain[int(self.partial_rotary_factor * self.head_dim // 2) :] = 0
                return RotaryEmbedding(plain / self.factor)
            case "llama3":
                turns = self.original_max_position_embeddings / (2 * math.pi / plain)
                low, high = self.low_freq_factor, self.high_freq_factor
                return RotaryEmbedding(_blend(plain, self.factor, (turns - low) / (high - low)))
            case "yarn":
                return self._yarn(plain)
            case "longrope":
                growth = math.log(max(self._stretch, 1), self.original_max_position_embeddings)
                magnitude = self.attention_factor or math.sqrt(1 + growth)
                return RotaryEmbedding(plain / torch.tensor(self.short_factor), magnitude)

    @property
    def _stretch(self) -> float:
        if "factor" in self.model_fields_set:
            return self.factor
        return self.max_position_embeddings / self.original_max_position_embeddings

    def _yarn(self, plain: Tensor) -> RotaryEmbedding:
        def pair_with(turns: float) -> float:
            wavelength = self.original_max_position_embeddings / turns
            return self.rotary_dim / 2 * math.log(wavelength / (2 * math.pi), self.rope_theta)

        def sharpening(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(self._stretch, 1))

        low, high = pair_with(self.beta_fast), pair_with(self.beta_slow)
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, self.rotary_dim - 1)
        kept = 1 - (torch.arange(len(plain)) - low) / (high - low or 1e-3)
        magnitude = sharpening(1)
        if self.mscale and self.mscale_all_dim:
            magnitude = sharpening(self.mscale) / sharpening(self.mscale_all_dim)
        frequencies = _blend(plain, self._stretch, kept)
        return RotaryEmbedding(frequencies, self.attention_factor or magnitude)


def _blend(plain: Tensor, factor: float, kept: Tensor) -> Tensor:
    """Pairs that turn often within the original context keep their speed (`kept` is 1 or more),
    those that turn seldom are slowed by the whole factor (0 or less), and the rest are blended."""
    kept = kept.clamp(0, 1)
    return (1 - kept) * plain / factor + kept * plain
