"""DSpark for Qwen3: a few layers, in a checkpoint of their own, that guess a block in one pass.

The block is the newest token and then mask tokens. It attends to all of itself and to the
*context*: keys and values made from the model's hidden states at each earlier position.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from deepinfer_core.api import (
    Batch,
    DenseAttentionSpec,
    DrafterContext,
    Drafting,
    Gemm,
    Hidden,
    MlpWeights,
    Rotary,
    StartupError,
    Weight,
    Weights,
)
from deepinfer_spec.drafter import ConfidentDrafter, log_odds
from deepinfer_spec.dspark_qwen3_format import Config, manifest


class Qwen3DSparkDrafter(ConfidentDrafter):
    def __init__(
        self, context: DrafterContext, max_drafts: int, scheduled: bool, name: str, config: Config
    ) -> None:
        super().__init__(context, max_drafts, scheduled)
        backends, weights = context.build.backends, context.load_weights(name, manifest(config))
        load, gemm = weights.load, backends.gemm
        self._config, self._target = config, context.model
        self._ops, self._sampler = backends.layer_ops, backends.sampler
        self.taps = tuple(layer + 1 for layer in config.target_layer_ids)

        heads, head_dim = config.num_attention_heads, config.head_dim
        spec = DenseAttentionSpec(heads, config.num_key_value_heads, head_dim, head_dim**-0.5)
        self._attention = backends.attention.dense(spec)
        # Causal attention gives what the block needs if its queries are all further heads of its
        # last token. They then share one pass over the cache, too.
        self._folded = backends.attention.dense(replace(spec, num_heads=heads * config.block_size))
        cache, page_size = self._attention.cache, self._attention.page_size
        if self._folded.cache != cache or page_size != context.model.page_size:
            raise StartupError(f"the attention backend cannot lay out a cache for {name}")

        table = _rotary_table(config, context.build.max_model_len).to(context.build.platform.device)
        self._layers = [
            _Layer(index, config, weights, gemm, table) for index in range(config.num_hidden_layers)
        ]
        self.state = {layer.cache_name: cache for layer in self._layers}
        self._context = gemm.linear(Weight(load("fc.weight")))
        self._context_gain, self._final_gain = load("hidden_norm.weight"), load("norm.weight")
        if config.markov_rank:
            self._markov_embedding = load("markov_head.markov_w1.weight")
            markov_head = Weight(load("markov_head.markov_w2.weight"))
            self._markov_head = gemm.linear(markov_head, out_dtype=torch.float32)
        if config.enable_confidence_head:
            self._confidence_weight = load("confidence_head.proj.weight", dtype=torch.float32)
            self._confidence_bias = load("confidence_head.proj.bias", dtype=torch.float32)

    @property
    def lookahead(self) -> int:
        return self._config.block_size

    def observe(self, batch: Batch, hidden: Hidden) -> None:
        config = self._config
        joined = self._context(torch.cat(hidden.taps, dim=1))
        context = self._ops.rms_norm(joined, self._context_gain, config.rms_norm_eps)
        for layer in self._layers:
            kv = layer.context_kv(context).unflatten(1, (-1, config.head_dim))
            no_queries = pad(kv, (0, 0, config.num_attention_heads, 0))
            self._attention.store(no_queries, layer.rotary, batch.state[layer.cache_name], batch)

    def guess(self, drafting: Drafting) -> tuple[Tensor, Tensor]:
        config, count = self._config, self.max_drafts
        hidden = self._run_block(drafting)[:, :count]
        block_logits = self._target.logits(hidden.flatten(0, 1)).unflatten(0, (-1, count))

        # The block saw no draft. The Markov head lets each depend on the token before it.
        chosen, confidences = [drafting.token_ids], []
        for slot in range(count):
            logits, evidence = block_logits[:, slot], hidden[:, slot]
            if config.markov_rank:
                previous = self._markov_embedding.index_select(0, chosen[-1])
                logits = logits + self._markov_head(previous)
                if config.confidence_head_with_markov:
                    evidence = torch.cat([evidence, previous], dim=1)
            chosen.append(drafting.choose(slot, logits))
            if config.enable_confidence_head:
                weighted = (evidence * self._confidence_weight).sum(dim=1)
                confidences.append(weighted + self._confidence_bias)
            else:
                confidences.append(log_odds(self._sampler, logits, chosen[-1]))
        return torch.stack(chosen[1:], dim=1), torch.stack(confidences, dim=1)

    def _run_block(self, drafting: Drafting) -> Tensor:
        """Return [S, block, d]. Its keys are cached where the context's will overwrite them."""
        config, eps, size = self._config, self._config.rms_norm_eps, self._config.block_size
        batch, plan = drafting.batch(0, size), self._folded.plan(drafting.batch(size - 1, 1))
        block = pad(drafting.token_ids[:, None], (0, size - 1), value=config.mask_token_id)
        sequences, kv_heads = len(block), config.num_key_value_heads
        next_gains = [layer.attention_gain for layer in self._layers[1:]] + [self._final_gain]

        residual = self._target.embed(block.flatten())
        x = self._ops.rms_norm(residual, self._layers[0].attention_gain, eps)
        for layer, next_gain in zip(self._layers, next_gains, strict=True):
            cache = drafting.state[layer.cache_name]
            qkv = layer.qkv(x).unflatten(1, (-1, config.head_dim))
            queries = self._attention.store(qkv, layer.rotary, cache, batch)
            by_key_head = queries.reshape(sequences, size, kv_heads, -1).transpose(1, 2)
            folded = by_key_head.contiguous().view(sequences, -1, config.head_dim)
            mixed = self._folded.attend(folded, cache, plan).view(sequences, kv_heads, size, -1)
            x = layer.out(mixed.transpose(1, 2).reshape(sequences * size, -1))
            x, residual = self._ops.add_rms_norm(x, residual, layer.feed_forward_gain, eps)
            x, residual = self._ops.add_rms_norm(layer.feed_forward(x), residual, next_gain, eps)
        return x.view(sequences, size, -1)


class _Layer:
    def __init__(
        self, index: int, config: Config, weights: Weights, gemm: Gemm, table: Tensor
    ) -> None:
        def load(*names: str) -> Tensor:
            return weights.load(*(f"layers.{index}.{name}.weight" for name in names))

        self.cache_name = f"dspark.kv.{index}"
        self.attention_gain = load("input_layernorm")
        self.qkv = gemm.linear(Weight(load(*(f"self_attn.{p}_proj" for p in "qkv"))))
        self.context_kv = gemm.linear(Weight(load(*(f"self_attn.{p}_proj" for p in "kv"))))
        gains = load("self_attn.q_norm"), load("self_attn.k_norm")
        self.rotary = Rotary(table, *gains, config.rms_norm_eps)
        self.out = gemm.linear(Weight(load("self_attn.o_proj")))
        self.feed_forward_gain = load("post_attention_layernorm")
        gate_up, down = load("mlp.gate_proj", "mlp.up_proj"), load("mlp.down_proj")
        self.feed_forward = gemm.mlp(MlpWeights(Weight(gate_up), Weight(down)))


def _rotary_table(config: Config, length: int) -> Tensor:
    frequencies = config.rope_theta ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
    angles = torch.outer(torch.arange(length), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)
