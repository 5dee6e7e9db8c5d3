"""The arithmetic and the reading that Llama, Qwen and Granite cannot do without."""

from __future__ import annotations

from deepinfer_core.api import Cost, Work
from deepinfer_models.decoder_config import DecoderConfig


def count_cost(config: DecoderConfig, work: Work) -> Cost:
    def matrix(size: int, rows: int, copies: float = 1) -> Cost:
        return Cost(2 * size * rows, size * copies * work.element_bytes)

    d, layers = config.hidden_size, config.num_hidden_layers
    query_width = config.num_attention_heads * config.head_dim
    entry_width = 2 * config.num_key_value_heads * config.head_dim
    mean_keys = work.cached + (work.tokens + 1) / 2
    cache_bytes = work.sequences * work.cached * entry_width * work.element_bytes

    total = matrix(config.vocab_size * d, work.outputs)
    for layer in range(layers):
        total += matrix(d * (query_width + entry_width), work.rows)
        total += Cost(4 * query_width * mean_keys * work.rows, cache_bytes)
        # After the last attention, only the tokens that need logits go on.
        rows = work.outputs if layer == layers - 1 else work.rows
        total += matrix(query_width * d, rows)
        if config.has_experts(layer):
            experts, top_k = config.num_experts, config.num_experts_per_tok
            read = work.experts_read(experts, top_k, rows)
            total += matrix(experts * d, rows)
            total += matrix(3 * d * config.moe_intermediate_size, rows * top_k, read)
        else:
            total += matrix(3 * d * config.intermediate_size, rows)
    return total
