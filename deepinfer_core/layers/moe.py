"""Mixtures of experts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from deepinfer_core.api import (
    SWIGLU,
    Activation,
    BuildContext,
    Cost,
    GroupedRouting,
    Mixture,
    MlpWeights,
    StartupError,
    TensorGroup,
    WeightFormat,
    Work,
)
from deepinfer_core.layers.linear import Linear
from deepinfer_core.layers.matrix import ExpertMatrices
from deepinfer_core.layers.mlp import MLP, PROJECTIONS, gated_mlp
from deepinfer_core.layers.module import Module, Operation, Parameter
from deepinfer_core.layers.routing import note_picks

# With more, the router and the shared expert each fill the device.
MAX_TOKENS_BESIDE = 256


class GatedExpert(Module):
    """A shared expert whose output is multiplied by the sigmoid of `gate`, a matrix of one row."""

    def __init__(self, mlp: MLP, gate: str) -> None:
        self.mlp = mlp
        self.gate = Linear(mlp.gate_up.columns, {gate: 1}, out_dtype=torch.float32, kind="router")

    def bind(self, context: BuildContext) -> None:
        self._ops = context.backends.layer_ops

    def rebind(self, context: BuildContext) -> bool:
        return True

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.sigmoid_gate(self.mlp(x), self.gate(x))


def shared_expert(
    name: str, width: int, inner: int, *, gate: str | None = None
) -> MLP | GatedExpert:
    """Return the expert that every token takes. `gate` is the name of its gate, if it has one."""
    mlp = gated_mlp(name, width, inner)
    assert isinstance(mlp, MLP)
    return mlp if gate is None else GatedExpert(mlp, gate)


class RoutedExperts(Operation):
    """Runs each token's `top_k` experts, wherever they are, and adds the `shared` one.

    The dispatch backend says which experts this process reads. `limit` and `activation` are those
    of `MlpWeights`.
    """

    def __init__(
        self,
        gate_up: ExpertMatrices,
        down: ExpertMatrices,
        top_k: int,
        *,
        shared: MLP | GatedExpert | None = None,
        limit: float | None = None,
        activation: Activation = SWIGLU,
    ) -> None:
        if not 0 < top_k <= down.count:
            raise StartupError(f"config.json: num_experts_per_tok must be 1 to {down.count}")
        self.gate_up, self.down, self.shared = gate_up, down, shared
        self.count, self.top_k, self.limit = down.count, top_k, limit
        self.activation, self.features = activation, activation.features(limit) | {"experts"}
        self._divided = False
        self._begun: tuple[Tensor, Callable[[], Tensor]] | None = None

    def split(self, group: TensorGroup) -> None:
        """The dispatch spreads whole experts, and gives the shared one a share of the tokens."""
        self._divided = True

    def mark_skipped(self) -> None:
        """Say that most of a long prompt's tokens skip this layer."""
        self.gate_up.skipped = self.down.skipped = True

    def make(self, context: BuildContext) -> Mixture:
        def read(experts: Sequence[int]) -> MlpWeights:
            gate_up, down = (m.read_experts(context, experts) for m in (self.gate_up, self.down))
            first, second = (m.read_biases(context, experts) for m in (self.gate_up, self.down))
            biases = None if first is None or second is None else (first, second)
            return MlpWeights(gate_up, down, self.limit, self.activation, biases, self.down.skipped)

        backends, self._platform = context.backends, context.platform
        shared = self._run_shared if self.shared else None
        return backends.dispatch.mixture(self.count, read, gemm=backends.gemm, shared=shared)

    def cost(self, work: Work, rows: int) -> Cost:
        one = self.gate_up.cost(work, rows * self.top_k) + self.down.cost(work, rows * self.top_k)
        routed = Cost(one.flops, one.bytes * work.experts_read(self.count, self.top_k, rows))
        return routed + self.shared.cost(work, rows) if self.shared else routed

    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        note_picks(expert_ids)
        output = self.run(x, expert_ids, weights)
        if self._begun:  # The dispatch has cut the tokens up.
            self._run_shared(self._begun[0])
        return output

    def begin(self, x: Tensor) -> None:
        """Let the shared expert start while the router runs. A call with this `x` must follow."""
        if self.shared and 0 < len(x) <= MAX_TOKENS_BESIDE and not self._divided:
            join = self._platform.beside(partial(self.shared, x))
            self._begun = (x, join) if join else None

    def _run_shared(self, x: Tensor) -> Tensor:
        if self._begun and self._begun[0] is x:
            (_, join), self._begun = self._begun, None
            return join()
        assert self.shared
        return self.shared(x)


