"""How Llama, Qwen and Granite differ, and what their config.json says."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, ValidationError

from deepinfer_core.api import StartupError
from deepinfer_core.api.record import explain


@dataclass(frozen=True)
class Family:
    qkv_bias: bool = False
    """Biases on the query, key and value projections, whatever `attention_bias` says."""
    qk_norm: bool = False
    multipliers: bool = False
    """Granite's factors on embeddings, attention scores, residual branches and logits."""
    experts: Literal["one tensor each", "stacked"] | None = None
    head_dim: int | None = None
    """Used if the config names none. None: the width divided by the number of heads."""


FAMILIES = {
    "LlamaForCausalLM": Family(),
    "Qwen2ForCausalLM": Family(qkv_bias=True),
    "Qwen3ForCausalLM": Family(qk_norm=True, head_dim=128),
    "Qwen3MoeForCausalLM": Family(qk_norm=True, experts="one tensor each"),
    "GraniteForCausalLM": Family(multipliers=True),
    "GraniteMoeForCausalLM": Family(multipliers=True, experts="stacked"),
}

MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "logits_scaling")

# Far above any real model. Past these, start-up would overflow, or list tensors without end.
MAX_LAYERS, MAX_EXPERTS = 1 << 10, 1 << 13
Size = Annotated[int, Field(gt=0, le=1 << 24)]


class DecoderConfig(BaseModel, frozen=True, allow_inf_nan=False):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: int = Field(gt=0, le=MAX_LAYERS)
    num_attention_heads: Size
    num_key_value_heads: Size = 0
    head_dim: Size = 0
    max_position_embeddings: Size = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    tie_word_embeddings: bool = False

    rope_theta: float = Field(10_000.0, ge=1)
    rope_parameters: dict[str, Any] = Field(
        {}, validation_alias=AliasChoices("rope_scaling", "rope_parameters")
    )

    attention_multiplier: float = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0

    num_experts: int = Field(
        0, le=MAX_EXPERTS, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: int = 0
    moe_intermediate_size: Size = 0
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()

    def has_experts(self, layer: int) -> bool:
        sparse = (layer + 1) % self.decoder_sparse_step == 0 and layer not in self.mlp_only_layers
        return self.num_experts > 0 and sparse


def read_config(raw: Mapping[str, Any], family: Family) -> DecoderConfig:
    """Check a config.json, and fill in what its family leaves unsaid."""
    _refuse_unsupported(raw)
    try:
        config = DecoderConfig.model_validate({k: v for k, v in raw.items() if v is not None})
    except ValidationError as error:
        raise StartupError(f"config.json: {explain(error)}") from None

    heads = config.num_attention_heads
    head_dim = config.head_dim or family.head_dim or config.hidden_size // heads
    filled: dict[str, Any] = {
        "head_dim": head_dim,
        "num_key_value_heads": config.num_key_value_heads or heads,
        "moe_intermediate_size": config.moe_intermediate_size or config.intermediate_size,
        "num_experts": config.num_experts if family.experts else 0,
        # Granite takes the softmax after the top k, which is the same as renormalising.
        "norm_topk_prob": config.norm_topk_prob or family.experts == "stacked",
    }
    if not family.multipliers:
        filled |= dict.fromkeys(MULTIPLIERS, 1.0) | {"attention_multiplier": head_dim**-0.5}
    config = config.model_copy(update=filled)

    if heads % config.num_key_value_heads:
        raise StartupError("config.json: num_key_value_heads must divide num_attention_heads")
    if config.num_experts and not 0 < config.num_experts_per_tok <= config.num_experts:
        raise StartupError(f"config.json: num_experts_per_tok must be 1 to {config.num_experts}")
    return config


def _refuse_unsupported(raw: Mapping[str, Any]) -> None:
    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise StartupError(
            f"quantisation {method or quantization!r} is not supported for this architecture; "
            "use a bfloat16, float16 or float32 checkpoint"
        )
    only = {
        "hidden_act": "silu",
        "mlp_bias": False,
        "use_sliding_window": False,
        "partial_rotary_factor": 1,
    }
    for key, supported in only.items():
        if raw.get(key) not in (None, supported):
            raise StartupError(f"config.json: {key} = {raw[key]!r} is not supported")
