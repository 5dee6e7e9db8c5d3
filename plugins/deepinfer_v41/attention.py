"""The attention sublayer: a window of its own, and global entries that several layers share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepinfer_core.api import (
    Batch,
    BuildContext,
    Cost,
    GlobalCache,
    Layer,
    Selection,
    StateSpec,
    WindowLayer,
    Work,
)
from deepinfer_core.layers import Linear, Matrix, Module, Operation, Parameter, RMSNorm
from deepinfer_v41.config import TextConfig
from deepinfer_v41.formats import BF16, FP8, dequantized
from deepinfer_v41.shared_attention import SharedAttention
from deepinfer_v41.step import Step

# Bytes for each channel, with its share of a scale.
WINDOW_BYTES, ENTRY_BYTES, KEY_BYTES = 1 + 1 / 32, 1 / 2 + 1 / 16, 1 / 2 + 1 / 32


class Attention(Module):
    """A layer compresses and selects, selects afresh, reuses the last selection, or has none."""

    def __init__(self, text: TextConfig, name: str, layer: int, shared: SharedAttention) -> None:
        d, rank, heads = text.hidden_size, text.q_lora_rank, text.num_attention_heads
        self.text, self.layer, self.shared = text, layer, shared
        self.ratio, self.source = text.ratio(layer), text.kv_source(layer)
        self.window_name = f"window.{layer}"
        self.sinks = Parameter(f"{name}.attn_sink", heads, stored="F32", dtype=torch.float32)
        self.kv_gain = Parameter(f"{name}.kv_norm.weight", text.head_dim, stored="BF16")
        self.q_gain = Parameter(f"{name}.q_norm.weight", rank, stored="BF16")

        # Matrices with one input are joined, so that it is quantised and read once.
        queries = {f"{name}.wq_b": heads * text.head_dim}
        self.index_weights = None
        if layer in text.index_source_layer_ids:
            queries[f"{name}.indexer.wq_b"] = text.index_n_heads * text.index_head_dim
            weights = {f"{name}.indexer.weights_proj": text.index_n_heads}
            self.index_weights = Linear(d, weights, format=BF16)
        self.down = Linear(d, {f"{name}.wq_a": rank, f"{name}.wkv": text.head_dim}, format=FP8)
        self.up = Linear(rank, queries, format=FP8)
        self.compressor = Compressor(text, name, layer, shared) if layer == self.source else None
        self.out = GroupedOutput(text, name, shared)

    def bind(self, context: BuildContext) -> None:
        self._kernels, tables = self.shared.kernels, self.shared.rotary
        self._ops = context.backends.layer_ops
        rotary = tables.long if self.ratio else tables.plain
        self._constants = WindowLayer(rotary, self.kv_gain.data, self.sinks.data)

    def rebind(self, context: BuildContext) -> bool:
        return True  # The constants are the parameters' own tensors.

    def own_state(self) -> Mapping[str, StateSpec]:
        """Stored entries depend on these names and their order."""
        kernels = self._kernels
        state = {self.window_name: kernels.window}
        if self.compressor:
            state[f"entries.{self.layer}"] = kernels.entries(self.ratio)
            state[f"index_keys.{self.layer}"] = kernels.index_keys(self.ratio)
            if self.ratio > 1:
                state[self.compressor.pending_name] = kernels.pending(self.ratio)
        return state

    def compress(self, x: Tensor, step: Step) -> None:
        """Write this layer's global entries and index keys, if it makes any."""
        if self.compressor:
            self.compressor(x, self._cache(step), step)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        """`compress` comes first, since a token may select the entry that it completes."""
        return self.out(self._heads(x, step))

    def _heads(self, x: Tensor, step: Step) -> Tensor:
        """The queries end here, since they are a quarter of a step's scratch memory."""
        queries, kv, index_queries = self._project(x)
        if self.index_weights:
            step.selection = self._select(index_queries, self.index_weights(x), step)
        window = step.batch.state[self.window_name]
        selection = step.selection if self.ratio else None
        return self._kernels.attend(queries, kv, self._constants, window, step.plan, selection)

    def within_blocks(
        self, x: Tensor, rows: Tensor, starts: Tensor, state: Mapping[str, Tensor]
    ) -> Tensor:
        """Attend as a draft stage does: to the window before each block, and to all of it."""
        queries, kv, _ = self._project(x)
        window = state[self.window_name]
        heads = self._kernels.attend_block(queries, kv, self._constants, window, rows, starts)
        return self.out(heads)

    def store_window(self, kv: Tensor, batch: Batch, plan: Any) -> None:
        """Write window entries that were projected elsewhere, as a draft stage's are."""
        self._kernels.store_window(kv, self._constants, batch.state[self.window_name], plan)

    def cost(self, work: Work, rows: int) -> Cost:
        """`rows` are the last of each sequence, which read the same entries at the least."""
        text, each, end = self.text, -(-rows // work.sequences), work.cached + work.tokens
        lengths = np.arange(end - each, end) + 1
        visible = lengths // self.ratio if self.ratio else 0 * lengths
        window, selected = lengths.clip(max=text.sliding_window), visible.clip(max=text.index_topk)
        scored = visible * bool(self.index_weights)
        if 0 <= text.candidate_source_layer_id < self.layer:
            scored = scored.clip(max=text.candidate_topk_blocks * text.candidate_block_size)

        flops = 4.0 * text.num_attention_heads * text.head_dim * (window + selected).mean()
        flops += 2.0 * text.index_n_heads * text.index_head_dim * scored.mean()
        counts = np.array([window[0], selected[0], scored[0]]) * bool(work.cached)
        channels = counts * (text.head_dim, text.head_dim, text.index_head_dim)
        widths = (4, 4, 4) if work.element_bytes == 4 else (WINDOW_BYTES, ENTRY_BYTES, KEY_BYTES)
        read = work.sequences * float(np.dot(channels, widths))
        return super().cost(work, rows) + Cost(rows * float(flops), read)

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, the vector that is both key and value, and the indexer's queries."""
        text = self.text
        low_rank, kv = self.down(x).tensor_split([text.q_lora_rank], dim=1)
        wide = self.up(self._ops.rms_norm_for_fp8(low_rank, self.q_gain.data, text.rms_norm_eps))
        queries, index_queries = wide.tensor_split([text.num_attention_heads * text.head_dim], 1)
        return queries.unflatten(1, (-1, text.head_dim)), kv, index_queries

    def _select(self, queries: Tensor, weights: Tensor, step: Step) -> Selection:
        picks_candidates = self.layer == self.text.candidate_source_layer_id
        selection = self._kernels.select(
            queries.unflatten(1, (-1, self.text.index_head_dim)),
            weights,
            self._constants.rotary,
            self._cache(step),
            step.plan,
            within=step.candidates,
            pick_blocks=picks_candidates,
        )
        if picks_candidates:
            step.candidates = selection.blocks
        return selection

    def _cache(self, step: Step) -> GlobalCache:
        entries, keys = (step.batch.state[f"{k}.{self.source}"] for k in ("entries", "index_keys"))
        return GlobalCache(self.ratio, entries, keys)


class Compressor(Module):
    """Makes one global entry, and its index key, of each `ratio` tokens."""

    def __init__(self, text: TextConfig, name: str, layer: int, shared: SharedAttention) -> None:
        d, width, key_width = text.hidden_size, text.head_dim, text.index_head_dim
        self.ratio, self.shared, self.pending_name = text.ratio(layer), shared, f"pending.{layer}"
        values, gates = {f"{name}.compressor.wkv": width}, {f"{name}.compressor.wgate": width}
        if self.ratio == 1:
            self.project = Linear(d, values, format=BF16)
        else:
            self.project = Linear(d, values | gates, format=BF16, out_dtype=torch.float32)
        self.norm = RMSNorm(f"{name}.compressor.norm", width, text.rms_norm_eps, stored="BF16")
        self.index_key = Linear(width, {f"{name}.indexer.wk": key_width}, format=BF16)
        self.key_gain = Parameter(f"{name}.indexer.k_norm.weight", key_width, stored="BF16")

    def __call__(self, x: Tensor, cache: GlobalCache, step: Step) -> None:
        kernels, projected = self.shared.kernels, self.project(x)
        if self.ratio == 1:
            latents = self.norm(projected)
        else:
            pending = step.batch.state[self.pending_name]
            latents = kernels.pool(projected, self.norm.data, self.ratio, pending, step.plan)
        keys, rotary = self.index_key(latents), self.shared.rotary.long
        kernels.store_global(latents, keys, self.key_gain.data, rotary, cache, step.plan)

    def cost(self, work: Work, rows: int) -> Cost:
        """It runs before replay drops a layer's early tokens."""
        return super().cost(work, work.rows)


class GroupedOutput(Operation):
    """Each group of heads goes through a low-rank matrix of its own, and all through a second."""

    features = frozenset({"block_diagonal"})

    def __init__(self, text: TextConfig, name: str, shared: SharedAttention) -> None:
        self.groups, self.shared = text.o_groups, shared
        group_width = text.num_attention_heads * text.head_dim // self.groups
        bottleneck = self.groups * text.o_lora_rank
        self.grouped = Matrix(group_width, {f"{name}.wo_a": bottleneck}, FP8)
        self.joined = Matrix(bottleneck, {f"{name}.wo_b": text.hidden_size}, FP8)

    def make(self, context: BuildContext) -> Layer:
        grouped = self.grouped.read(context)
        if not self.shared.quantizes_output:  # A product with a plain matrix rounds no input.
            grouped = dequantized(grouped, context.dtype)
        joined, rounded = self.joined.read(context), self.shared.kernels.rounds_output
        return context.backends.gemm.attention_output(grouped, self.groups, joined, rounded=rounded)

    def __call__(self, heads: Tensor) -> Tensor:
        return self.run(heads.flatten(1))
