"""Gemma 4's text model: Gemma 3, with wider heads in the global layers and normalised values.

Its sizes differ in whether the global layers take their keys for values, the last layers use the
KV cache of earlier ones, each layer has an embedding of its own, and experts run beside the MLP.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator
from torch import Tensor

from deepinfer_core.layers import (
    GELU,
    MAX_EXPERTS,
    Attention,
    Batch,
    Decoder,
    DecoderLayer,
    Embedding,
    LayerCount,
    Linear,
    Module,
    MoE,
    Parameter,
    ResidualStream,
    RMSNorm,
    RopeParameters,
    RoutedExperts,
    SelfAttention,
    Settings,
    Size,
    StartupError,
    expert_matrices,
    gated_mlp,
    gelu,
)
from deepinfer_models.gemma3 import GemmaConfig

_GLOBAL_KEYS = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}


class Gemma4Config(GemmaConfig, frozen=True):
    default_ropes: ClassVar = {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e6,
        },
    }

    vocab_size: Size = 262_144
    num_hidden_layers: LayerCount = 30
    sliding_window: Size | None = 512
    use_bidirectional_attention: Literal["vision"] | None = None
    rope_scaling: dict[str, Any] = Field({}, max_length=0)
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Size = 262_144
    hidden_size_per_layer_input: int = Field(256, ge=0, le=1 << 16)
    enable_moe_block: bool = False
    num_experts: int | None = Field(None, ge=0, le=MAX_EXPERTS)
    top_k_experts: int | None = None
    moe_intermediate_size: Size | None = None

    @classmethod
    def read(cls, raw: Mapping[str, Any], settings: Settings) -> Self:
        """transformers 5 saves the global layers' heads as a `per_layer_config`."""
        keys = {**raw, "per_layer_config": None}
        if not raw.get("attention_k_eq_v"):
            keys["num_global_key_value_heads"] = None
        if raw.get("hidden_size_per_layer_input", 0) is None:
            keys["hidden_size_per_layer_input"] = 0
        if (by_layer := raw.get("per_layer_config")) is None:
            return super().read(keys, settings)

        refusal = "config.json: per_layer_config may only give all global layers the same heads"
        if not (isinstance(by_layer, dict) and all(isinstance(v, dict) for v in by_layer.values())):
            raise StartupError(refusal)
        own: dict[str, Any] = next(iter(by_layer.values()), {})
        keys |= {name: own.get(key, raw.get(key)) for key, name in _GLOBAL_KEYS.items()}
        config = super().read(keys, settings)
        given = {str(layer).lstrip("0"): each for layer, each in by_layer.items()}
        for layer in range(config.num_hidden_layers):
            expected = {} if config.slides(layer) else own
            if given.get(str(layer).lstrip("0"), {}) != expected or own.keys() - _GLOBAL_KEYS:
                raise StartupError(refusal)
        return config

    def slides(self, layer: int) -> bool:
        return super().slides(layer) and layer < self.num_hidden_layers - 1

    @cached_property
    def global_rope(self) -> RopeParameters:
        return self.read_rope(self._rope_table("full_attention"), self.global_head_dim)

    def cache_layer(self, layer: int) -> int:
        """Return the layer whose keys and values one attends to."""
        owners = range(min(layer + 1, self.num_hidden_layers - self.num_kv_shared_layers))
        alike = [owner for owner in owners if self.slides(owner) == self.slides(layer)]
        if not alike:
            raise StartupError(f"config.json: num_kv_shared_layers leaves layer {layer} no keys")
        return alike[-1]

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.num_attention_heads % (self.num_global_key_value_heads or 1):
            raise ValueError("num_global_key_value_heads must divide num_attention_heads")
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input must be at least vocab_size")
        return self


class Gemma4Experts(Module):
    """They read the residual stream by themselves, and their sum is normalised like the MLP's."""

    def __init__(self, config: Gemma4Config, name: str) -> None:
        count, inner, top_k = config.num_experts, config.moe_intermediate_size, config.top_k_experts
        if not (count and inner and top_k):
            raise StartupError(
                "config.json: enable_moe_block needs num_experts, top_k_experts and"
                " moe_intermediate_size"
            )
        width, eps = config.hidden_size, config.rms_norm_eps
        self.pre_norm, self.mlp_norm, self.post_norm = (
            RMSNorm(f"{name}.{place}_feedforward_layernorm_{branch}", width, eps)
            for place, branch in (("pre", 2), ("post", 1), ("post", 2))
        )
        self.router_norm = RMSNorm(f"{name}.router", width, eps, divisor=width**0.5, gain="scale")
        self.expert_scales = Parameter(f"{name}.router.per_expert_scale", count)
        matrices = expert_matrices(f"{name}.experts", count, width, inner)
        experts = RoutedExperts(*matrices, top_k, activation=GELU)
        self.moe = MoE(f"{name}.router.proj", experts, renormalize=True)

    def __call__(self, hidden: Tensor, dense: Tensor) -> Tensor:
        ids, weights = self.moe.route(self.router_norm(hidden))
        weights = weights * self.expert_scales.data[ids]
        routed = self.moe.experts(self.pre_norm(hidden), ids, weights)
        return self.mlp_norm(dense) + self.post_norm(routed)


