"""Granite 3: Llama, with factors on embeddings, attention scores, residual branches and logits."""

from __future__ import annotations

from collections.abc import Callable

from pydantic import PositiveFloat
from torch import Tensor

from deepinfer_core.layers import (
    Attention,
    Decoder,
    DecoderConfig,
    DecoderLayer,
    ResidualStream,
    RMSNorm,
    SelfAttention,
    gated_mlp,
)


class GraniteConfig(DecoderConfig, frozen=True):
    attention_bias: bool = False
    mlp_bias: bool = False
    embedding_multiplier: float = 1.0
    attention_multiplier: float | None = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0


class GraniteLayer(DecoderLayer):
    def __init__(self, config: GraniteConfig, index: int, attention: Attention) -> None:
        name, width, eps = f"model.layers.{index}", config.hidden_size, config.rms_norm_eps
        self.input_norm = RMSNorm(f"{name}.input_layernorm", width, eps)
        self.post_attention_norm = RMSNorm(f"{name}.post_attention_layernorm", width, eps)
        self.self_attn = SelfAttention(
            f"{name}.self_attn",
            width,
            attention,
            cache=f"kv.{index}",
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
        )
        self.mlp: Callable[[Tensor], Tensor] = gated_mlp(
            f"{name}.mlp", width, config.intermediate_size, bias=config.mlp_bias
        )
        self.scale = config.residual_multiplier

    def forward(self, stream: ResidualStream) -> None:
        stream.add(self.self_attn(stream.norm(self.input_norm), stream), self.scale)
        stream.add(self.mlp(stream.norm(self.post_attention_norm)), self.scale)


class Granite(Decoder):
    def __init__(self, config: GraniteConfig, layer: type[GraniteLayer] = GraniteLayer) -> None:
        attention = config.attention(scale=config.attention_multiplier)
        super().__init__(
            config,
            [layer(config, index, attention) for index in range(config.num_hidden_layers)],
            embedding_scale=config.embedding_multiplier,
            logits_divisor=config.logits_scaling,
        )
