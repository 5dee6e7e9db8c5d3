"""The layers of a DSpark checkpoint for Qwen3.

The block is the newest token and then mask tokens. It attends to all of itself and to the
*context*: keys and values made from the model's hidden states at each earlier position.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from deepinfer_core.api import Batch
from deepinfer_core.layers import (
    Attention,
    DecoderLayer,
    Embedding,
    Linear,
    Module,
    Parameter,
    ResidualStream,
    RMSNorm,
    RotaryEmbedding,
    SelfAttention,
    gated_mlp,
)
from deepinfer_spec.dspark_qwen3_config import Config


class Qwen3DSpark(Module):
    """The checkpoint's embedding and head are frozen copies of the model's, and are left out."""

    def __init__(self, config: Config) -> None:
        width, eps, rank = config.hidden_size, config.rms_norm_eps, config.markov_rank
        heads, kv_heads, dim = (
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
        )
        rope = RotaryEmbedding(config.rope_theta ** -(torch.arange(0, dim, 2) / dim))
        self.attention = Attention(heads, kv_heads, dim, rope)
        # Causal attention gives what the block needs if its queries are all further heads of its
        # last token. They then share one pass over the cache, too.
        self.folded = Attention(heads * config.block_size, kv_heads, dim, rope)
        self.layers = [
            Qwen3DSparkLayer(config, index, self.attention, self.folded)
            for index in range(config.num_hidden_layers)
        ]
        self.fc = Linear(len(config.target_layer_ids) * width, {"fc": width})
        self.hidden_norm = RMSNorm("hidden_norm", width, eps)
        self.norm = RMSNorm("norm", width, eps)
        if rank:
            self.markov_embedding = Embedding("markov_head.markov_w1", config.vocab_size, rank)
            outputs = {"markov_head.markov_w2": config.vocab_size}
            self.markov_head = Linear(rank, outputs, out_dtype=torch.float32)
        if config.enable_confidence_head:
            self.confidence_head = ConfidenceHead(width + rank * config.confidence_head_with_markov)

    def store_context(self, taps: Sequence[Tensor], batch: Batch) -> None:
        context = self.hidden_norm(self.fc(torch.cat(list(taps), dim=1)))
        for layer in self.layers:
            layer.self_attn.store_context(context, batch)

    def forward(self, block: Tensor, batch: Batch, last_tokens: Batch) -> Tensor:
        """Run [S * block, d]. Its keys are cached where the context's will overwrite them."""
        stream = ResidualStream(block, batch, {self.folded: self.folded.plan(last_tokens)})
        for layer in self.layers:
            layer.forward(stream)
        return stream.norm(self.norm)


class Qwen3DSparkLayer(DecoderLayer):
    def __init__(self, config: Config, index: int, attention: Attention, folded: Attention) -> None:
        name, width, eps = f"layers.{index}", config.hidden_size, config.rms_norm_eps
        self.input_norm = RMSNorm(f"{name}.input_layernorm", width, eps)
        self.self_attn = BlockAttention(config, index, attention, folded)
        self.post_attention_norm = RMSNorm(f"{name}.post_attention_layernorm", width, eps)
        self.mlp = gated_mlp(f"{name}.mlp", width, config.intermediate_size)

    def forward(self, stream: ResidualStream) -> None:
        stream.add(self.self_attn(stream.norm(self.input_norm), stream))
        stream.add(self.mlp(stream.norm(self.post_attention_norm)))


class BlockAttention(SelfAttention):
    def __init__(self, config: Config, index: int, attention: Attention, folded: Attention) -> None:
        name, width, eps = f"layers.{index}.self_attn", config.hidden_size, config.rms_norm_eps
        super().__init__(name, width, attention, cache=f"dspark.kv.{index}", qk_norm_eps=eps)
        keys = config.num_key_value_heads * config.head_dim
        self.kv_proj = Linear(width, {f"{name}.k_proj": keys, f"{name}.v_proj": keys})
        self.folded, self.block_size = folded, config.block_size

    def store_context(self, context: Tensor, batch: Batch) -> None:
        spec = self.attention.spec
        no_queries = pad(self.kv_proj(context), (spec.num_heads * spec.head_dim, 0))
        self.attention.store(no_queries, self.rotary, batch.state[self.cache], batch)

    def __call__(self, x: Tensor, stream: ResidualStream) -> Tensor:
        spec, size, cache = self.attention.spec, self.block_size, stream.batch.state[self.cache]
        sequences, kv_heads = len(x) // size, spec.num_kv_heads
        queries = self.attention.store(self.qkv_proj(x), self.rotary, cache, stream.batch)
        by_key_head = queries.reshape(sequences, size, kv_heads, -1).transpose(1, 2)
        folded = by_key_head.contiguous().view(sequences, -1, spec.head_dim)
        mixed = self.folded.attend(folded, cache, stream.plans[self.folded])
        by_token = mixed.view(sequences, kv_heads, size, -1).transpose(1, 2)
        return self.o_proj(by_token.reshape(len(x), -1))


class ConfidenceHead(Module):
    """Gives the log-odds that a draft is accepted."""

    def __init__(self, width: int) -> None:
        self.weight = Parameter("confidence_head.proj.weight", 1, width, dtype=torch.float32)
        self.bias = Parameter("confidence_head.proj.bias", 1, dtype=torch.float32)

    def __call__(self, evidence: Tensor) -> Tensor:
        return (evidence * self.weight.data).sum(dim=1) + self.bias.data