def expert_matrices(
    name: str,
    count: int,
    width: int,
    inner: int,
    *,
    projections: tuple[str, str, str] = PROJECTIONS,
    format: WeightFormat | None = None,
) -> tuple[ExpertMatrices, ExpertMatrices]:
    """Return the `gate_up` and `down` of experts that are named as in `NAME.0.gate_proj`.

    In memory, and so in a `state_dict()`, transformers 5 stacks them.
    """
    gate, up, down = (f"{name}.{{}}.{projection}" for projection in projections)
    gate_up = f"{name}.gate_up_proj"
    return (
        ExpertMatrices(count, width, {gate: inner, up: inner}, format, stacked=gate_up),
        ExpertMatrices(count, inner, {down: width}, format, stacked=f"{name}.down_proj"),
    )


class MoE(Module):
    """A router, of this name, picks each token's experts by their softmax probabilities.

    With `renormalize`, the weights of a token's experts sum to 1.
    """

    def __init__(
        self, router: str, experts: RoutedExperts, *, renormalize: bool, bias: bool = False
    ) -> None:
        width = experts.gate_up.columns
        self.router = Linear(
            width, {router: experts.count}, bias=bias, out_dtype=torch.float32, kind="router"
        )
        self.experts, self.renormalize = experts, renormalize

    def bind(self, context: BuildContext) -> None:
        self._route = context.backends.layer_ops.route_tokens

    def rebind(self, context: BuildContext) -> bool:
        return True

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's experts and their weights."""
        return self._route(x, self.router.run, self.experts.top_k, renormalize=self.renormalize)

    def __call__(self, x: Tensor) -> Tensor:
        self.experts.begin(x)
        return self.experts(x, *self.route(x))


class GroupedMoE(Module):
    """A router, of this name, picks by `rule`, with the bias `NAME.e_score_correction_bias`."""

    features = frozenset({"grouped_routing"})

    def __init__(self, router: str, experts: RoutedExperts, rule: GroupedRouting) -> None:
        size, rest = divmod(experts.count, rule.groups)
        if rest or rule.top_groups > rule.groups or (size < 2 and rule.top_groups < rule.groups):
            raise StartupError(
                "config.json: n_group must divide the experts into groups of two or more, and"
                " topk_group must not exceed it"
            )
        if experts.top_k > size * rule.top_groups:
            raise StartupError("config.json: topk_group groups hold fewer than num_experts_per_tok")
        width = experts.gate_up.columns
        self.router = Linear(width, {router: experts.count}, out_dtype=torch.float32, kind="router")
        self.router.weight.quantizable = False  # It is no linear module, so no list names it.
        bias = f"{router}.e_score_correction_bias"
        self.bias = Parameter(bias, experts.count, dtype=torch.float32)
        self.experts, self.rule = experts, rule

    def bind(self, context: BuildContext) -> None:
        self._route = context.backends.layer_ops.route_grouped

    def rebind(self, context: BuildContext) -> bool:
        return True

    def __call__(self, x: Tensor) -> Tensor:
        self.experts.begin(x)
        ids, weights = self._route(self.router(x), self.experts.top_k, self.bias.data, self.rule)
        return self.experts(x, ids, weights)
