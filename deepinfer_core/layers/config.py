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
LayerCount = Annotated[int, Field(gt=0, le=MAX_LAYERS)]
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
_NULLABLE = (
    "q_lora_rank",
    "rope_interleave",
    "norm_topk_prob",
    "num_key_value_heads",
    "sliding_window",
    "attention_multiplier",
)


class DecoderConfig(BaseModel, frozen=True, allow_inf_nan=False):
    """A family's subclass adds its own keys, and gives the defaults that transformers gives it."""

    partial_rope: ClassVar[bool] = False
    """Whether transformers honours `partial_rotary_factor` in this family. If not, we refuse."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: LayerCount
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

    _max_length: int = 1 << 62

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
        config._max_length = settings.max_model_len or config.rope.max_positions
        config.check_rope(config.rope)
        return config

    @property
    def window(self) -> int | None:
        """How many tokens a query sees, in the layers that have a sliding window, if any do."""
        return None

    def slides(self, layer: int) -> bool:
        """Whether a layer has the `window`."""
        if 0 < len(self.layer_types) <= layer:
            raise StartupError("config.json: layer_types must have an entry for each layer")
        return not self.layer_types or self.layer_types[layer] == "sliding_attention"

    @cached_property
    def rope(self) -> RopeParameters:
        return self.read_rope(self.rope_scaling or self.rope_parameters)

    def read_rope(self, own: Mapping[str, Any], head_dim: int | None = None) -> RopeParameters:
        """Fill in a table of RoPE's parameters from the config's other keys."""
        original = "original_max_position_embeddings"
        values = {
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
            original: max(self.max_position_embeddings, 2),
            **{key: value for key, value in own.items() if value is not None},
            **self.model_dump(include={original}, exclude_none=True),
            "max_position_embeddings": self.max_position_embeddings,
            "head_dim": head_dim or self.head_dim or self.hidden_size // self.num_attention_heads,
        }
        try:
            return RopeParameters.model_validate(values)
        except ValidationError as error:
            kind = own.get("rope_type", own.get("type", "default"))
            raise StartupError(f"config.json: RoPE of type {kind!r}: {explain(error)}") from None

    def check_rope(self, rope: RopeParameters) -> None:
        """Refuse what is not implemented, unless the context is too short for it to matter."""
        if rope.rotary_dim != rope.head_dim and not self.partial_rope:
            raise StartupError("config.json: partial_rotary_factor is not supported for this model")
        limit = rope.original_max_position_embeddings
        if rope.rope_type == "longrope" and self._max_length > limit:
            raise StartupError(
                f"config.json: longrope's long_factor is not supported, and applies after {limit:,}"
                f" tokens; set max_model_len to {limit} or less"
            )

    def attention(
        self,
        *,
        window: int | None = None,
        rope: RopeParameters | None = None,
        kv_heads: int | None = None,
        **options: Any,
    ) -> Attention:
        """Return an attention for the model's layers to share. `options` are `Attention`'s.

        A window that the model's own context cannot outgrow is left out, so that any backend will
        do. `max_model_len` has no say in that, since it would then choose a kernel, and so bits.
        """
        heads, rope = self.num_attention_heads, rope or self.rope
        kv_heads = kv_heads or self.num_key_value_heads or heads
        window = window if window and window < self.rope.max_positions else None
        return Attention(heads, kv_heads, rope.head_dim, rope.embedding(), window=window, **options)

    def attentions(self, **options: Any) -> list[Attention]:
        """Return the attention of each layer: one with the `window` if it `slides`."""
        full, local = (self.attention(window=size, **options) for size in (None, self.window))
        local.rope = full.rope
        layers = range(self.num_hidden_layers)
        return [local if local.spec.window and self.slides(layer) else full for layer in layers]

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % (self.num_key_value_heads or 1):
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        return self


class MoEConfig(DecoderConfig, frozen=True):
    num_experts: ExpertCount = 8
    num_experts_per_tok: int = 2
