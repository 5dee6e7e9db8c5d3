"""The attention sublayer: a window of its own, and global entries that several layers share."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from deepinfer_core.api import (
    GlobalCache,
    Selection,
    SparseAttention,
    StateSpec,
    Weight,
    WindowLayer,
)
from deepinfer_core.reference.quantize import weight_values
from deepinfer_v41.loader import Loader
from deepinfer_v41.rope import RotaryTables
from deepinfer_v41.step import Step


class Attention:
    """A layer compresses and selects, selects afresh, reuses the last selection, or has none."""

    def __init__(
        self, load: Loader, layer: int, backend: SparseAttention, tables: RotaryTables
    ) -> None:
        self.text = text = load.config.text
        self.layer = layer
        self.backend = backend
        self.ops = load.context.backends.layer_ops
        self.ratio = text.ratio(layer)
        self.source = text.kv_source(layer)
        self.selects = layer in text.index_source_layer_ids
        self.window_name = f"window.{layer}"
        self.constants = WindowLayer(
            rotary=tables.long if self.ratio else tables.plain,
            gain=load.tensor("kv_norm.weight"),
            sinks=load.tensor("attn_sink", dtype=torch.float32),
        )

        # Matrices with one input are joined, so that it is quantised and read once.
        self.down = load.quantized("wq_a", "wkv")
        self.query_gain = load.tensor("q_norm.weight")
        self.up = load.quantized("wq_b", *["indexer.wq_b"] * self.selects)
        if self.selects:
            self.head_weights = load.plain("indexer.weights_proj")
        self.compressor = Compressor(load, self.ratio) if layer == self.source else None

        grouped = load.weight("wo_a")
        if not load.context.settings.quantize_attention_output:
            grouped = Weight(weight_values(grouped).to(load.context.dtype))
        self.out = load.context.backends.gemm.attention_output(
            grouped, text.o_groups, load.weight("wo_b"), rounded=backend.rounds_output
        )

    def state(self) -> dict[str, StateSpec]:
        state = {self.window_name: self.backend.window}
        if self.compressor:
            state[f"entries.{self.layer}"] = self.backend.entries(self.ratio)
            state[f"index_keys.{self.layer}"] = self.backend.index_keys(self.ratio)
            if self.ratio > 1:
                state[f"pending.{self.layer}"] = self.backend.pending(self.ratio)
        return state

    def compress(self, x: Tensor, step: Step) -> None:
        """Write this layer's global entries and index keys, if it makes any."""
        if not (compressor := self.compressor):
            return
        projected = compressor.project(x)
        if self.ratio == 1:
            latents = self.ops.rms_norm(projected, compressor.gain, self.text.rms_norm_eps)
        else:
            pending = step.batch.state[f"pending.{self.layer}"]
            latents = self.backend.pool(projected, compressor.gain, self.ratio, pending, step.plan)
        self.backend.store_global(
            latents,
            compressor.index_key(latents),
            compressor.key_gain,
            self.constants.rotary,
            self._cache(step),
            step.plan,
        )

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        """`compress` comes first, since a token may select the entry that it completes."""
        queries, kv, index_queries = self._project(x)
        if self.selects:
            step.selection = self._select(x, index_queries, step)
        window = step.batch.state[self.window_name]
        selection = step.selection if self.ratio else None
        heads = self.backend.attend(queries, kv, self.constants, window, step.plan, selection)
        return self.out(heads.flatten(1))

    def block(self, x: Tensor, rows: Tensor, starts: Tensor, state: Mapping[str, Tensor]) -> Tensor:
        """Attend as a draft stage does: to the window before each block, and to all of it."""
        queries, kv, _ = self._project(x)
        window = state[self.window_name]
        heads = self.backend.attend_block(queries, kv, self.constants, window, rows, starts)
        return self.out(heads.flatten(1))

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        text = self.text
        low_rank, kv = self.down(x).tensor_split([text.q_lora_rank], dim=1)
        wide = self.up(self.ops.rms_norm(low_rank, self.query_gain, text.rms_norm_eps))
        queries, index_queries = wide.tensor_split([text.num_attention_heads * text.head_dim], 1)
        return queries.unflatten(1, (-1, text.head_dim)), kv, index_queries

    def _select(self, x: Tensor, index_queries: Tensor, step: Step) -> Selection:
        picks_candidates = self.layer == self.text.candidate_source_layer_id
        selection = self.backend.select(
            index_queries.unflatten(1, (-1, self.text.index_head_dim)),
            self.head_weights(x),
            self.constants.rotary,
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


class Compressor:
    """The weights that make one global entry, and its index key, of each `ratio` tokens."""

    def __init__(self, load: Loader, ratio: int) -> None:
        if ratio == 1:
            self.project = load.plain("compressor.wkv")
        else:
            self.project = load.plain("compressor.wkv", "compressor.wgate", float32=True)
        self.gain = load.tensor("compressor.norm.weight")
        self.index_key = load.plain("indexer.wk")
        self.key_gain = load.tensor("indexer.k_norm.weight")
