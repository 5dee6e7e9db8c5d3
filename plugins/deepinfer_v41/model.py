"""The stack of layers, from tokens and images to logits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from deepinfer_core.api import (
    Batch,
    BuildContext,
    Cost,
    DraftStages,
    Hidden,
    Media,
    PromptChunk,
    Work,
)
from deepinfer_core.layers import CausalLM, Embedding, LMHead, RMSNorm, RoutingRecorder
from deepinfer_v41.config import Config
from deepinfer_v41.dspark import DSpark
from deepinfer_v41.engram import engrams
from deepinfer_v41.hyper_connection import Streams
from deepinfer_v41.layer import Layer
from deepinfer_v41.replay import Replay
from deepinfer_v41.settings import V41Settings
from deepinfer_v41.shared_attention import SharedAttention
from deepinfer_v41.step import Step
from deepinfer_v41.vision import VisionEncoder


class Transformer(CausalLM):
    reports_routing = True

    def __init__(self, config: Config, settings: V41Settings) -> None:
        self.text = text = config.text
        words, d = text.vocab_size, text.hidden_size
        self.vocab_size, self.max_positions = words, text.max_position_embeddings
        # In float32 the weights are dequantised as they are read.
        self.features = frozenset(() if settings.dtype == "float32" else {"quantized_weights"})
        self.replay = Replay(text, settings, rollback=0)

        self.attention = SharedAttention(text)
        self.engrams = engrams(text)
        self.embedding = Embedding("embed", words, d, stored="BF16")
        self.layers = [
            Layer(config, index, self.attention, self.engrams.get(index))
            for index in range(text.num_hidden_layers)
        ]
        if settings.swa_replay != "off":
            for layer in self.layers[text.first_decoder_layer :]:
                layer.experts.routed.mark_skipped()
        self.norm = RMSNorm("norm", d, text.rms_norm_eps, stored="BF16")
        self.head = LMHead("head", words, d, stored="BF16")
        self.vision = VisionEncoder(config.vision, d) if config.vision else None
        self.dspark = None
        if text.num_nextn_predict_layers:
            self.dspark = DSpark(config, self.embedding, self.head, self.attention)

    def load(self, context: BuildContext) -> None:
        self.replay = replace(self.replay, rollback=context.rollback)  # This may refuse it.
        super().load(context)

    def bind(self, context: BuildContext) -> None:
        self._context, self.platform = context, context.platform
        self.page_size = self.attention.kernels.page_size
        self.bounded_replay = self.replay.bounded
        self.capturable = all(engram.table.capturable for engram in self.engrams.values())

    def forward(self, batch: Batch, *, taps: Sequence[int] = ()) -> Hidden:
        engram_rows = {index: engram.fetch(batch) for index, engram in self.engrams.items()}
        step = Step(batch, self.attention, self.replay, self.platform, taps)
        vectors = self.embed(batch.token_ids)
        if batch.media_tokens is not None and batch.media_vectors is not None:
            vectors.index_copy_(0, batch.media_tokens, batch.media_vectors)
        step.streams, step.engram_rows = Streams(vectors, self.text.hc_mult), engram_rows

        nothing = vectors.new_empty(0, self.text.hidden_size)
        del vectors  # They would otherwise take scratch memory in every layer.
        with RoutingRecorder(batch) as routing:
            for layer in self.layers:
                layer.forward(step)
                if step.is_empty:
                    self._idle(self.layers[layer.index :], nothing, step)
                    return Hidden(nothing, (nothing,) * len(taps), step.batch)
                routing.end_layer(step.batch.outputs)

        final, wanted = nothing, step.batch.outputs
        if wanted is not None:
            step.streams.keep(wanted)
        if wanted is None or len(wanted):
            final = self.norm(step.streams.collapse(self.layers[-1].to_experts))
        tapped = tuple(step.taps[index] for index in taps)
        return Hidden(final, tapped, step.batch, routing.routed_experts())

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embedding(token_ids)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)

    def encode_media(self, media: Media) -> Tensor:
        return self.vision(media.data) if self.vision else super().encode_media(media)

    def splittable(self, chunk: PromptChunk) -> int:
        return self.replay.same_layers(chunk)

    def draft_stages(self) -> DraftStages | None:
        if self.dspark:
            self.dspark.load(self._context)
            self.dspark.state = self.dspark.states()
        return self.dspark

    def cost(self, work: Work, rows: int) -> Cost:
        prompt = PromptChunk(0, work.tokens, horizon=work.tokens, prompt_length=work.tokens)
        total = self.head.cost(work, work.outputs)
        for layer in self.layers:
            skipped = 0 if work.cached else max(0, self.replay.floor(layer.index, prompt))
            total += layer.cost(work, min(rows, work.sequences * (work.tokens - skipped)))
        return total + self.dspark.cost(work, rows) if self.dspark and work.drafts else total

    def _idle(self, layers: Sequence[Layer], nothing: Tensor, step: Step) -> None:
        """Replay has left these layers no token. Other ranks and streams still count on them."""
        for layer in layers:
            layer.experts.idle(nothing)
        for unread in step.engram_rows.values():
            unread()
