"""Qwen3.5 with a mixture of experts in every layer."""

from __future__ import annotations

from typing import Literal

from deepinfer_core.layers import ExpertCount, Size
from deepinfer_models.qwen3_5 import Qwen3_5, Qwen3_5Config


class Qwen3_5MoeConfig(Qwen3_5Config, frozen=True):
    intermediate_size: Size = 1  # No layer uses it, and the releases leave it out.
    num_key_value_heads: Size | None = 2
    num_experts: ExpertCount = 256
    num_experts_per_tok: int = 8
    norm_topk_prob: Literal[True] = True

    def has_experts(self, layer: int) -> bool:
        return True


class Qwen3_5Moe(Qwen3_5):
    pass
