"""GLM-4.5, 4.6 and 4.7: DeepSeek-V3's experts, and grouped-query attention with partial RoPE."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field, PositiveFloat

from deepinfer_core.layers import MAX_EXPERTS, SelfAttention, Size
from deepinfer_models.deepseek_moe import DeepseekMoE, DeepseekMoEConfig


class Glm4MoeConfig(DeepseekMoEConfig, frozen=True):
    partial_rope: ClassVar[bool] = True

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131_072
    rms_norm_eps: PositiveFloat = 1e-5
    partial_rotary_factor: float = 0.5
    use_qk_norm: bool = False
    moe_intermediate_size: Size = 1408
    n_routed_experts: int = Field(128, gt=0, le=MAX_EXPERTS)


class Glm4Moe(DeepseekMoE):
    def __init__(self, config: Glm4MoeConfig) -> None:
        attention, width, bias = config.attention(), config.hidden_size, config.attention_bias
        eps = config.rms_norm_eps if config.use_qk_norm else None

        def self_attn(name: str, cache: str) -> SelfAttention:
            return SelfAttention(
                name, width, attention, cache=cache, qkv_bias=bias, qk_norm_eps=eps
            )

        super().__init__(config, self_attn)
