"""The stack of layers, from tokens and images to logits."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from deepinfer_core.api import (
    Batch,
    BuildContext,
    DraftStages,
    Hidden,
    Media,
    Model,
    PromptChunk,
    Residual,
    SparseAttentionSpec,
)
from deepinfer_v41.config import Config
from deepinfer_v41.dspark import DSpark
from deepinfer_v41.engram import EngramLayer, read_token_map
from deepinfer_v41.layer import Layer, first_streams
from deepinfer_v41.loader import Loader
from deepinfer_v41.replay import Replay, raise_floors
from deepinfer_v41.rope import rotary_tables
from deepinfer_v41.step import Step
from deepinfer_v41.vision import VisionEncoder


class Transformer(Model):
    def __init__(self, config: Config, context: BuildContext) -> None:
        self.text = text = config.text
        self.replay = Replay(text, context.settings, context.rollback)
        self.load = load = Loader(config, context)
        self.platform = context.platform
        self.ops = context.backends.layer_ops
        self.backend = context.backends.attention.sparse(_attention_spec(load))
        # A block of drafts may reach past the context's end.
        positions = context.max_model_len + context.rollback + text.dspark_block_size
        self.tables = rotary_tables(text, positions, self.platform.device)

        self.engrams = _engrams(load)
        self.capturable = all(layer.table.capturable for layer in self.engrams.values())
        self.embedding = load.tensor("embed.weight")
        self.layers = [
            Layer(load, index, self.backend, self.tables) for index in range(text.num_hidden_layers)
        ]
        self.final_gain = load.tensor("norm.weight")
        self.head = load.plain("head", float32=True)
        self.vision = VisionEncoder(load, config.vision) if config.vision else None

        self.page_size = self.backend.page_size
        self.bounded_replay = self.replay.bounded
        self.state = {
            name: spec for layer in self.layers for name, spec in layer.attention.state().items()
        }

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embedding.index_select(0, token_ids)

    def forward(self, batch: Batch, *, taps: Sequence[int] = ()) -> Hidden:
        fetched = {index: engram.fetch(batch) for index, engram in self.engrams.items()}
        step = Step(batch, self.backend, self.platform)
        vectors = self.embed(batch.token_ids)
        if batch.media_tokens is not None and batch.media_vectors is not None:
            vectors.index_copy_(0, batch.media_tokens, batch.media_vectors)
        streams, pre = first_streams(vectors, self.text.hc_mult)

        # A sublayer's output joins the streams on the way into the next, in one pass over them.
        unjoined: tuple[Tensor, Residual] | None = None
        for index, layer in enumerate(self.layers):
            if index in self.engrams:
                if unjoined:
                    streams, pre = layer.to_attention.leave(*unjoined), unjoined[1].pre
                streams, unjoined = self.engrams[index](streams, fetched.pop(index)(), step), None
            if unjoined:
                x, residual = layer.to_attention.cross(*unjoined)
            else:
                x, residual = layer.to_attention.enter(streams, pre)
            layer.attention.compress(x, step)

            x, residual = self._leave_out_early_tokens(index, x, residual, step)
            if not len(x):
                for skipped in self.layers[index:]:
                    skipped.experts.idle(x)
                for unread in fetched.values():
                    unread()
                return Hidden(x, (x,) * len(taps), step.batch)
            if index in taps:
                mean = torch.full_like(residual.pre, 1 / self.text.hc_mult)
                step.taps[index] = self.ops.collapse(residual.streams, mean)
            unjoined = layer.feed_forward(layer.attention(x, step), residual, step.is_media)

        assert unjoined
        final = self._final(*unjoined, step.batch.outputs)
        return Hidden(final, tuple(step.taps[index] for index in taps), step.batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)

    def encode_media(self, media: Media) -> Tensor:
        return self.vision(media.data) if self.vision else super().encode_media(media)

    def splittable(self, chunk: PromptChunk) -> int:
        return self.replay.same_layers(chunk)

    def draft_stages(self) -> DraftStages | None:
        if not self.text.num_nextn_predict_layers:
            return None
        return DSpark(self.load, self, self.backend, self.tables)

    def _leave_out_early_tokens(
        self, layer: int, x: Tensor, residual: Residual, step: Step
    ) -> tuple[Tensor, Residual]:
        chunks = step.batch.chunks
        floors = [self.replay.floor(layer, chunk) for chunk in chunks]
        if all(floor <= chunk.floor for floor, chunk in zip(floors, chunks, strict=True)):
            return x, residual
        batch, kept = raise_floors(step.batch, floors, self.platform)
        step.narrow(batch, kept)
        return x[kept], _rows(residual, kept)

    def _final(self, output: Tensor, residual: Residual, wanted: Tensor | None) -> Tensor:
        if wanted is not None:
            output, residual = output[wanted], _rows(residual, wanted)
        if not len(output):
            return output
        streams = self.layers[-1].to_experts.leave(output, residual)
        collapsed = self.ops.collapse(streams, residual.pre)
        return self.ops.rms_norm(collapsed, self.final_gain, self.text.rms_norm_eps)


def _rows(residual: Residual, tokens: Tensor) -> Residual:
    return Residual(*(tensor[tokens] for tensor in vars(residual).values()))


def _attention_spec(load: Loader) -> SparseAttentionSpec:
    text = load.config.text
    return SparseAttentionSpec(
        num_heads=text.num_attention_heads,
        head_dim=text.head_dim,
        rope_dim=text.qk_rope_head_dim,
        window=text.sliding_window,
        ratios=tuple(sorted(set(text.compress_ratios) - {0})),
        index_heads=text.index_n_heads,
        index_dim=text.index_head_dim,
        top_k=text.index_topk,
        candidate_blocks=text.candidate_topk_blocks,
        candidate_block_size=text.candidate_block_size,
        eps=text.rms_norm_eps,
        rollback=load.context.rollback,
        dtype=load.context.dtype,
        quantized=load.quantizes,
        may_round_output=load.quantizes and load.context.settings.quantize_attention_output,
    )


def _engrams(load: Loader) -> dict[int, EngramLayer]:
    text, context = load.config.text, load.context
    if not text.engram_layer_ids:
        return {}
    if context.settings.load_format == "dummy":
        token_map = [i % text.engram_compressed_vocab_size for i in range(text.vocab_size)]
    else:
        token_map = read_token_map(context.folder, text)
    return {
        index: EngramLayer(load.under(f"layers.{index}.engram."), index, token_map)
        for index in text.engram_layer_ids
    }
