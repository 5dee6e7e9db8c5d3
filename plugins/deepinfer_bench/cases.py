"""Inputs for each operation that a model built, and what a call of it must cost."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from deepinfer_bench.caches import SparseCaches, decode_batch
from deepinfer_bench.peer_products import peers_for
from deepinfer_bench.recorder import Product, Recorder
from deepinfer_core.api import (
    Batch,
    Cost,
    DenseAttention,
    DenseAttentionSpec,
    GlobalCache,
    Selection,
    StateSpec,
)

# Calls take turns on this many caches, so that none finds its entries where the last left them.
CACHES = 4
# An operation of which a model has few is called again, so that launching a graph is not timed.
MIN_CALLS = 4

Calls = list[Callable[[], object]]


@dataclass(frozen=True)
class Cases:
    """For a decode step of `rows` sequences, each `context` tokens long."""

    model: Recorder
    rows: int
    context: int
    dtype: torch.dtype
    device: torch.device

    def __iter__(self) -> Iterator[tuple[str, Callable[[], tuple[Calls, Cost]]]]:
        """Yield each name with what prepares its calls, which may take much memory."""
        for product in self.model.gemm.made:
            yield product.name, partial(self._product, product)
        for dense_spec, dense in self.model.attention.dense_made:
            seen = min(self.context, dense_spec.window or self.context)
            yield f"attention to {seen} keys", partial(self._dense, dense_spec, dense, seen)
        for spec, sparse in self.model.attention.sparse_made:
            caches = SparseCaches(sparse, spec, self.device)
            for ratio in spec.ratios[:1]:
                keys = self.context // ratio
                entries = min(self.context, spec.window) + min(keys, spec.top_k)
                yield f"sparse attention to {entries} entries", partial(self._sparse, caches, ratio)
                yield f"indexer over {keys} keys", partial(self._indexer, caches, ratio)

    def peers(self, name: str) -> Iterator[tuple[str, Calls, int]]:
        """For a dense product, yield each peer's calls and how many of the product they make."""
        for product, made in self.model.gemm.made.items():
            if product.name == name and product.packed and not product.experts:
                count = max(len(made), MIN_CALLS)
                for label, peer in peers_for(product.packed[0], self.device):
                    matrices = product.packed * count
                    yield label, [peer(each, self.rows, self.device) for each in matrices], count

    def _product(self, product: Product) -> tuple[Calls, Cost]:
        inputs, picks, read = [self._random(product.inputs)], self.rows, 1
        if product.experts:
            top_k = self.model.experts_per_token
            order = torch.rand(self.rows, product.experts, device=self.device).argsort(dim=1)
            ids = order.repeat(1, top_k)[:, :top_k].int().contiguous()
            inputs += [ids, torch.full(ids.shape, 1 / top_k, device=self.device)]
            picks, read = ids.numel(), len(ids.unique())
        made = self.model.gemm.made[product]
        calls: Calls = [partial(operation, *inputs) for operation in made]
        cost = Cost(2 * product.values * picks, product.bytes * read)
        return calls * math.ceil(MIN_CALLS / len(calls)), cost

    def _dense(
        self, spec: DenseAttentionSpec, attention: DenseAttention, seen: int
    ) -> tuple[Calls, Cost]:
        batch = self._batch(attention.page_size)
        queries, plan = self._random(spec.num_heads, spec.head_dim), attention.plan(batch)
        caches = [_randomize(self._zeros(attention.cache, batch)) for _ in range(CACHES)]
        channels = self.rows * seen * spec.head_dim
        read = 2 * channels * spec.num_kv_heads * attention.cache.dtype.itemsize
        attend: Callable[..., Tensor] = attention.attend
        if spec.sinks:
            sinks = torch.zeros(spec.num_heads, device=self.device)
            attend = partial(attention.attend_with_sinks, sinks=sinks)
        calls: Calls = [partial(attend, queries, cache, plan) for cache in caches]
        return calls, Cost(4 * channels * spec.num_heads, read)

    def _sparse(self, caches: SparseCaches, ratio: int) -> tuple[Calls, Cost]:
        attention, spec = caches.attention, caches.spec
        batch, layer = self._batch(attention.page_size), caches.layer(self.context)
        queries, kv = self._random(spec.num_heads, spec.head_dim), self._random(spec.head_dim)
        order = torch.rand(self.rows, self.context // ratio, device=self.device).argsort(dim=1)
        chosen = order[:, : spec.top_k].sort(dim=1).values.int()
        padded = torch.nn.functional.pad(chosen, (0, spec.top_k - chosen.shape[1]), value=-1)

        calls: Calls = []
        plan = attention.plan(batch)
        for _ in range(CACHES):
            caches.fill_window(window := self._zeros(attention.window, batch))
            selection = Selection(self._global(caches, ratio, batch), padded)
            calls.append(partial(attention.attend, queries, kv, layer, window, plan, selection))

        near, far = self.rows * min(self.context, spec.window), chosen.numel()
        read = near * _bytes(attention.window) / (spec.window + spec.rollback)
        read += far * _bytes(attention.entries(ratio)) * ratio / attention.page_size
        return calls, Cost(4 * (near + far) * spec.num_heads * spec.head_dim, read)

    def _indexer(self, caches: SparseCaches, ratio: int) -> tuple[Calls, Cost]:
        attention, spec = caches.attention, caches.spec
        batch, rotary = self._batch(attention.page_size), caches.layer(self.context).rotary
        inputs = self._random(spec.index_heads, spec.index_dim), self._random(spec.index_heads)
        plan, keys = attention.plan(batch), self.rows * (self.context // ratio)
        calls: Calls = [
            partial(attention.select, *inputs, rotary, self._global(caches, ratio, batch), plan)
            for _ in range(CACHES)
        ]
        read = keys * _bytes(attention.index_keys(ratio)) * ratio / attention.page_size
        return calls, Cost(2 * keys * spec.index_heads * spec.index_dim, read)

    def _global(self, caches: SparseCaches, ratio: int, batch: Batch) -> GlobalCache:
        specs = caches.attention.entries(ratio), caches.attention.index_keys(ratio)
        cache = GlobalCache(ratio, *(self._zeros(spec, batch) for spec in specs))
        caches.fill_global(cache)
        return cache

    def _batch(self, page_size: int) -> Batch:
        pages = math.ceil(self.context / page_size)
        table = 1 + torch.randperm((1 + self.rows) * pages, dtype=torch.int32, device=self.device)
        return decode_batch(table.view(-1, pages), page_size, self.context - 1, 1)

    def _zeros(self, spec: StateSpec, batch: Batch) -> Tensor:
        items = 1 + batch.page_table.numel() if spec.paged else len(batch.page_table)
        return torch.zeros(items, *spec.shape, dtype=spec.dtype, device=self.device)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(self.rows, *shape, dtype=self.dtype, device=self.device)


def _randomize(cache: Tensor) -> Tensor:
    """Bytes are E4M3, and those below 64 are the values up to 2."""
    return cache.normal_() if cache.is_floating_point() else cache.random_(64)


def _bytes(spec: StateSpec) -> int:
    return math.prod(spec.shape) * spec.dtype.itemsize
