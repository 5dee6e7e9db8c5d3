"""The families, by the names that a config.json gives them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pkgutil import resolve_name
from typing import Any

from deepinfer_core.api import Architecture, Settings, StartupError

# A family's `model_type`, less `_text`, names its module, with the classes `NAME` and `NAMEConfig`.
MODEL_TYPES = {
    "DeepseekV3ForCausalLM": "deepseek_v3",
    "Gemma3ForCausalLM": "gemma3_text",
    "Gemma4ForCausalLM": "gemma4_text",
    "Gemma4UnifiedForCausalLM": "gemma4_unified_text",
    "Glm4MoeForCausalLM": "glm4_moe",
    "Glm4MoeLiteForCausalLM": "glm4_moe_lite",
    "GptOssForCausalLM": "gpt_oss",
    "GraniteForCausalLM": "granite",
    "GraniteMoeForCausalLM": "granitemoe",
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "MixtralForCausalLM": "mixtral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "Qwen3NextForCausalLM": "qwen3_next",
    "Qwen3_5ForCausalLM": "qwen3_5_text",
    "Qwen3_5MoeForCausalLM": "qwen3_5_moe_text",
}
# A multimodal model runs as its text model. Each has its own `model_type`, and that one's name.
MULTIMODAL = {
    "Gemma3ForConditionalGeneration": ("gemma3", "Gemma3ForCausalLM"),
    "Gemma4ForConditionalGeneration": ("gemma4", "Gemma4ForCausalLM"),
    "Gemma4UnifiedForConditionalGeneration": ("gemma4_unified", "Gemma4UnifiedForCausalLM"),
    "Glm4vMoeForConditionalGeneration": ("glm4v_moe", "Glm4MoeForCausalLM"),
    "KimiK25ForConditionalGeneration": ("kimi_k25", "DeepseekV3ForCausalLM"),
    "Kimi_K25ForConditionalGeneration": ("kimi_k25", "DeepseekV3ForCausalLM"),
    "Mistral3ForConditionalGeneration": ("mistral3", "MistralForCausalLM"),
    "Qwen2_5_VLForConditionalGeneration": ("qwen2_5_vl", "Qwen2ForCausalLM"),
    "Qwen3VLForConditionalGeneration": ("qwen3_vl", "Qwen3ForCausalLM"),
    "Qwen3_5ForConditionalGeneration": ("qwen3_5", "Qwen3_5ForCausalLM"),
    "Qwen3_5MoeForConditionalGeneration": ("qwen3_5_moe", "Qwen3_5MoeForCausalLM"),
}
# Other names of a model type, whose maths for text are the same.
_ALIASES = {
    "deepseek_v3": "kimi_k2",
    "glm4_moe": "glm4v_moe_text",
    "qwen2": "qwen2_5_vl_text",
    "qwen3": "qwen3_vl_text",
}
# Where transformers gives the text model of a multimodal type other defaults than its family's.
_TEXT_DEFAULTS: dict[str, dict[str, Any]] = {
    "glm4v_moe": {"attention_bias": True, "max_position_embeddings": 65_536},
    "qwen2_5_vl": {
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "max_window_layers": 80,
    },
    "qwen3_vl": {"rope_theta": 5e5, "max_position_embeddings": 128_000},
}
_TEXT_BODIES = ("model.language_model.", "language_model.model.")


def architecture(name: str, config: Mapping[str, Any], settings: Settings) -> Architecture:
    from deepinfer_core.layers import LayeredArchitecture

    described = str(config.get("quantization_config"))
    body = next((body for body in _TEXT_BODIES if body in described), "model.")
    if name in MULTIMODAL:
        name, config = _text_model(name, config)
    _check_type(name, MODEL_TYPES[name], config)
    module = MODEL_TYPES[name].removesuffix("_text")
    model = f"deepinfer_models.{module}:{name.removesuffix('ForCausalLM')}"
    checked = resolve_name(f"{model}Config").read(config, settings)
    return LayeredArchitecture(partial(resolve_name(model), checked), body=body)


def _text_model(name: str, config: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    model_type, text_name = MULTIMODAL[name]
    if config.get("model_type") == MODEL_TYPES[text_name]:  # It was saved alone, under this name.
        return text_name, config
    _check_type(name, model_type, config)
    text = config.get("text_config")
    if model_type == "qwen2_5_vl":
        text = _qwen2_5_vl_text(config)
    if not isinstance(text, dict):
        raise StartupError(f"config.json: {name} needs a text_config")
    # The head belongs to the whole model. Some releases say so only in the text model's config.
    tied = config.get("tie_word_embeddings") and {"tie_word_embeddings": True}
    return text_name, _TEXT_DEFAULTS.get(model_type, {}) | text | (tied or {})


def _qwen2_5_vl_text(config: Mapping[str, Any]) -> object:
    """Its releases have no `text_config`, and give plain RoPE over three axes a type of its own."""
    text = config.get("text_config") or {**config, "model_type": None}
    match text:
        case {"rope_scaling": {"type": "mrope", **rest}}:
            return {**text, "rope_scaling": {"type": "default", **rest}}
    return text


def _check_type(name: str, model_type: str, config: Mapping[str, Any]) -> None:
    # transformers goes by the model type alone, and would run another model.
    if config.get("model_type") not in (None, model_type, _ALIASES.get(model_type)):
        raise StartupError(
            f"config.json: model_type is {config['model_type']!r}, but that of {name} is"
            f" {model_type!r}"
        )
