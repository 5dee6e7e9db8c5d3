"""OLMo 2: Llama, with each norm after its sublayer, and with norms on the queries and keys."""

import torch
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


class Olmo2Config(DecoderConfig, frozen=True):
    rms_norm_eps: PositiveFloat = 1e-5
    attention_bias: bool = False


class Olmo2Attention(SelfAttention):
    """One norm spans all the query heads, and another all the key heads."""

    def __init__(self, config: Olmo2Config, index: int, attention: Attention) -> None:
        name, bias = f"model.layers.{index}.self_attn", config.attention_bias
        super().__init__(
            name, config.hidden_size, attention, cache=f"kv.{index}", qkv_bias=bias, out_bias=bias
        )
        queries, keys, _ = self.qkv_proj.widths
        self.q_norm = RMSNorm(f"{name}.q_norm", queries, config.rms_norm_eps)
        self.k_norm = RMSNorm(f"{name}.k_norm", keys, config.rms_norm_eps)

    def project(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv_proj(x).split(self.qkv_proj.widths, dim=1)
        return torch.cat([self.q_norm(q), self.k_norm(k), v], dim=1)


class Olmo2Layer(DecoderLayer):
    def __init__(self, config: Olmo2Config, index: int, attention: Attention) -> None:
        name, width, eps = f"model.layers.{index}", config.hidden_size, config.rms_norm_eps
        self.self_attn = Olmo2Attention(config, index, attention)
        self.attention_norm = RMSNorm(f"{name}.post_attention_layernorm", width, eps)
        self.mlp = gated_mlp(f"{name}.mlp", width, config.intermediate_size)
        self.mlp_norm = RMSNorm(f"{name}.post_feedforward_layernorm", width, eps)

    def forward(self, stream: ResidualStream) -> None:
        stream.add(self.attention_norm(self.self_attn(stream.read(), stream)))
        stream.add(self.mlp_norm(self.mlp(stream.read())))


class Olmo2(Decoder):
    def __init__(self, config: Olmo2Config) -> None:
        attention, depth = config.attention(), config.num_hidden_layers
        super().__init__(config, [Olmo2Layer(config, index, attention) for index in range(depth)])
