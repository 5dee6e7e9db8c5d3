"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases."""

from __future__ import annotations

from typing import Any

from pydantic import PositiveFloat

from deepinfer_core.layers import (
    Activation,
    Attention,
    BiasedStack,
    Decoder,
    DecoderLayer,
    ExpertCount,
    MoE,
    MoEConfig,
    ResidualStream,
    RMSNorm,
    RoutedExperts,
    SelfAttention,
    Size,
)


class GptOssConfig(MoEConfig, frozen=True):
    head_dim: Size | None = 64
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131_072
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: float = 150_000.0
    rope_parameters: dict[str, Any] = {  # noqa: RUF012
        "rope_type": "yarn",
        "factor": 32,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    }
    sliding_window: Size | None = 128
    attention_bias: bool = True
    num_experts: ExpertCount = 128
    num_experts_per_tok: int = 4
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0

    @property
    def window(self) -> int | None:
        return self.sliding_window

    def slides(self, layer: int) -> bool:
        return super().slides(layer) if self.layer_types else layer % 2 == 0


class GptOssLayer(DecoderLayer):
    def __init__(self, config: GptOssConfig, index: int, attention: Attention) -> None:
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
        count, inner = config.num_experts, config.intermediate_size
        experts = RoutedExperts(
            BiasedStack(f"{name}.mlp.experts.gate_up_proj", count, width, 2 * inner, gated=True),
            BiasedStack(f"{name}.mlp.experts.down_proj", count, inner, width),
            config.num_experts_per_tok,
            limit=config.swiglu_limit,
            activation=Activation(alpha=config.swiglu_alpha, up_offset=1),
        )
        # The release takes the softmax after the top k, which is the same as renormalising.
        self.mlp = MoE(f"{name}.mlp.router", experts, renormalize=True, bias=True)

    def forward(self, stream: ResidualStream) -> None:
        stream.add(self.self_attn(stream.norm(self.input_norm), stream))
        stream.add(self.mlp(stream.norm(self.post_attention_norm)))


class GptOss(Decoder):
    def __init__(self, config: GptOssConfig) -> None:
        attentions = enumerate(config.attentions(sinks=True))
        super().__init__(config, [GptOssLayer(config, *each) for each in attentions])
