"""Context parallelism: ranks share out a run of a prompt's tokens, and gather what they cache.

Each query then meets the very keys that it would on one rank. To merge partial softmaxes instead
would change the bits. Models know nothing of this: it wraps their attention backend.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from deepinfer_core.api import (
    AttentionBackend,
    Batch,
    DeltaRule,
    DeltaRuleSpec,
    DenseAttention,
    DenseAttentionSpec,
    GlobalCache,
    LatentAttention,
    LatentAttentionSpec,
    LatentLayer,
    Rotary,
    Selection,
    SettingsError,
    SparseAttention,
    SparseAttentionSpec,
    StateSpec,
    WindowLayer,
)
from deepinfer_core.distributed.groups import DeviceGroup


class Split:
    """Positions in 2n equal pieces. Rank r takes pieces r and 2n - 1 - r, one cheap and one dear.

    `batch` makes a batch of some runs of the positions, each as if it were a sequence.
    """

    def __init__(
        self, group: DeviceGroup, positions: range, batch: Callable[[Sequence[range]], Batch]
    ) -> None:
        self._group, self.batch = group, batch
        count = 2 * group.size
        self.length = length = len(positions) // count
        self.pieces = [positions[i * length : (i + 1) * length] for i in range(count)]
        self.mine = group.rank, count - 1 - group.rank
        self.local = batch([self.pieces[index] for index in self.mine])
        self.whole = batch([positions])

    def gather(self, rows: Tensor) -> Tensor:
        """From equally many rows for each of this rank's pieces to those of all, in order."""
        first, second = self._group.gather(rows).chunk(2, dim=1)
        return torch.cat([first, second.flip(0)]).flatten(0, 1)

    def own(self, rows: Tensor) -> Tensor:
        return torch.cat([rows.split(self.length)[index] for index in self.mine])


class SplitAttention(AttentionBackend):
    def __init__(self, inner: AttentionBackend) -> None:
        self._inner = inner
        self.split: Split | None = None
        """Set while a model runs on `split.local`."""

    def dense(self, spec: DenseAttentionSpec) -> DenseAttention:
        return _Dense(self._inner.dense(spec), spec, self)

    def delta_rule(self, spec: DeltaRuleSpec) -> DeltaRule:
        raise SettingsError(
            "context_parallel_size: a model with linear attention reads a prompt in order, and"
            " cannot share it out; use tensor_parallel_size"
        )

    def latent(self, spec: LatentAttentionSpec) -> LatentAttention:
        return _Latent(self._inner.latent(spec), self)

    def sparse(self, spec: SparseAttentionSpec) -> SparseAttention:
        return _Sparse(self._inner.sparse(spec), spec, self)


