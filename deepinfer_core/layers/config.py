"""The keys that the config.json of most decoders share, as transformers 4 and 5 spell them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    Field,
    PositiveFloat,
    ValidationError,
    model_validator,
)

from deepinfer_core.api import Settings, StartupError
from deepinfer_core.api.record import explain
from deepinfer_core.layers.attention import Attention
from deepinfer_core.layers.rope import RopeParameters

# Far above any real model. Past these, start-up would overflow, or list tensors without end.
MAX_LAYERS, MAX_EXPERTS = 1 << 10, 1 << 13
Size = Annotated[int, Field(gt=0, le=1 << 24)]
ExpertCount = Annotated[
    int,
    Field(ge=0, le=MAX_EXPERTS, validation_alias=AliasChoices("num_experts", "num_local_experts")),
]

# Other values of these keys change the maths in a way that no layer implements.
_ONLY: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "per_layer_config": ({},),
    "compression_config": ({},),
}
# For these keys null has a meaning. Any other that is null takes its default.
_NULLABLE = ("num_key_value_heads", "sliding_window", "attention_multiplier")


class DecoderConfig(BaseModel, frozen=True, allow_inf_nan=False):
    """A family's subclass adds its own keys, and gives the defaults that transformers gives it."""

    partial_rope: ClassVar[bool] = False
    """Whether transformers honours `partial_rotary_factor` in this family. If not, we refuse."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: int = Field(gt=0, le=MAX_LAYERS)
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    layer_types: tuple[Literal["full_attention", "attention", "sliding_attention"], ...] = ()

    rope_theta: float = 10_000.0
    rope_parameters: dict[str, Any] = {}
    rope_scaling: dict[str, Any] = {}
    partial_rotary_factor: float = 1
    original_max_position_embeddings: Size | None = None

    @classmethod
    def read(cls, raw: Mapping[str, Any], settings: Settings) -> Self:
        """Check a config.json. A key that would change the maths is honoured or refused."""
        given = {key: value for key, value in raw.items() if value is not None or key in _NULLABLE}
        for key, supported in _ONLY.items():
            if key in given and given[key] not in supported:
                raise StartupError(f"config.json: {key} = {given[key]!r} is not supported")
        try:
            config = cls.model_validate(given)
        except ValidationError as error:
            raise StartupError(f"config.json: {explain(error)}") from None
        if config.rope.rotary_dim != config.rope.head_dim and not cls.partial_rope:
            raise StartupError("config.json: partial_rotary_factor is not supported for this model")
        config._check_length(settings.max_model_len or config.rope.max_positions)
        return config

    @property
    def window(self) -> int | None:
        """How many tokens a query sees, in the layers that have a sliding window, if any do."""
        return None

    @cached_property
    def rope(self) -> RopeParameters:
        original, own = (
            "original_max_position_embeddings",
            self.rope_scaling or self.rope_parameters,
        )
        values = {
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
            original: max(self.max_position_embeddings, 2),
            **{key: value for key, value in own.items() if value is not None},
            **self.model_dump(include={original}, exclude_none=True),
            "max_position_embeddings": self.max_position_embeddings,
            "head_dim": self.head_dim or self.hidden_size // self.num_attention_heads,
        }
        try:
            return RopeParameters.model_validate(values)
        except ValidationError as error:
            kind = own.get("rope_type", own.get("type", "default"))
            raise StartupError(f"config.json: RoPE of type {kind!r}: {explain(error)}") from None

    def attention(self, *, scale: float | None = None) -> Attention:
        """Return the attention that the model's layers are to share."""
        heads, rope = self.num_attention_heads, self.rope
        kv_heads = self.num_key_value_heads or heads
        return Attention(heads, kv_heads, rope.head_dim, rope.embedding(), scale=scale)

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % (self.num_key_value_heads or 1):
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        return self

    def _check_length(self, length: int) -> None:
        """Refuse what is not implemented, unless the context is too short for it to matter."""
        limits = {"a sliding_window": self.window}
        if self.rope.rope_type == "longrope":
            limits["longrope's long_factor"] = self.rope.original_max_position_embeddings
        for feature, limit in limits.items():
            if limit is not None and length > limit:
                raise StartupError(
                    f"config.json: {feature} is not supported, and applies after {limit:,} tokens;"
                    f" set max_model_len to {limit} or less"
                )


class MoEConfig(DecoderConfig, frozen=True):
    num_experts: ExpertCount = 8
    num_experts_per_tok: int = 2
