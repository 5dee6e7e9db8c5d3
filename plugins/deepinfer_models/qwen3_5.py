"""Qwen3.5's text model: Gated DeltaNet in three layers of four, and gated attention in the rest.

Its RoPE has sections for time, height and width. In text, all three are the token's position.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator
from torch import Tensor

from deepinfer_core.layers import (
    Attention,
    Decoder,
    DecoderConfig,
    DecoderLayer,
    GatedDeltaNet,
    GatedSelfAttention,
    LinearAttention,
    ResidualStream,
    RMSNorm,
    Size,
    StartupError,
    gated_mlp,
)


class Qwen3_5Config(DecoderConfig, frozen=True):
    partial_rope: ClassVar[bool] = True
    projects_by_head: ClassVar[bool] = False

    max_position_embeddings: Size = 32_768
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    partial_rotary_factor: float = 0.25
    attention_bias: bool = False
    attn_output_gate: Literal[True] = True

    layer_types: tuple[Literal["full_attention", "linear_attention"], ...] = ()  # type: ignore[assignment]
    full_attention_interval: Size = 4
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: int = Field(128, gt=0, le=256)
    linear_value_head_dim: int = Field(128, gt=0, le=512)
    linear_conv_kernel_dim: int = Field(4, gt=0, le=16)
    output_gate_type: Literal["silu", "swish"] = "silu"

    def is_linear(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "linear_attention"
        return (layer + 1) % self.full_attention_interval != 0

    def linear_attention(self) -> LinearAttention:
        return LinearAttention(
            self.linear_num_key_heads,
            self.linear_num_value_heads,
            self.linear_key_head_dim,
            self.linear_value_head_dim,
            conv_width=self.linear_conv_kernel_dim,
            eps=self.rms_norm_eps,
        )

    def feed_forward(self, name: str, layer: int) -> Callable[[Tensor], Tensor]:
        return gated_mlp(name, self.hidden_size, self.intermediate_size)

    @model_validator(mode="after")
    def _check_linear_layers(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        return self


class Qwen3_5Layer(DecoderLayer):
    mixer: GatedDeltaNet | GatedSelfAttention

    def __init__(
        self, config: Qwen3_5Config, index: int, full: Attention, linear: LinearAttention
    ) -> None:
        name, width, eps = f"model.layers.{index}", config.hidden_size, config.rms_norm_eps
        self.input_norm = RMSNorm(f"{name}.input_layernorm", width, eps, offset=1)
        self.post_attention_norm = RMSNorm(f"{name}.post_attention_layernorm", width, eps, offset=1)
        if config.is_linear(index):
            by_head = config.projects_by_head
            self.mixer = GatedDeltaNet(f"{name}.linear_attn", width, linear, by_head=by_head)
        else:
            self.mixer = GatedSelfAttention(
                f"{name}.self_attn",
                width,
                full,
                cache=f"kv.{index}",
                bias=config.attention_bias,
                qk_norm_eps=eps,
                qk_norm_offset=1,
            )
        self.mlp = config.feed_forward(f"{name}.mlp", index)

    def forward(self, stream: ResidualStream) -> None:
        stream.add(self.mixer(stream.norm(self.input_norm), stream))
        stream.add(self.mlp(stream.norm(self.post_attention_norm)))


class Qwen3_5(Decoder):
    def __init__(self, config: Qwen3_5Config) -> None:
        kinds, depth = (config.attention(), config.linear_attention()), config.num_hidden_layers
        if all(map(config.is_linear, range(depth))):
            raise StartupError("config.json: a model with no full_attention layer is not supported")
        layers = [Qwen3_5Layer(config, index, *kinds) for index in range(depth)]
        super().__init__(config, layers, norm_offset=1)
