"""DeepSeek-V3's stack, which GLM has too: dense layers first, then shared and routed experts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from pydantic import AliasChoices, Field, PositiveFloat

from deepinfer_core.layers import (
    MAX_EXPERTS,
    MAX_LAYERS,
    Decoder,
    DecoderConfig,
    DecoderLayer,
    GroupedMoE,
    GroupedRouting,
    LatentSelfAttention,
    ResidualStream,
    RMSNorm,
    RoutedExperts,
    SelfAttention,
    Size,
    expert_matrices,
    gated_mlp,
    shared_expert,
)


class DeepseekMoEConfig(DecoderConfig, frozen=True):
    first_k_dense_replace: int = 1
    moe_intermediate_size: Size
    n_routed_experts: int = Field(gt=0, le=MAX_EXPERTS)
    n_shared_experts: int = Field(1, gt=0, le=MAX_EXPERTS)
    num_experts_per_tok: int = 8
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1.0
    attention_bias: bool = False
    num_nextn_predict_layers: int = Field(
        1,
        ge=0,
        le=MAX_LAYERS,
        validation_alias=AliasChoices("num_nextn_predict_layers", "num_mtp_layers"),
    )
    # Only the releases' own code reads these, and other values would choose DeepSeek-V2's router.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1

    def has_experts(self, layer: int) -> bool:
        return layer >= self.first_k_dense_replace

    def mixture(self, name: str) -> GroupedMoE:
        width, inner = self.hidden_size, self.moe_intermediate_size
        matrices = expert_matrices(f"{name}.experts", self.n_routed_experts, width, inner)
        shared = shared_expert(f"{name}.shared_experts", width, self.n_shared_experts * inner)
        experts = RoutedExperts(*matrices, self.num_experts_per_tok, shared=shared)
        weighting = self.norm_topk_prob, self.routed_scaling_factor
        rule = GroupedRouting(self.n_group, self.topk_group, *weighting)
        return GroupedMoE(f"{name}.gate", experts, rule)


class DeepseekMoELayer(DecoderLayer):
    def __init__(
        self, config: DeepseekMoEConfig, index: int, self_attn: SelfAttention | LatentSelfAttention
    ) -> None:
        name, width, eps = f"model.layers.{index}", config.hidden_size, config.rms_norm_eps
        self.input_norm = RMSNorm(f"{name}.input_layernorm", width, eps)
        self.post_attention_norm = RMSNorm(f"{name}.post_attention_layernorm", width, eps)
        self.self_attn = self_attn
        self.mlp = (
            config.mixture(f"{name}.mlp")
            if config.has_experts(index)
            else gated_mlp(f"{name}.mlp", width, config.intermediate_size)
        )

    def forward(self, stream: ResidualStream) -> None:
        stream.add(self.self_attn(stream.norm(self.input_norm), stream))
        stream.add(self.mlp(stream.norm(self.post_attention_norm)))


class DeepseekMoE(Decoder):
    """`self_attn` makes an attention sublayer from its name and that of its KV cache."""

    def __init__(
        self,
        config: DeepseekMoEConfig,
        self_attn: Callable[[str, str], SelfAttention | LatentSelfAttention],
    ) -> None:
        depth = config.num_hidden_layers
        sublayers = (self_attn(f"model.layers.{i}.self_attn", f"kv.{i}") for i in range(depth))
        super().__init__(config, [DeepseekMoELayer(config, *each) for each in enumerate(sublayers)])
        # The layers for multi-token prediction are numbered on from the last, and only draft.
        drafting = range(depth, depth + config.num_nextn_predict_layers)
        self.ignored = tuple(f"model.layers.{index}." for index in drafting)
