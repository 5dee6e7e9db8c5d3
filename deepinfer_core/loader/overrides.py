"""The `hf_overrides` setting: values that stand in for those of config.json."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

_ROPE_TABLES = {"rope_scaling", "rope_parameters"}  # As transformers 4 and 5 spell it.
_NAMES = {"architectures", "model_type"}
_LAYER = re.compile(r"(?:^|\.)layers\.(\d{1,9})\.")


def apply_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A value replaces the old one whole, but a nested config such as text_config is updated."""
    result, text = dict(config), overrides.get("text_config", {})
    if isinstance(config.get("text_config"), dict) and isinstance(text, dict):
        # The text model reads only its own table, and would ignore a value beside it.
        keys = [key for key in overrides if key not in _NAMES and not key.endswith("_config")]
        overrides = {**overrides, "text_config": {key: overrides[key] for key in keys} | text}
    # Either spelling of RoPE must take effect, whichever the file has.
    for key in sorted(_ROPE_TABLES & config.keys()):
        if isinstance(config[key], dict) and overrides.keys() & {"rope_theta", *_ROPE_TABLES}:
            result[key] = dict(config[key])
            if "rope_theta" in result[key]:
                result["rope_theta"] = result[key].pop("rope_theta")
        if overrides.keys() & _ROPE_TABLES:
            del result[key]
    # transformers saves a type for each layer, and wants as many as there are layers.
    count, types = overrides.get("num_hidden_layers"), config.get("layer_types")
    if isinstance(count, int) and isinstance(types, list):
        result["layer_types"] = types[:count]
    for key, value in overrides.items():
        nested = key.endswith("_config") and key != "quantization_config"
        if nested and isinstance(value, dict) and isinstance(config.get(key), dict):
            value = apply_overrides(config[key], value)
        result[key] = value
    return result


def is_cut_off(tensor: str, overrides: Mapping[str, Any]) -> bool:
    """Whether a tensor belongs to a layer that the user has asked to leave out."""
    if isinstance(text := overrides.get("text_config"), dict) and is_cut_off(tensor, text):
        return True
    count, layer = str(overrides.get("num_hidden_layers")), _LAYER.search(tensor)
    return layer is not None and count.isdecimal() and int(layer[1]) >= int(count)
