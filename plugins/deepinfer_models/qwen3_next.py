"""Qwen3-Next: Gated DeltaNet in three layers of four, gated attention in the rest, and experts."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator
from torch import Tensor

from deepinfer_core.layers import (
    Attention,
    Decoder,
    DecoderLayer,
    ExpertCount,
    GatedDeltaNet,
    GatedSelfAttention,
    LinearAttention,
    MoE,
    MoEConfig,
    ResidualStream,
    RMSNorm,
    RoutedExperts,
    Size,
    expert_matrices,
    gated_mlp,
    shared_expert,
)


class Qwen3NextConfig(MoEConfig, frozen=True):
    partial_rope: ClassVar[bool] = True
    projects_by_head: ClassVar[bool] = True

    max_position_embeddings: Size = 32_768
    num_key_value_heads: Size | None = 2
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

    num_experts: ExpertCount = 512
    num_experts_per_tok: int = 10
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()

    def is_linear(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "linear_attention"
        return (layer + 1) % self.full_attention_interval != 0

    def has_experts(self, layer: int) -> bool:
        sparse = (layer + 1) % self.decoder_sparse_step == 0 and layer not in self.mlp_only_layers
        return self.num_experts > 0 and sparse

    def linear_attention(self) -> LinearAttention:
        heads = self.linear_num_key_heads, self.linear_num_value_heads
        dims, width = (
            (self.linear_key_head_dim, self.linear_value_head_dim),
            self.linear_conv_kernel_dim,
        )
        return LinearAttention(*heads, *dims, conv_width=width, eps=self.rms_norm_eps)

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        if all(map(self.is_linear, range(self.num_hidden_layers))):
            raise ValueError("layer_types: a model without a full_attention layer is not supported")
        return self


class Qwen3NextLayer(DecoderLayer):
    mixer: GatedDeltaNet | GatedSelfAttention
    mlp: Callable[[Tensor], Tensor]

    def __init__(
        self, config: Qwen3NextConfig, index: int, full: Attention, linear: LinearAttention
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
        if config.has_experts(index):
            self.mlp = _mixture(f"{name}.mlp", config)
        else:
            self.mlp = gated_mlp(f"{name}.mlp", width, config.intermediate_size)

    def forward(self, stream: ResidualStream) -> None:
        stream.add(self.mixer(stream.norm(self.input_norm), stream))
        stream.add(self.mlp(stream.norm(self.post_attention_norm)))


def _mixture(name: str, config: Qwen3NextConfig) -> MoE:
    width, count = config.hidden_size, config.num_experts
    matrices = expert_matrices(f"{name}.experts", count, width, config.moe_intermediate_size)
    inner, gate = config.shared_expert_intermediate_size, f"{name}.shared_expert_gate"
    shared = shared_expert(f"{name}.shared_expert", width, inner, gate=gate)
    experts = RoutedExperts(*matrices, config.num_experts_per_tok, shared=shared)
    return MoE(f"{name}.gate", experts, renormalize=config.norm_topk_prob)


class Qwen3Next(Decoder):
    def __init__(self, config: Qwen3NextConfig) -> None:
        kinds, depth = (config.attention(), config.linear_attention()), config.num_hidden_layers
        layers = [Qwen3NextLayer(config, index, *kinds) for index in range(depth)]
        super().__init__(config, layers, norm_offset=1)
