"""Gemma 3: local and global layers with a RoPE each, and a norm on both sides of each sublayer."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from pydantic import PositiveFloat

from deepinfer_core.layers import (
    GELU,
    Attention,
    Decoder,
    DecoderConfig,
    DecoderLayer,
    LayerCount,
    ResidualStream,
    RMSNorm,
    RopeParameters,
    SelfAttention,
    Settings,
    Size,
    StartupError,
    gated_mlp,
)


class GemmaConfig(DecoderConfig, frozen=True):
    """What Gemma 3 and 4 share. Releases leave out even the sizes, where they are the defaults."""

    default_ropes: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 131_072
    tie_word_embeddings: bool = True
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attention_bias: bool = False
    final_logit_softcapping: PositiveFloat | None = None
    sliding_window: Size | None = 4096

    @classmethod
    def read(cls, raw: Mapping[str, Any], settings: Settings) -> Self:
        config = super().read({**raw, "hidden_act": None}, settings)  # Gemma does not read it.
        config.check_rope(config.global_rope)
        return config

    @property
    def window(self) -> int | None:
        return self.sliding_window

    def slides(self, layer: int) -> bool:
        return super().slides(layer) if self.layer_types else (layer + 1) % 6 > 0

    @cached_property
    def rope(self) -> RopeParameters:
        """That of the local layers, which is never stretched, and so limits the context."""
        return self.read_rope(self._rope_table("sliding_attention"))

    @cached_property
    def global_rope(self) -> RopeParameters:
        return self.read_rope(self._rope_table("full_attention"))

    def _rope_table(self, kind: str) -> Mapping[str, Any]:
        tables = self.rope_parameters or self.default_ropes
        if not all(isinstance(table, dict | None) for table in tables.values()):
            raise StartupError("config.json: rope_parameters must be given for each type of layer")
        return tables.get(kind) or {}


class Gemma3Config(GemmaConfig, frozen=True):
    vocab_size: Size = 262_208
    num_hidden_layers: LayerCount = 26
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window_pattern: Size = 6
    rope_theta: float = 1_000_000.0
    rope_local_base_freq: float = 10_000.0
    attn_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] = False

    def slides(self, layer: int) -> bool:
        in_pattern = (layer + 1) % self.sliding_window_pattern > 0
        return super().slides(layer) if self.layer_types else in_pattern

    def _rope_table(self, kind: str) -> Mapping[str, Any]:
        if kind == "full_attention":
            return {**super()._rope_table(kind), **self.rope_scaling}
        return {"rope_theta": self.rope_local_base_freq, **super()._rope_table(kind)}


class Gemma3Layer(DecoderLayer):
    def __init__(self, config: Gemma3Config, index: int, attention: Attention) -> None:
        name, width, eps = f"model.layers.{index}", config.hidden_size, config.rms_norm_eps
        self.input_norm, self.attention_norm, self.pre_mlp_norm, self.mlp_norm = (
            RMSNorm(f"{name}.{place}_layernorm", width, eps, offset=1)
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        self.self_attn = SelfAttention(
            f"{name}.self_attn",
            width,
            attention,
            cache=f"kv.{index}",
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            qk_norm_eps=eps,
            qk_norm_offset=1,
        )
        self.mlp = gated_mlp(f"{name}.mlp", width, config.intermediate_size, activation=GELU)

    def forward(self, stream: ResidualStream) -> None:
        stream.add(self.self_attn(stream.norm(self.input_norm), stream), self.attention_norm)
        stream.add(self.mlp(stream.norm(self.pre_mlp_norm)), self.mlp_norm)


class Gemma3(Decoder):
    def __init__(self, config: Gemma3Config) -> None:
        scale = config.query_pre_attn_scalar**-0.5
        local = config.attention(scale=scale, window=config.window)
        full = config.attention(scale=scale, rope=config.global_rope)
        super().__init__(
            config,
            [
                Gemma3Layer(config, index, local if config.slides(index) else full)
                for index in range(config.num_hidden_layers)
            ],
            embedding_scale=config.hidden_size**0.5,
            norm_offset=1,
            logits_softcap=config.final_logit_softcapping,
        )
