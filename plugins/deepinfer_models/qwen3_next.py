"""Qwen3-Next: Qwen3.5's layers, with the delta rule's projections joined by head."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

from torch import Tensor

from deepinfer_core.layers import ExpertCount, Size, gated_mlp
from deepinfer_models.qwen3_5 import Qwen3_5
from deepinfer_models.qwen3_5_moe import Qwen3_5MoeConfig


class Qwen3NextConfig(Qwen3_5MoeConfig, frozen=True):
    projects_by_head: ClassVar[bool] = True

    intermediate_size: Size = 5632
    num_experts: ExpertCount = 512
    num_experts_per_tok: int = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()

    def feed_forward(self, name: str, layer: int) -> Callable[[Tensor], Tensor]:
        sparse = (layer + 1) % self.decoder_sparse_step == 0 and layer not in self.mlp_only_layers
        if self.num_experts and sparse:
            return self.mixture(name, renormalize=self.norm_topk_prob)
        return gated_mlp(name, self.hidden_size, self.intermediate_size)


Qwen3Next = Qwen3_5
