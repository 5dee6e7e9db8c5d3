"""Qwen3.5's text model: Qwen3-Next with a projection for each input of the delta rule, and MLPs.

Its RoPE has sections for time, height and width. In text, all three are the token's position.
"""

from __future__ import annotations

from typing import ClassVar

from deepinfer_core.layers import Size
from deepinfer_models.qwen3_next import Qwen3Next, Qwen3NextConfig


class Qwen3_5Config(Qwen3NextConfig, frozen=True):
    projects_by_head: ClassVar[bool] = False

    num_key_value_heads: Size | None = 4

    def has_experts(self, layer: int) -> bool:
        return False


class Qwen3_5(Qwen3Next):
    pass
