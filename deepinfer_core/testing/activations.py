"""MLPs and experts with another activation than SwiGLU, and experts with biases."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from deepinfer_core.api import GELU, Activation, Backends, Mixture, MlpWeights
from deepinfer_core.testing.gemm import (
    check_moving,
    check_rewriting,
    check_rows,
    held_experts,
    some_picks,
)
from deepinfer_core.testing.kit import Kit, Suite, shapes
from deepinfer_core.testing.packed import MXFP4, PLAIN, W8A8_ROWS, Layout, mlp_input, random_mlp


class Form(NamedTuple):
    """All that decides which kernels an MLP or a stack of experts runs on."""

    d: int
    width: int
    activation: Activation
    limit: float | None = None
    biased: bool = False
    layouts: tuple[Layout, Layout] = PLAIN, PLAIN

    @staticmethod
    def of(weights: MlpWeights) -> Form:
        layouts = Layout.of(weights.gate_up), Layout.of(weights.down)
        biased = weights.biases is not None
        return Form(*weights.down.shape, weights.activation, weights.limit, biased, layouts)

    def random(self, kit: Kit, *stack: int) -> MlpWeights:
        weights = random_mlp(kit, self.layouts, self.d, self.width, *stack)
        weights = replace(weights, limit=self.limit, activation=self.activation)
        biases = kit.random(*stack, 2 * self.width), kit.random(*stack, self.d)
        return replace(weights, biases=biases) if self.biased else weights


def _clamped(d: int, width: int, layout: Layout) -> Form:
    """As in gpt-oss, with a limit that many values reach."""
    return Form(d, width, Activation(1.702, up_offset=1), 1.5, True, (layout, layout))


class ActivationsSuite(Suite):
    kinds = ("gemm", "dispatch")
    special_features = frozenset({"activations", "expert_biases"})
    features = special_features | {"experts", "swiglu_limit", "packed_weights"}

    @shapes(
        small=[(9, Form(64, 88, GELU)), (9, Form(64, 96, GELU, layouts=(MXFP4, MXFP4)))],
        real=[(2200, Form(3840, 15360, GELU, layouts=(each, each))) for each in (PLAIN, W8A8_ROWS)],
    )
    def test_mlp_with_an_activation(self, kit: Kit, shape: tuple[int, Form]) -> None:
        rows, form = shape
        weights = form.random(kit)
        x = mlp_input(kit, rows, weights)
        ours = kit.backends.gemm.mlp(weights.map(Tensor.clone))
        check_rows(kit, ours, kit.reference.gemm.mlp(weights)(x), x)

    @shapes(
        small=[(9, 4, _clamped(64, 96, layout)) for layout in (PLAIN, MXFP4)],
        real=[(700, 8, _clamped(2880, 2880, layout)) for layout in (PLAIN, MXFP4)]
        + [(700, 16, Form(2816, 704, GELU))],
    )
    def test_experts_with_an_activation(self, kit: Kit, shape: tuple[int, int, Form]) -> None:
        rows, count, form = shape
        weights, k = form.random(kit, count), min(count, 2)
        ids = kit.random(rows, count, dtype=torch.float32).topk(k).indices.int()
        x = mlp_input(kit, rows, weights)
        inputs = x, ids, kit.random(rows, k, dtype=torch.float32).sigmoid()

        def build(backends: Backends) -> Mixture:
            load = partial(held_experts, weights.map(Tensor.clone))
            return backends.dispatch.mixture(count, load, gemm=backends.gemm)

        ours, expected = build(kit.backends), build(kit.reference)(*inputs)
        check_rows(kit, ours, expected, *inputs)

    def test_biases_move_and_are_written_again(self, kit: Kit) -> None:
        make, x = partial(_clamped(64, 32, PLAIN).random, kit, 3), kit.random(3, 64)
        check_moving(kit, make(), x)
        picks, experts = some_picks(kit, len(x)), kit.backends.gemm.experts
        check_rewriting(lambda: experts(make()), x, *picks, required=self.rewrites)
