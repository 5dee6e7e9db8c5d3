"""Products with weights."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from deepinfer_core.api import (
    SWIGLU,
    Experts,
    Gemm,
    Layer,
    MlpWeights,
    MovableExperts,
    Rewritable,
    Target,
    Weight,
)
from deepinfer_core.reference.invariant import matmul, sigmoid, silu
from deepinfer_core.reference.quantize import round_rows, round_to, weight_values

GEMM_FEATURES = frozenset(
    {"experts", "block_diagonal", "quantized_weights", "packed_weights", "swiglu_limit"}
) | {"activations", "expert_biases"}


class ReferenceGemm(Gemm):
    """The other products are made of `linear`, so overriding that one changes them all."""

    def __init__(
        self, target: Target, *, rounds_activation: bool = True, twin_of: Gemm | None = None
    ) -> None:
        """As a twin it takes a dispatch's `rounds_activation`, and a gemm's `rounds_inputs`."""
        self.invariant, self.rounds_activation = target.invariant, rounds_activation
        self._twin = twin_of

    def rounds_inputs(self, weights: Weight | MlpWeights) -> bool:
        return self._twin is not None and self._twin.rounds_inputs(weights)

    def linear(
        self, weight: Weight, *, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
    ) -> Layer:
        rounds = weight.may_round_input and self.rounds_inputs(weight)

        def run(x: Tensor) -> Tensor:
            if rounds:
                y = self._packed_product(round_rows(x), weight)
            elif weight.packed:
                y = self._packed_product(x, weight)
            else:
                inputs = x if weight.format == "plain" else round_to(x, "fp8")
                y = matmul(inputs, weight_values(weight), invariant=self.invariant)
            return (y if bias is None else y + bias).to(out_dtype or x.dtype)

        return Rewritable(run, (*weight.tensors.values(), bias), (weight.format, weight.group_size))

    def _packed_product(self, x: Tensor, weight: Weight) -> Tensor:
        values = weight_values(replace(weight, row_scales=None)).to(x.dtype)
        y = matmul(x, values, invariant=self.invariant)
        return y if weight.row_scales is None else y * weight.row_scales

    def mlp(self, weights: MlpWeights) -> Layer:
        return Rewritable.chain(*self.mlp_halves(weights))

    def mlp_halves(self, weights: MlpWeights) -> tuple[Layer, Layer]:
        mlp = _Mlp(self, weights)
        return Rewritable.of(lambda x: mlp.activate(x).to(x.dtype), mlp.gate_up), mlp.down

    def experts(self, weights: MlpWeights) -> Experts:
        mlps = [_Mlp(self, _one_expert(weights, index)) for index in range(len(weights.down.data))]

        def run(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
            tokens, k = expert_ids.shape
            ids, order = expert_ids.flatten().sort(stable=True)
            # This waits for the device, which is why the reference cannot be captured.
            unnamed, *counts = (ids + 1).bincount(minlength=1 + len(mlps)).tolist()
            order = order[unnamed:]
            inputs = x[order // k].split(counts)
            factors = weights.flatten()[order, None].split(counts)
            pieces = [mlps[i](inputs[i], factors[i]) for i, count in enumerate(counts) if count]
            outputs = x.new_empty(tokens * k, x.shape[1])
            if pieces:
                outputs[order] = torch.cat(pieces)
            return outputs.view(tokens, k, x.shape[1])

        products = (part for mlp in mlps for part in (mlp.gate_up, mlp.down))
        return Rewritable.of(run, *products, Rewritable(run, weights.biases or ()))

    def movable_experts(self, weights: MlpWeights) -> MovableExperts:
        """The stacks move, and the layers are then made anew, since `linear` may keep a copy.

        A subclass whose `linear` repacks a weight in place must override this.
        """
        stacks, experts = (weights.gate_up, weights.down), self.experts(weights)

        def refresh() -> None:
            nonlocal experts
            experts = self.experts(weights)

        def run(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
            return experts(x, expert_ids, weights)

        tensors = [tensor for stack in stacks for tensor in stack.tensors.values()]
        return MovableExperts(run, [*tensors, *(weights.biases or ())], refresh)

    def block_diagonal(self, weight: Weight, groups: int) -> Layer:
        stack = weight.map(lambda tensor: tensor.unflatten(0, (groups, -1)))
        blocks = [self.linear(_pick(stack, group)) for group in range(groups)]

        def run(x: Tensor) -> Tensor:
            parts = zip(blocks, x.chunk(groups, dim=1), strict=True)
            return torch.cat([block(part.contiguous()) for block, part in parts], dim=1)

        return Rewritable.of(run, *blocks)


class _Mlp:
    def __init__(self, gemm: ReferenceGemm, weights: MlpWeights) -> None:
        matrices = [weights.gate_up, weights.down]
        if any(each.may_round_input for each in matrices) and not gemm.rounds_inputs(weights):
            matrices = [replace(each, may_round_input=False) for each in matrices]
        self.gate_up, self.down = map(gemm.linear, matrices)
        self._limit, self._activation, self._biases = (
            weights.limit,
            weights.activation,
            weights.biases,
        )
        self._rounds = gemm.rounds_activation
        self._silu = silu if gemm.invariant else torch.nn.functional.silu

    def activate(self, x: Tensor) -> Tensor:
        products = self.gate_up(x).float()
        gate, up = (products + self._biases[0] if self._biases else products).chunk(2, dim=-1)
        if self._limit is not None:
            gate, up = gate.clamp(max=self._limit), up.clamp(-self._limit, self._limit)
        if self._activation == SWIGLU:
            return self._silu(gate).mul_(up)
        alpha, cubic, up_offset = self._activation
        return gate * sigmoid(alpha * (gate + cubic * gate * gate * gate)) * (up + up_offset)

    def __call__(self, x: Tensor, factors: Tensor) -> Tensor:
        activation = self.activate(x).mul_(factors)
        output = self.down(activation.to(x.dtype) if self._rounds else activation)
        return (output + factors * self._biases[1] if self._biases else output).to(x.dtype)


def _one_expert(stacks: MlpWeights, index: int) -> MlpWeights:
    return stacks.map(lambda tensor: tensor[index])


def _pick(stack: Weight, index: int) -> Weight:
    return stack.map(lambda tensor: tensor[index])
