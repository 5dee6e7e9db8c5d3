"""Llama 2 and 3, and the many models of that architecture, such as SmolLM2."""

from __future__ import annotations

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


class LlamaConfig(DecoderConfig, frozen=True):
    attention_bias: bool = False
    mlp_bias: bool = False


class LlamaLayer(DecoderLayer):
    def __init__(self, config: LlamaConfig, index: int, attention: Attention) -> None:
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
        self.mlp = gated_mlp(f"{name}.mlp", width, config.intermediate_size, bias=config.mlp_bias)

    def forward(self, stream: ResidualStream) -> None:
        stream.add(self.self_attn(stream.norm(self.input_norm), stream))
        stream.add(self.mlp(stream.norm(self.post_attention_norm)))


class Llama(Decoder):
    def __init__(self, config: LlamaConfig) -> None:
        attention, depth = config.attention(), config.num_hidden_layers
        super().__init__(config, [LlamaLayer(config, index, attention) for index in range(depth)])