class _Dense(DenseAttention):
    def __init__(
        self, inner: DenseAttention, spec: DenseAttentionSpec, owner: SplitAttention
    ) -> None:
        self._inner, self._heads, self._owner = inner, spec.num_heads, owner
        self.page_size, self.cache = inner.page_size, inner.cache

    def plan(self, batch: Batch) -> Any:
        return self._inner.plan(batch)

    def store(self, qkv: Tensor, rotary: Rotary, cache: Tensor, batch: Batch) -> Tensor:
        if split := self._owner.split:
            no_queries = pad(split.gather(qkv[:, self._heads :]), (0, 0, self._heads, 0))
            self._inner.store(no_queries, rotary, cache, split.whole)
        return self._inner.store(qkv, rotary, cache, batch)

    def attend(self, queries: Tensor, cache: Tensor, plan: Any) -> Tensor:
        return self._inner.attend(queries, cache, plan)

    def attend_with_sinks(self, queries: Tensor, cache: Tensor, plan: Any, sinks: Tensor) -> Tensor:
        return self._inner.attend_with_sinks(queries, cache, plan, sinks)

    def rotate(self, queries: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        return self._inner.rotate(queries, rotary, batch)


class _Latent(LatentAttention):
    def __init__(self, inner: LatentAttention, owner: SplitAttention) -> None:
        self._inner, self._owner = inner, owner
        self.page_size, self.cache = inner.page_size, inner.cache

    def plan(self, batch: Batch) -> Any:
        return self._inner.plan(batch)

    def store(self, kv: Tensor, layer: LatentLayer, cache: Tensor, batch: Batch) -> None:
        if split := self._owner.split:
            kv, batch = split.gather(kv), split.whole
        self._inner.store(kv, layer, cache, batch)

    def attend(self, queries: Tensor, layer: LatentLayer, cache: Tensor, plan: Any) -> Tensor:
        return self._inner.attend(queries, layer, cache, plan)


@dataclass(frozen=True)
class _SplitPlan:
    split: Split
    local: Any
    whole: Any
    own: dict[int, Any]
    """The plans of this rank's pieces, by their number."""
    edges: list[Any]
    """For each piece, the plan of its last tokens: those that a window can still need."""


class _Sparse(SparseAttention):
    def __init__(
        self, inner: SparseAttention, spec: SparseAttentionSpec, owner: SplitAttention
    ) -> None:
        self._inner, self._edge, self._owner = inner, spec.window + spec.rollback, owner
        self.page_size, self.window = inner.page_size, inner.window

    def entries(self, ratio: int) -> StateSpec:
        return self._inner.entries(ratio)

    def index_keys(self, ratio: int) -> StateSpec:
        return self._inner.index_keys(ratio)

    def pending(self, ratio: int) -> StateSpec:
        return self._inner.pending(ratio)

    def plan(self, batch: Batch, floors: Tensor | None = None) -> Any:
        if not (split := self._owner.split):
            return self._inner.plan(batch, floors)

        def of_one(run: Batch) -> Any:
            return self._inner.plan(run, None if floors is None else floors[:1])

        return _SplitPlan(
            split,
            local=self._inner.plan(batch, floors),
            whole=of_one(split.whole),
            own={index: of_one(split.batch([split.pieces[index]])) for index in split.mine},
            edges=[of_one(split.batch([piece[-self._edge :]])) for piece in split.pieces],
        )

    def pool(
        self, projected: Tensor, gain: Tensor, ratio: int, pending: Tensor, plan: Any
    ) -> Tensor:
        if not isinstance(plan, _SplitPlan):
            return self._inner.pool(projected, gain, ratio, pending, plan)
        # A group may straddle two pieces, and pooling is too cheap to be worth sharing out.
        whole = self._inner.pool(plan.split.gather(projected), gain, ratio, pending, plan.whole)
        return plan.split.own(whole)

    def store_global(
        self,
        latents: Tensor,
        keys: Tensor,
        key_gain: Tensor,
        rotary: Tensor,
        cache: GlobalCache,
        plan: Any,
    ) -> None:
        if isinstance(plan, _SplitPlan):
            latents, keys, plan = plan.split.gather(latents), plan.split.gather(keys), plan.whole
        self._inner.store_global(latents, keys, key_gain, rotary, cache, plan)

    def select(
        self,
        queries: Tensor,
        weights: Tensor,
        rotary: Tensor,
        cache: GlobalCache,
        plan: Any,
        **options: Any,
    ) -> Selection:
        local = plan.local if isinstance(plan, _SplitPlan) else plan
        return self._inner.select(queries, weights, rotary, cache, local, **options)

    def attend(
        self,
        queries: Tensor,
        kv: Tensor,
        layer: WindowLayer,
        window: Tensor,
        plan: Any,
        selection: Selection | None = None,
    ) -> Tensor:
        if not isinstance(plan, _SplitPlan):
            return self._inner.attend(queries, kv, layer, window, plan, selection)
        # The ring passes through all pieces in order, so each finds the edge of the one before.
        outputs: list[Tensor] = []
        for index, edge in enumerate(self._gather_edges(kv, plan.split)):
            if index not in plan.own:
                self._inner.store_window(edge, layer, window, plan.edges[index])
                continue
            rows = slice(len(outputs) * plan.split.length, (len(outputs) + 1) * plan.split.length)
            chosen = selection and replace(selection, entries=selection.entries[rows], blocks=None)
            outputs.append(
                self._inner.attend(queries[rows], kv[rows], layer, window, plan.own[index], chosen)
            )
        return torch.cat(outputs)

    def store_window(self, kv: Tensor, layer: WindowLayer, window: Tensor, plan: Any) -> None:
        if not isinstance(plan, _SplitPlan):
            self._inner.store_window(kv, layer, window, plan)
            return
        for edge, its_plan in zip(self._gather_edges(kv, plan.split), plan.edges, strict=True):
            self._inner.store_window(edge, layer, window, its_plan)

    def attend_block(
        self,
        queries: Tensor,
        kv: Tensor,
        layer: WindowLayer,
        window: Tensor,
        rows: Tensor,
        starts: Tensor,
    ) -> Tensor:
        return self._inner.attend_block(queries, kv, layer, window, rows, starts)

    def _gather_edges(self, kv: Tensor, split: Split) -> Sequence[Tensor]:
        edges = torch.cat([piece[-self._edge :] for piece in kv.chunk(2)])
        return split.gather(edges).chunk(len(split.pieces))