class PerLayerEmbedding(Module):
    """Gives [T, layers, width]: a token's own vector for each layer, and one from its embedding."""

    def __init__(self, config: Gemma4Config) -> None:
        width, words = config.hidden_size_per_layer_input, config.vocab_size_per_layer_input
        joined, hidden = config.num_hidden_layers * width, config.hidden_size
        self.table = Embedding("model.embed_tokens_per_layer", words, joined, scale=width**0.5)
        self.projection = Linear(hidden, {"model.per_layer_model_projection": joined})
        self.norm = RMSNorm("model.per_layer_projection_norm", width, config.rms_norm_eps)
        self.shape, self.scale = (config.num_hidden_layers, width), hidden**-0.5

    def __call__(self, token_ids: Tensor, embeddings: Tensor) -> Tensor:
        projected = (self.projection(embeddings) * self.scale).reshape(-1, self.shape[1])
        own = self.table(token_ids).view(-1, *self.shape)
        return (self.norm(projected).view(own.shape) + own).mul(0.5**0.5)


class PerLayerInput(Module):
    def __init__(self, config: Gemma4Config, name: str) -> None:
        width, inner = config.hidden_size, config.hidden_size_per_layer_input
        self.gate = Linear(width, {f"{name}.per_layer_input_gate": inner})
        self.projection = Linear(inner, {f"{name}.per_layer_projection": width})
        self.norm = RMSNorm(f"{name}.post_per_layer_input_norm", width, config.rms_norm_eps)

    def __call__(self, hidden: Tensor, own: Tensor) -> Tensor:
        return self.norm(self.projection((gelu(self.gate(hidden).float()) * own).to(own.dtype)))


class Gemma4Layer(DecoderLayer):
    def __init__(self, config: Gemma4Config, index: int, attention: Attention) -> None:
        name, width, eps = f"model.layers.{index}", config.hidden_size, config.rms_norm_eps
        self.input_norm, self.attention_norm, self.pre_mlp_norm, self.mlp_norm = (
            RMSNorm(f"{name}.{place}_layernorm", width, eps)
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        shares = config.cache_layer(index) != index
        keys_are_values = config.attention_k_eq_v and not config.slides(index)
        self.self_attn = SelfAttention(
            f"{name}.self_attn",
            width,
            attention,
            cache=f"kv.{config.cache_layer(index)}",
            projections="q" if shares else "qk" if keys_are_values else "qkv",
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            qk_norm_eps=eps,
        )
        inner = config.intermediate_size * (2 if shares and config.use_double_wide_mlp else 1)
        self.mlp = gated_mlp(f"{name}.mlp", width, inner, activation=GELU)
        self.experts = Gemma4Experts(config, name) if config.enable_moe_block else None
        self.own_input = PerLayerInput(config, name) if config.hidden_size_per_layer_input else None
        self.scalar, self.index = Parameter(f"{name}.layer_scalar", 1), index

    def forward(self, stream: ResidualStream) -> None:
        stream.add(self.self_attn(stream.norm(self.input_norm), stream), self.attention_norm)
        output = self.mlp(stream.norm(self.pre_mlp_norm))
        stream.add(self.mlp_norm(self.experts(stream.read(), output) if self.experts else output))
        if self.own_input:
            stream.add(self.own_input(stream.read(), stream.beside["per_layer"][:, self.index]))
        stream.scale(self.scalar.data)


class Gemma4(Decoder):
    renamed: ClassVar = {".experts.": ".moe.experts."}  # As in some quantised releases.

    def __init__(self, config: Gemma4Config) -> None:
        local = config.attention(scale=1, window=config.window, value_norm=True)
        rope, kv_heads = config.global_rope, config.num_global_key_value_heads
        full = config.attention(scale=1, rope=rope, kv_heads=kv_heads, value_norm=True)
        super().__init__(
            config,
            [
                Gemma4Layer(config, index, local if config.slides(index) else full)
                for index in range(config.num_hidden_layers)
            ],
            embedding_scale=config.hidden_size**0.5,
            logits_softcap=config.final_logit_softcapping,
        )
        self.per_layer = PerLayerEmbedding(config) if config.hidden_size_per_layer_input else None
        # The releases keep the key and value matrices of layers that have no use for them.
        sharing = range(len(self.layers) - config.num_kv_shared_layers, len(self.layers))
        self.ignored = tuple(f"model.layers.{i}.self_attn.{p}_" for i in sharing for p in "kv")

    def beside_stream(self, batch: Batch, embeddings: Tensor) -> dict[str, Tensor]:
        return {"per_layer": self.per_layer(batch.token_ids, embeddings)} if self.per_layer else {}
