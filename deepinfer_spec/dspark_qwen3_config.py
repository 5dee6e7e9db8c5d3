"""The config of DeepSeek's DSpark checkpoints for Qwen3."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from deepinfer_core.api import StartupError
from deepinfer_core.api.record import explain

ARCHITECTURE = "Qwen3DSparkModel"
MAX_BLOCK_SIZE = 64


class Config(BaseModel, frozen=True):
    """A `Literal` marks a key whose other values are not implemented."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt = 128
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10_000.0
    rope_type: Literal["default"] = "default"
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    layer_types: tuple[Literal["full_attention"], ...] = ()

    block_size: int = Field(ge=1, le=MAX_BLOCK_SIZE)
    mask_token_id: NonNegativeInt
    num_target_layers: PositiveInt
    target_layer_ids: tuple[int, ...] = Field(min_length=1)
    """The layers whose outputs it reads. -1 is the embedding."""
    markov_rank: NonNegativeInt
    markov_head_type: Literal["vanilla"] = "vanilla"
    enable_confidence_head: bool
    confidence_head_with_markov: bool = False


def read_config(name: str, raw: Mapping[str, Any], target: Mapping[str, Any]) -> Config:
    """Check a draft checkpoint's config.json, and that it was made for the model in use."""
    if raw.get("architectures") != [ARCHITECTURE]:
        raise StartupError(
            f"{name} is not a DSpark checkpoint for Qwen3 ({ARCHITECTURE}); "
            'to draft with an ordinary model, set plugins.spec.method = "draft_model"'
        )
    values = {key: value for key, value in raw.items() if value is not None}
    # Releases of transformers differ in where they write these.
    for rope in (raw.get("rope_parameters"), raw.get("rope_scaling")):
        if isinstance(rope, dict):
            values |= {"rope_type": rope.get("type", "default")} | rope
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        raise StartupError(f"{name}: config.json: {explain(error)}") from None

    trained_for = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "num_hidden_layers": config.num_target_layers,
    }
    for key, expected in trained_for.items():
        if target.get(key) != expected:
            raise StartupError(
                f"{name} drafts for a model whose {key} is {expected}, not {target.get(key)}"
            )
    checks = {
        "target_layer_ids must lie before the model's last layer": all(
            -1 <= layer < config.num_target_layers - 1 for layer in config.target_layer_ids
        ),
        "mask_token_id is outside the vocabulary": config.mask_token_id < config.vocab_size,
        "num_key_value_heads must divide num_attention_heads": (
            config.num_attention_heads % config.num_key_value_heads == 0
        ),
    }
    for problem, holds in checks.items():
        if not holds:
            raise StartupError(f"{name}: config.json: {problem}")
    return config
