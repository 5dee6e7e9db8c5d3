"""Causal grouped-query attention over the paged KV cache."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from deepinfer_core.api import (
    Batch,
    BuildContext,
    Cost,
    DenseAttention,
    DenseAttentionSpec,
    Rotary,
    SettingsError,
    StateSpec,
    TensorGroup,
    Work,
)
from deepinfer_core.layers.linear import Linear
from deepinfer_core.layers.module import Module, Parameter
from deepinfer_core.layers.norm import RMSNorm
from deepinfer_core.layers.residual import ResidualStream
from deepinfer_core.layers.rope import RotaryEmbedding


class Plans:
    """A backend's plans of one batch. Layers with a window have several page tables among them."""

    def __init__(self, kernels: DenseAttention, batch: Batch, *, now: bool) -> None:
        self._plan, self.batch = kernels.plan, batch
        self._by_table: dict[Tensor, Any] = {batch.page_table: self._plan(batch)} if now else {}

    def of(self, cache: Tensor) -> Any:
        batch = self.batch.for_cache(cache)
        if batch.page_table not in self._by_table:
            self._by_table[batch.page_table] = self._plan(batch)
        return self._by_table[batch.page_table]


class Attention(Module):
    """One kind of attention. The layers of that kind share it, and so its plan of a step.

    A `rope` for fewer channels than `head_dim` turns the first of them. The options are those of
    `DenseAttentionSpec`.
    """

    _share: Attention | None = None

    def __init__(
        self,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        rope: RotaryEmbedding,
        *,
        scale: float | None = None,
        window: int | None = None,
        sinks: bool = False,
        softcap: float | None = None,
        value_norm: bool = False,
    ) -> None:
        scale = head_dim**-0.5 if scale is None else scale
        turned = 2 * len(rope.frequencies)
        rotary_dim = turned if turned < head_dim else None
        self.spec = DenseAttentionSpec(
            num_heads, num_kv_heads, head_dim, scale, rotary_dim, window, sinks, softcap, value_norm
        )
        self.rope, self.features = rope, self.spec.features

    def heads(self, group: TensorGroup) -> tuple[range, range]:
        """Return a rank's query heads and key heads. Several ranks may have the same key head."""
        heads, kv_heads, size = self.spec.num_heads, self.spec.num_kv_heads, group.size
        if heads % size or (kv_heads % size and size % kv_heads):
            raise SettingsError(f"{heads} heads with {kv_heads} key heads do not divide among them")
        query, key = group.rank * heads // size, group.rank * kv_heads // size
        return range(query, query + heads // size), range(key, key + max(1, kv_heads // size))

    def share(self, group: TensorGroup) -> Attention:
        """Return the attention of a rank's heads. This one stays whole for any other layer."""
        if self._share is None:
            heads, kv_heads = map(len, self.heads(group))
            self._share = copy.copy(self)
            self._share.spec = replace(self.spec, num_heads=heads, num_kv_heads=kv_heads)
        return self._share

    def bind(self, context: BuildContext) -> None:
        self._kernels = kernels = context.backends.attention.dense(self.spec)
        self.page_size, self.cache = (
            kernels.page_size,
            replace(kernels.cache, window=self.spec.window),
        )
        self.captures_prompts = kernels.captures_prompts

    def rebind(self, context: BuildContext) -> bool:
        return True

    def plan(self, batch: Batch) -> Plans:
        return Plans(self._kernels, batch, now=not self.spec.window)

    def store(self, qkv: Tensor, rotary: Rotary, cache: Tensor, batch: Batch) -> Tensor:
        """Rotate [T, (heads + 2 * kv_heads) * head_dim], cache its keys and values, and return its
        queries as [T, heads, head_dim]."""
        heads = qkv.unflatten(1, (-1, self.spec.head_dim))
        return self._kernels.store(heads, rotary, cache, batch.for_cache(cache))

    def rotate(self, queries: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        """Like `store`, for [T, heads * head_dim] alone. It needs the feature `shared_kv`."""
        return self._kernels.rotate(queries.unflatten(1, (-1, self.spec.head_dim)), rotary, batch)

    def attend(
        self, queries: Tensor, cache: Tensor, plans: Plans, sinks: Tensor | None = None
    ) -> Tensor:
        if sinks is None:
            return self._kernels.attend(queries, cache, plans.of(cache))
        return self._kernels.attend_with_sinks(queries, cache, plans.of(cache), sinks)

    def store_and_attend(
        self, qkv: Tensor, rotary: Rotary, cache: Tensor, plans: Plans, sinks: Tensor | None = None
    ) -> Tensor:
        """Both steps, which a backend may fuse."""
        heads, batch = qkv.unflatten(1, (-1, self.spec.head_dim)), plans.batch.for_cache(cache)
        return self._kernels.store_and_attend(heads, rotary, cache, batch, plans.of(cache), sinks)


class SelfAttention(Module):
    """An attention sublayer: `q_proj`, `k_proj`, `v_proj` and `o_proj` under `name`.

    `cache` names its KV cache. With `qk_norm_eps`, each query and key head goes through `q_norm`
    or `k_norm` before RoPE, whose `offset` is `qk_norm_offset`. If the attention has sinks, they
    are in `sinks`. Of the `projections`, `qk` takes the keys for values too, and `q` attends to a
    cache that an earlier layer has written.
    """

    _group: TensorGroup | None = None

    def __init__(
        self,
        name: str,
        width: int,
        attention: Attention,
        *,
        cache: str,
        projections: Literal["qkv", "qk", "q"] = "qkv",
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm_eps: float | None = None,
        qk_norm_offset: float = 0,
    ) -> None:
        spec = attention.spec
        queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        outputs = {f"{name}.{p}_proj": queries if p == "q" else keys for p in projections}
        self.attention, self.cache, self.projections = attention, cache, projections
        self.features = frozenset({"shared_kv"} if projections == "q" else ())
        self.sinks, self._heads = None, slice(None)
        if spec.sinks:
            self.sinks = Parameter(f"{name}.sinks", spec.num_heads, dtype=torch.float32)
        self.qkv_proj = Linear(width, outputs, bias=qkv_bias)
        self.o_proj = Linear(queries, {f"{name}.o_proj": width}, bias=out_bias)
        self.qk_norms: list[RMSNorm] = []
        if qk_norm_eps is not None:
            self.qk_norms = [
                RMSNorm(f"{name}.{p}_norm", spec.head_dim, qk_norm_eps, offset=qk_norm_offset)
                for p in projections[:2]
            ]

    def split(self, group: TensorGroup) -> None:
        """A subclass may look across heads, so it keeps them all, unless it calls `split_heads`."""
        if type(self) is SelfAttention:
            self.split_heads(group)
        else:
            super().split(group)

    def split_heads(self, group: TensorGroup) -> None:
        """Project, cache and attend with only this rank's heads."""
        if self._group:
            return
        spec, (queries, keys) = self.attention.spec, self.attention.heads(group)
        firsts = 0, spec.num_heads, spec.num_heads + spec.num_kv_heads
        runs = list(zip(firsts, (queries, keys, keys), strict=True))[: len(self.projections)]
        dim, self._heads = spec.head_dim, slice(queries.start, queries.stop)
        self.qkv_proj.keep(*(range((at + r.start) * dim, (at + r.stop) * dim) for at, r in runs))
        self.o_proj.split(group)
        self.attention, self._group = self.attention.share(group), group

    def own_state(self) -> Mapping[str, StateSpec]:
        return {self.cache: self.attention.cache}

    def bind(self, context: BuildContext) -> None:
        self.rotary = Rotary(self.attention.rope.table)
        if self.qk_norms:
            query, key = self.qk_norms[0], self.qk_norms[-1]
            self.rotary = Rotary(self.rotary.table, query.data, key.data, query.eps)

    def rebind(self, context: BuildContext) -> bool:
        return True  # `rotary` holds the norms' own tensors.

    def cost(self, work: Work, rows: int) -> Cost:
        """Every token needs its keys, however few `rows` go on."""
        spec = self.attention.spec
        pairs, keys = work.attended, work.cached_tokens
        if spec.window:
            spared = work.behind(spec.window)
            pairs, keys = pairs - spared.attended, keys - spared.cached_tokens
        flops = 4 * spec.num_heads * spec.head_dim * pairs
        read = 2 * spec.num_kv_heads * spec.head_dim * keys * work.element_bytes
        products = self.qkv_proj.cost(work, work.rows) + self.o_proj.cost(work, rows)
        return products + Cost(flops, read)

    def project(self, x: Tensor) -> Tensor:
        """Return each token's queries, keys and values, side by side."""
        projected = self.qkv_proj(x)
        if self.projections == "qk":
            return torch.cat([projected, projected[:, -self.qkv_proj.widths[-1] :]], dim=1)
        return projected

    def __call__(self, x: Tensor, stream: ResidualStream) -> Tensor:
        attention, cache = self.attention, stream.batch.state[self.cache]
        plans, sinks = stream.plans[attention], self.sinks.data[self._heads] if self.sinks else None
        if self.projections == "q":
            queries = attention.rotate(self.project(x), self.rotary, stream.batch)
            heads = attention.attend(queries, cache, plans, sinks)
        else:
            heads = attention.store_and_attend(self.project(x), self.rotary, cache, plans, sinks)
        return self.output(stream.drop_unwanted(heads.flatten(1)))

    def output(self, heads: Tensor) -> Tensor:
        """Project [T, heads * head_dim], after gathering the other ranks' heads."""
        return self.o_proj(self._group.join(heads) if self._group else heads)
