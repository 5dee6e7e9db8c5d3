"""Qwen3: Llama, with an RMS norm on each query and key head."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from deepinfer_core.layers import (
    Attention,
    Decoder,
    DecoderLayer,
    ResidualStream,
    RMSNorm,
    SelfAttention,
    Size,
    gated_mlp,
)
from deepinfer_models.qwen2 import Qwen2Config


class Qwen3Config(Qwen2Config, frozen=True):
    head_dim: Size | None = 128
    attention_bias: bool = False


class Qwen3Layer(DecoderLayer):
    def __init__(self, config: Qwen3Config, index: int, attention: Attention) -> None:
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
            qk_norm_eps=eps,
        )
        self.mlp: Callable[[Tensor], Tensor] = gated_mlp(
            f"{name}.mlp", width, config.intermediate_size
        )

    def forward(self, stream: ResidualStream) -> None:
        stream.add(self.self_attn(stream.norm(self.input_norm), stream))
        stream.add(self.mlp(stream.norm(self.post_attention_norm)))


class Qwen3(Decoder):
    def __init__(self, config: Qwen3Config) -> None:
        attentions = enumerate(config.attentions())
        super().__init__(config, [Qwen3Layer(config, *each) for each in attentions])
