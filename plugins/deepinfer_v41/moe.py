"""The feed-forward sublayer: a few routed experts, and one that every token takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from deepinfer_core.api import MlpWeights
from deepinfer_core.reference.invariant import softplus
from deepinfer_v41.loader import Loader


class MixtureOfExperts:
    def __init__(self, load: Loader, layer: int) -> None:
        config, backends = load.config, load.context.backends
        num_experts, self.top_k = config.text.experts(layer)
        self.scale = config.text.routed_scaling_factor
        self.ops = backends.layer_ops
        self.router = load.plain("gate", float32=True)
        media_bias = "gate.bias_vl" if config.vision else "gate.bias"
        self.biases = load.tensor("gate.bias", media_bias, dtype=torch.float32).view(2, -1)

        def read(
            names: Sequence[str], format: Literal["fp8", "fp4"], stack: int | None
        ) -> MlpWeights:
            gate_up = (f"{name}.{matrix}" for name in names for matrix in ("w1", "w3"))
            return MlpWeights(
                load.weight(*gate_up, format=format, stack=stack),
                load.weight(*(f"{name}.w2" for name in names), format=format, stack=stack),
                limit=config.text.swiglu_limit or None,
            )

        def read_routed(experts: Sequence[int]) -> MlpWeights:
            names = [f"experts.{expert}" for expert in experts]
            return read(names, config.quantization.expert_dtype, len(names))

        shared = backends.gemm.mlp(read(["shared_experts"], "fp8", None))
        self.mixture = backends.dispatch.mixture(
            num_experts, read_routed, gemm=backends.gemm, shared=shared
        )

    def __call__(self, x: Tensor, is_media: Tensor | None) -> Tensor:
        logits = self.router(x)
        ids, weights = self.ops.route_biased(
            logits, self.top_k, self.biases, is_media, scale=self.scale
        )
        if self.top_k == 1:  # DeepSeek's router does not normalise a lone pick's score away.
            weights = softplus(logits.gather(1, ids.long())).sqrt() * self.scale
        return self.mixture(x, ids, weights)

    def idle(self, nothing: Tensor) -> None:
        """Take part with no tokens: other ranks' may need the experts that this one holds."""
        weights = nothing.new_empty((0, self.top_k), dtype=torch.float32)
        self.mixture(nothing, weights.int(), weights)
