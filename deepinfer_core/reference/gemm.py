"""Products with weights."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from deepinfer_core.api import Experts, Gemm, Layer, MlpWeights, Target, Weight
from deepinfer_core.reference.invariant import matmul, silu


class ReferenceGemm(Gemm):
    """`mlp` and `experts` are made of `linear`, so overriding that one changes all three."""

    def __init__(self, target: Target) -> None:
        self.invariant = target.settings.batch_invariant

    def linear(
        self, weight: Weight, *, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
    ) -> Layer:
        def run(x: Tensor) -> Tensor:
            y = matmul(x, weight.data, invariant=self.invariant)
            return (y if bias is None else y + bias).to(out_dtype or x.dtype)

        return run

    def mlp(self, weights: MlpWeights) -> Layer:
        return _Mlp(self, weights)

    def experts(self, weights: MlpWeights) -> Experts:
        mlps = [_Mlp(self, _one_expert(weights, index)) for index in range(len(weights.down.data))]

        def run(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
            tokens, k = expert_ids.shape
            ids, order = expert_ids.flatten().sort(stable=True)
            # This waits for the device, which is why the reference cannot be captured.
            counts = ids.bincount(minlength=len(mlps)).tolist()
            inputs = x[order // k].split(counts)
            factors = weights.flatten()[order, None].split(counts)
            pieces = [mlps[i](inputs[i], factors[i]) for i, count in enumerate(counts) if count]
            outputs = x.new_empty(tokens * k, x.shape[1])
            if pieces:
                outputs[order] = torch.cat(pieces)
            return outputs.view(tokens, k, x.shape[1])

        return run


class _Mlp:
    def __init__(self, gemm: Gemm, weights: MlpWeights) -> None:
        self._gate_up = gemm.linear(weights.gate_up)
        self._down = gemm.linear(weights.down)

    def __call__(self, x: Tensor, factors: Tensor | None = None) -> Tensor:
        gate, up = self._gate_up(x).float().chunk(2, dim=-1)
        activation = silu(gate) * up
        if factors is not None:
            activation *= factors
        return self._down(activation.to(x.dtype))


def _one_expert(stacks: MlpWeights, index: int) -> MlpWeights:
    def pick(stack: Weight) -> Weight:
        scales = None if stack.scales is None else stack.scales[index]
        return replace(stack, data=stack.data[index], scales=scales)

    return replace(stacks, gate_up=pick(stacks.gate_up), down=pick(stacks.down))
