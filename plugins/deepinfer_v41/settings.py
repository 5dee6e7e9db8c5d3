"""The settings that only DeepSeek-V4.1 reads."""

from __future__ import annotations

from typing import Literal

from pydantic import PositiveInt

from deepinfer_core.api import Settings


class V41Settings(Settings):
    swa_replay: Literal["exact", "bounded", "off"] = "exact"
    """How much of a prompt DeepSeek-V4.1's decoder layers run on. bounded is approximate."""
    swa_replay_tokens: PositiveInt = 140
    """The suffix that bounded replay keeps."""
    quantize_attention_output: bool = True
    """Turn off for DeepSeek-V4.1-Flash's September release."""
