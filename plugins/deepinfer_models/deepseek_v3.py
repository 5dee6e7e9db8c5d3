"""DeepSeek-V3, V3.1 and R1, and Kimi K2: multi-head latent attention, and many small experts."""

from __future__ import annotations

import math
from typing import Any

from pydantic import Field, PositiveFloat, model_validator

from deepinfer_core.layers import MAX_EXPERTS, MLA, LatentAttentionSpec, LatentSelfAttention, Size
from deepinfer_models.deepseek_moe import DeepseekMoE, DeepseekMoEConfig

# The norms of the latents do not take `rms_norm_eps`, in transformers or in the releases' code.
LATENT_NORM_EPS = 1e-6


class DeepseekV3Config(DeepseekMoEConfig, frozen=True):
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool | None = True
    max_position_embeddings: Size = 4096
    first_k_dense_replace: int = 3
    moe_intermediate_size: Size = 2048
    n_routed_experts: int = Field(256, gt=0, le=MAX_EXPERTS)
    n_group: Size = 8
    topk_group: Size = 4
    routed_scaling_factor: PositiveFloat = 2.5

    @model_validator(mode="before")
    @classmethod
    def _derive_heads(cls, given: dict[str, Any]) -> dict[str, Any]:
        """RoPE sees only its own channels, and every head has keys of its own."""
        turned = given.get("qk_rope_head_dim", cls.model_fields["qk_rope_head_dim"].default)
        return given | {"head_dim": turned, "num_key_value_heads": None}

    def latent_attention(self) -> MLA:
        rope, channels = self.rope, (self.qk_nope_head_dim, self.qk_rope_head_dim)
        scale = sum(channels) ** -0.5
        if rope.rope_type != "default":  # YaRN's sharpening, for the channels that RoPE leaves too.
            scale *= (1 + 0.1 * rope.mscale_all_dim * math.log(max(rope.factor, 1))) ** 2
        sizes = self.num_attention_heads, self.kv_lora_rank, *channels, self.v_head_dim
        return MLA(LatentAttentionSpec(*sizes, scale, bool(self.rope_interleave)), rope.embedding())


class DeepseekV3(DeepseekMoE):
    def __init__(self, config: DeepseekV3Config) -> None:
        attention = config.latent_attention()

        def self_attn(name: str, cache: str) -> LatentSelfAttention:
            return LatentSelfAttention(
                name,
                config.hidden_size,
                attention,
                cache=cache,
                query_rank=config.q_lora_rank,
                eps=LATENT_NORM_EPS,
                bias=config.attention_bias,
            )

        super().__init__(config, self_attn)
