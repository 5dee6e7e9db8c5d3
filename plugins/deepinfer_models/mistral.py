"""Mistral: Llama, with a sliding window in the first release."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from deepinfer_core.layers import (
    Attention,
    Decoder,
    DecoderConfig,
    DecoderLayer,
    ResidualStream,
    RMSNorm,
    SelfAttention,
    Size,
    gated_mlp,
)


class MistralConfig(DecoderConfig, frozen=True):
    max_position_embeddings: Size = 131_072
    num_key_value_heads: Size | None = 8
    sliding_window: Size | None = 4096

    @property
    def window(self) -> int | None:
        return self.sliding_window


class MistralLayer(DecoderLayer):
    def __init__(self, config: MistralConfig, index: int, attention: Attention) -> None:
        name, width, eps = f"model.layers.{index}", config.hidden_size, config.rms_norm_eps
        self.input_norm = RMSNorm(f"{name}.input_layernorm", width, eps)
        self.post_attention_norm = RMSNorm(f"{name}.post_attention_layernorm", width, eps)
        self.self_attn = SelfAttention(f"{name}.self_attn", width, attention, cache=f"kv.{index}")
        self.mlp: Callable[[Tensor], Tensor] = gated_mlp(
            f"{name}.mlp", width, config.intermediate_size
        )

    def forward(self, stream: ResidualStream) -> None:
        stream.add(self.self_attn(stream.norm(self.input_norm), stream))
        stream.add(self.mlp(stream.norm(self.post_attention_norm)))


class Mistral(Decoder):
    def __init__(self, config: MistralConfig) -> None:
        attentions = enumerate(config.attentions())
        super().__init__(config, [MistralLayer(config, *each) for each in attentions])
