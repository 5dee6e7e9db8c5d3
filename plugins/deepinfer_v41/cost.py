"""The arithmetic and the reading that the model cannot do without."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from deepinfer_core.api import Cost, PromptChunk, TensorSpec, Work
from deepinfer_core.loader.shards import ITEM_BYTES
from deepinfer_v41.config import TextConfig
from deepinfer_v41.replay import Replay
from deepinfer_v41.tensors import layer_prefix

# Bytes for each channel, with its share of a scale.
WINDOW_BYTES, ENTRY_BYTES, KEY_BYTES = 1 + 1 / 32, 1 / 2 + 1 / 16, 1 / 2 + 1 / 32
# Tables, and gains that happen to have two axes.
NOT_PRODUCTS = ("embed.weight", "embed.scale", "q_weight", "k_weight")
# These run before replay drops a layer's early tokens.
MAKES_ENTRIES = ("attn.compressor.", "attn.indexer.wk.")


def count_cost(replay: Replay, tensors: Mapping[str, TensorSpec], work: Work) -> Cost:
    text = replay.text
    total = _matrix("head.weight", tensors["head.weight"], work, work.outputs)
    for layer in range(text.num_hidden_layers):
        prompt = PromptChunk(0, work.tokens, horizon=work.tokens, prompt_length=work.tokens)
        first = work.cached or max(0, replay.floor(layer, prompt))
        positions = range(first, work.cached + work.tokens)
        total += _products(text, tensors, layer, work, work.sequences * len(positions))
        total += _attention(text, layer, work, positions)
    if work.drafts:
        block = range(work.cached, work.cached + text.dspark_block_size)
        total += _matrix("head.weight", tensors["head.weight"], work, work.sequences * work.drafts)
        for stage in range(text.num_nextn_predict_layers):
            layer = text.num_hidden_layers + stage
            total += _products(text, tensors, layer, work, work.sequences * len(block))
            total += _attention(text, layer, work, block)
    return total


def _products(
    text: TextConfig, tensors: Mapping[str, TensorSpec], layer: int, work: Work, rows: int
) -> Cost:
    prefix, (experts, top_k), total = layer_prefix(text, layer), text.experts(layer), Cost()
    for full_name, spec in tensors.items():
        name = full_name.removeprefix(prefix)
        if name == full_name or len(spec.shape) != 2 or name.endswith(NOT_PRODUCTS):
            continue
        if name.startswith("ffn.experts.0."):
            one = _matrix(name, spec, work, rows * top_k)
            total += Cost(one.flops, one.bytes * work.experts_read(experts, top_k, rows))
        elif name.startswith((*MAKES_ENTRIES, "main_proj.")):
            total += _matrix(name, spec, work, work.rows)
        elif name.startswith(("markov_head.", "confidence_head.")):
            total += _matrix(name, spec, work, work.sequences * work.drafts)
        elif not name.startswith("ffn.experts."):
            total += _matrix(name, spec, work, rows)
    return total


def _matrix(name: str, spec: TensorSpec, work: Work, rows: int) -> Cost:
    elements = math.prod(spec.shape)
    values = 0 if name.endswith(".scale") else elements * (2 if spec.dtype == "I8" else 1)
    stored = elements * ITEM_BYTES[spec.dtype or "BF16"]
    return Cost(2 * values * rows, 4 * values if work.element_bytes == 4 else stored)


def _attention(text: TextConfig, layer: int, work: Work, positions: range) -> Cost:
    """A sequence's tokens are taken to read the same entries, which is the least they can."""
    lengths, ratio = np.arange(positions.start, positions.stop) + 1, text.ratio(layer)
    visible = lengths // ratio if ratio else 0 * lengths
    window, selected = lengths.clip(max=text.sliding_window), visible.clip(max=text.index_topk)
    scored = visible * (layer in text.index_source_layer_ids)
    if 0 <= text.candidate_source_layer_id < layer:
        scored = scored.clip(max=text.candidate_topk_blocks * text.candidate_block_size)

    flops = 4.0 * text.num_attention_heads * text.head_dim * (window + selected).sum()
    flops += 2.0 * text.index_n_heads * text.index_head_dim * scored.sum()
    channels = (
        window[0] * text.head_dim,
        selected[0] * text.head_dim,
        scored[0] * text.index_head_dim,
    )
    widths = (4, 4, 4) if work.element_bytes == 4 else (WINDOW_BYTES, ENTRY_BYTES, KEY_BYTES)
    read = np.dot(channels, widths) if work.cached else 0
    return Cost(work.sequences * float(flops), work.sequences * float(read))
