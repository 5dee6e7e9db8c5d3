"""The pre-norm decoder with grouped-query attention: Llama, Qwen and Granite, dense or MoE."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from deepinfer_core.api import (
    Architecture,
    Batch,
    BuildContext,
    Cost,
    DenseAttention,
    DenseAttentionSpec,
    Hidden,
    Layer,
    MlpWeights,
    Model,
    PromptChunk,
    Rotary,
    TensorSpec,
    Weight,
    Work,
)
from deepinfer_models.decoder_config import DecoderConfig, Family, read_config
from deepinfer_models.decoder_cost import count_cost
from deepinfer_models.decoder_tensors import (
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    LayerTensors,
    manifest,
)
from deepinfer_models.rope import frequencies, rotary_table


class DecoderArchitecture(Architecture):
    def __init__(self, raw_config: Mapping[str, Any], family: Family) -> None:
        self.family = family
        self.config = read_config(raw_config, family)
        self.frequencies = frequencies(self.config)
        self.vocab_size = self.config.vocab_size
        self.max_positions = self.config.max_position_embeddings
        self.features = frozenset(["dense_attention"] + ["experts"] * bool(family.experts))

    def tensors(self) -> Mapping[str, TensorSpec]:
        return manifest(self.config, self.family)

    def build(self, context: BuildContext) -> Model:
        return Decoder(self, context)

    def cost(self, work: Work) -> Cost:
        return count_cost(self.config, work)


class Decoder(Model):
    def __init__(self, architecture: DecoderArchitecture, context: BuildContext) -> None:
        self.config = config = architecture.config
        load, backends = context.weights.load, context.backends
        self.ops = backends.layer_ops
        self.attention = backends.attention.dense(
            DenseAttentionSpec(
                config.num_attention_heads,
                config.num_key_value_heads,
                config.head_dim,
                scale=config.attention_multiplier,
            )
        )
        self.page_size = self.attention.page_size
        self.captures_prompts = self.attention.captures_prompts
        self.state = {f"kv.{i}": self.attention.cache for i in range(config.num_hidden_layers)}

        self.embedding = load(EMBEDDING)
        tied = config.tie_word_embeddings
        head = Weight(self.embedding, borrowed=True) if tied else Weight(load(HEAD))
        self.head = backends.gemm.linear(head, out_dtype=torch.float32)
        # Dividing the gain spares a pass over the logits.
        self.final_gain = load(FINAL_NORM, dtype=torch.float32) / config.logits_scaling

        table = rotary_table(architecture.frequencies, context.max_model_len)
        table = table.to(context.platform.device)
        self.layers = [
            DecoderLayer(LayerTensors(config, architecture.family, index), context, table)
            for index in range(config.num_hidden_layers)
        ]

    def embed(self, token_ids: Tensor) -> Tensor:
        vectors = self.embedding.index_select(0, token_ids)
        factor = self.config.embedding_multiplier
        return vectors if factor == 1 else vectors * factor

    def forward(self, batch: Batch, *, taps: Sequence[int] = ()) -> Hidden:
        eps, scale = self.config.rms_norm_eps, self.config.residual_multiplier
        plan = self.attention.plan(batch)
        next_gains = [layer.attention_gain for layer in self.layers[1:]] + [self.final_gain]
        tapped = {}

        residual = self.embed(batch.token_ids)
        x = self.ops.rms_norm(residual, self.layers[0].attention_gain, eps)
        for index, (layer, next_gain) in enumerate(zip(self.layers, next_gains, strict=True)):
            if index in taps:
                tapped[index] = residual.clone()
            x = layer.attend(x, self.attention, batch.state[f"kv.{index}"], batch, plan)
            if layer is self.layers[-1] and batch.outputs is not None:
                # The last keys are cached, and nothing reads the other tokens again.
                x, residual = x[batch.outputs], residual[batch.outputs]
            x, residual = self.ops.add_rms_norm(
                layer.out(x), residual, layer.feed_forward_gain, eps, scale=scale
            )
            x, residual = self.ops.add_rms_norm(
                layer.feed_forward(x), residual, next_gain, eps, scale=scale
            )
        return Hidden(x, tuple(tapped[index] for index in taps), batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)

    def splittable(self, chunk: PromptChunk) -> int:
        return chunk.length


class DecoderLayer:
    def __init__(self, names: LayerTensors, context: BuildContext, table: Tensor) -> None:
        load, gemm, config = context.weights.load, context.backends.gemm, names.config
        self.head_dim = config.head_dim
        self.attention_gain = load(names.attention_norm)
        self.feed_forward_gain = load(names.feed_forward_norm)
        self.qkv = gemm.linear(
            Weight(load(*names.qkv)), bias=load(*names.qkv_bias) if names.qkv_bias else None
        )
        self.out = gemm.linear(
            Weight(load(names.out)), bias=load(*names.out_bias) if names.out_bias else None
        )
        query_gain, key_gain = map(load, names.qk_norms) if names.qk_norms else (None, None)
        self.rotary = Rotary(table, query_gain, key_gain, config.rms_norm_eps)
        if names.router:
            self.feed_forward = _mixture_of_experts(names.router, names, config, context)
        else:
            gate_up, down = Weight(load(*names.gate_up)), Weight(load(*names.down))
            self.feed_forward = gemm.mlp(MlpWeights(gate_up, down))

    def attend(
        self, x: Tensor, attention: DenseAttention, cache: Tensor, batch: Batch, plan: Any
    ) -> Tensor:
        qkv = self.qkv(x).unflatten(1, (-1, self.head_dim))  # [T, heads + 2 * kv_heads, head_dim]
        queries = attention.store(qkv, self.rotary, cache, batch)
        return attention.attend(queries, cache, plan).flatten(1)


def _mixture_of_experts(
    router_name: str, names: LayerTensors, config: DecoderConfig, context: BuildContext
) -> Layer:
    load, backends = context.weights.load, context.backends
    d, width = config.hidden_size, config.moe_intermediate_size

    def load_stack(tensors: list[str], experts: Sequence[int]) -> Tensor:
        if list(experts) == list(range(config.num_experts)):
            return load(*tensors)
        if each := len(tensors) // config.num_experts:
            return load(*(tensors[e * each + part] for e in experts for part in range(each)))
        # One tensor holds all experts. Of a mapping, only what is touched is read.
        rows = context.weights.map(tensors[0])[list(experts)]
        return rows.to(context.platform.device, context.dtype)

    def load_experts(experts: Sequence[int]) -> MlpWeights:
        gate_up = load_stack(names.gate_up, experts).view(-1, 2 * width, d)
        down = load_stack(names.down, experts).view(-1, d, width)
        return MlpWeights(Weight(gate_up), Weight(down))

    router = backends.gemm.linear(Weight(load(router_name)), out_dtype=torch.float32)
    mixture = backends.dispatch.mixture(config.num_experts, load_experts, gemm=backends.gemm)
    route = backends.layer_ops.route

    def run(x: Tensor) -> Tensor:
        ids, weights = route(
            router(x), config.num_experts_per_tok, renormalize=config.norm_topk_prob
        )
        return mixture(x, ids, weights)

    return run
