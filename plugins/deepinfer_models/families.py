"""The families, by the names that a config.json gives them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pkgutil import resolve_name
from typing import Any

from deepinfer_core.api import Architecture, Settings, StartupError

# A family's `model_type` names its module, which holds the classes `NAME` and `NAMEConfig`.
MODEL_TYPES = {
    "GraniteForCausalLM": "granite",
    "GraniteMoeForCausalLM": "granitemoe",
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "MixtralForCausalLM": "mixtral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
}


def architecture(name: str, config: Mapping[str, Any], settings: Settings) -> Architecture:
    from deepinfer_core.layers import LayeredArchitecture

    model_type = MODEL_TYPES[name]
    # transformers goes by the model type alone, and would run another model.
    if config.get("model_type") not in (None, model_type):
        raise StartupError(
            f"config.json: model_type is {config['model_type']!r}, but that of {name} is"
            f" {model_type!r}"
        )
    model = f"deepinfer_models.{model_type}:{name.removesuffix('ForCausalLM')}"
    checked = resolve_name(f"{model}Config").read(config, settings)
    return LayeredArchitecture(partial(resolve_name(model), checked))
