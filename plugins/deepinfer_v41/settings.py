"""The settings that only DeepSeek-V4.1 reads, and its place as the default model."""

from __future__ import annotations

from typing import Literal

from pydantic import Field, JsonValue, PositiveInt

from deepinfer_core.api import Settings

DEFAULT_MODEL = "deepseek-ai/DeepSeek-V4.1-Flash-1017"
_OURS: dict[str, JsonValue] = {"read_by": "DeepseekV41"}


class V41Settings(Settings):
    model: str = Field(
        DEFAULT_MODEL, min_length=1, description=Settings.model_fields["model"].description
    )
    swa_replay: Literal["exact", "bounded", "off"] = Field(
        "exact", title="replay", json_schema_extra={**_OURS, "same_answer": ["off", "exact"]}
    )
    """How much of a prompt DeepSeek-V4.1's decoder layers run on: exact, bounded (which is
    approximate) or off (all of it)."""
    swa_replay_tokens: PositiveInt = Field(140, json_schema_extra=_OURS)
    """The number of a prompt's last tokens that bounded replay runs."""
    quantize_attention_output: bool = Field(True, json_schema_extra=_OURS)
    """Round DeepSeek-V4.1's attention output to FP8. Default: as the checkpoint was trained."""
