"""The feed-forward sublayer: a few routed experts, and one that every token takes."""

from __future__ import annotations

import torch
from torch import Tensor

from deepinfer_core.api import BuildContext
from deepinfer_core.layers import (
    MLP,
    Linear,
    Matrix,
    Module,
    Parameter,
    RoutedExperts,
    expert_matrices,
)
from deepinfer_core.reference import softplus
from deepinfer_v41.config import Config
from deepinfer_v41.formats import BF16, FP8, Scaled

PROJECTIONS = ("w1", "w3", "w2")
"""The gate, up and down projections."""


class MixtureOfExperts(Module):
    features = frozenset({"biased_routing"})

    def __init__(self, config: Config, name: str, layer: int) -> None:
        text = config.text
        d, inner, limit = text.hidden_size, text.moe_intermediate_size, text.swiglu_limit or None
        count, self.top_k = text.experts(layer)
        self.scale = text.routed_scaling_factor
        self.router = Linear(
            d, {f"{name}.gate": count}, format=BF16, out_dtype=torch.float32, kind="router"
        )
        # The second serves the tokens of an image.
        biases = [f"{name}.gate.bias", f"{name}.gate.{'bias_vl' if config.vision else 'bias'}"]
        self.biases = Parameter(biases, count, stored="F32", dtype=torch.float32)

        gate, up, down = (f"{name}.shared_experts.{projection}" for projection in PROJECTIONS)
        gate_up = Matrix(d, {gate: inner, up: inner}, FP8)
        shared = MLP(gate_up, Matrix(inner, {down: d}, FP8), limit=limit)
        format = Scaled(config.quantization.expert_dtype)
        matrices = expert_matrices(
            f"{name}.experts", count, d, inner, projections=PROJECTIONS, format=format
        )
        self.routed = RoutedExperts(*matrices, self.top_k, shared=shared, limit=limit)

    def bind(self, context: BuildContext) -> None:
        self._ops, self._biases = context.backends.layer_ops, self.biases.data.view(2, -1)

    def rebind(self, context: BuildContext) -> bool:
        return True

    def __call__(self, x: Tensor, is_media: Tensor | None) -> Tensor:
        self.routed.begin(x)
        ids, weights = self._ops.route_tokens_biased(
            x, self.router.run, self.top_k, self._biases, is_media, scale=self.scale
        )
        if self.top_k == 1:  # DeepSeek's router does not normalise a lone pick's score away.
            weights = softplus(self.router(x).gather(1, ids.long())).sqrt() * self.scale
        return self.routed(x, ids, weights)

    def idle(self, nothing: Tensor) -> None:
        """Take part with no tokens: other ranks' may need the experts that this one holds."""
        weights = nothing.new_empty((0, self.top_k), dtype=torch.float32)
        self.routed(nothing, weights.int(), weights)
