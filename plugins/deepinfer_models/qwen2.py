"""Qwen2 and Qwen2.5: Llama, with biases on the queries, keys and values."""

from __future__ import annotations

from deepinfer_core.layers import (
    Attention,
    Decoder,
    DecoderConfig,
    DecoderLayer,
    ResidualStream,
    RMSNorm,
    SelfAttention,
    Size,
    StartupError,
    gated_mlp,
)


class Qwen2Config(DecoderConfig, frozen=True):
    max_position_embeddings: Size = 32_768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28
    """Without `layer_types`, so many layers have full attention and the rest have the window."""

    @property
    def window(self) -> int | None:
        if self.use_sliding_window and self.sliding_window is not None and self.sliding_window < 1:
            raise StartupError("config.json: sliding_window must be positive")
        return self.sliding_window if self.use_sliding_window else None

    def slides(self, layer: int) -> bool:
        return super().slides(layer) if self.layer_types else layer >= self.max_window_layers


class Qwen2Layer(DecoderLayer):
    def __init__(self, config: Qwen2Config, index: int, attention: Attention) -> None:
        name, width, eps = f"model.layers.{index}", config.hidden_size, config.rms_norm_eps
        self.input_norm = RMSNorm(f"{name}.input_layernorm", width, eps)
        self.post_attention_norm = RMSNorm(f"{name}.post_attention_layernorm", width, eps)
        self.self_attn = SelfAttention(
            f"{name}.self_attn", width, attention, cache=f"kv.{index}", qkv_bias=True
        )
        self.mlp = gated_mlp(f"{name}.mlp", width, config.intermediate_size)

    def forward(self, stream: ResidualStream) -> None:
        stream.add(self.self_attn(stream.norm(self.input_norm), stream))
        stream.add(self.mlp(stream.norm(self.post_attention_norm)))


class Qwen2(Decoder):
    def __init__(self, config: Qwen2Config) -> None:
        attentions = enumerate(config.attentions())
        super().__init__(config, [Qwen2Layer(config, *each) for each in attentions])
