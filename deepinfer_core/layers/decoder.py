"""The stack of layers that most language models are."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from deepinfer_core.api import (
    Batch,
    BuildContext,
    Cost,
    Hidden,
    PromptChunk,
    TensorGroup,
    Work,
)
from deepinfer_core.layers.attention import Attention
from deepinfer_core.layers.config import DecoderConfig
from deepinfer_core.layers.delta_net import LinearAttention
from deepinfer_core.layers.embedding import Embedding, LMHead
from deepinfer_core.layers.latent_attention import MLA
from deepinfer_core.layers.model import CausalLM
from deepinfer_core.layers.module import Module
from deepinfer_core.layers.moe import RoutedExperts
from deepinfer_core.layers.norm import RMSNorm
from deepinfer_core.layers.residual import ResidualStream
from deepinfer_core.layers.routing import RoutingRecorder


class DecoderLayer(Module, ABC):
    @abstractmethod
    def forward(self, stream: ResidualStream) -> None:
        """Add each sublayer's output to the stream."""


class Decoder(CausalLM):
    """An embedding, `layers` on one residual stream, a norm and a head."""

    def __init__(
        self,
        config: DecoderConfig,
        layers: Sequence[DecoderLayer],
        *,
        embedding_scale: float = 1,
        logits_divisor: float = 1,
        logits_softcap: float | None = None,
        norm_offset: float = 0,
    ) -> None:
        self.vocab_size, self.max_positions = config.vocab_size, config.rope.max_positions
        words, width, eps = config.vocab_size, config.hidden_size, config.rms_norm_eps
        self.embed_tokens = Embedding("model.embed_tokens", words, width, scale=embedding_scale)
        self._softcap = logits_softcap
        logits_divisor *= logits_softcap or 1
        self.norm = RMSNorm(
            "model.norm",
            width,
            eps,
            offset=norm_offset,
            divisor=logits_divisor,
            dtype=torch.float32,
        )
        tied = self.embed_tokens if config.tie_word_embeddings else None
        self.lm_head = LMHead("lm_head", words, width, tied=tied)
        self.layers, self._is_tied = list(layers), config.tie_word_embeddings

    def split(self, group: TensorGroup) -> None:
        super().split(group)
        if not self._is_tied:
            self.embed_tokens.split_channels(group)

    def bind(self, context: BuildContext) -> None:
        self._attentions = [
            module for module in self.modules() if isinstance(module, Attention | MLA)
        ]
        [self.page_size] = {attention.page_size for attention in self._attentions}
        self.captures_prompts = all(attention.captures_prompts for attention in self._attentions)
        self._linear = [module for module in self.modules() if isinstance(module, LinearAttention)]
        self.reports_routing = any(isinstance(module, RoutedExperts) for module in self.modules())

    def rebind(self, context: BuildContext) -> bool:
        return True

    def forward(self, batch: Batch, *, taps: Sequence[int] = ()) -> Hidden:
        plans = {kind: kind.plan(batch) for kind in self._attentions + self._linear}
        stream = ResidualStream(embeddings := self.embed(batch.token_ids), batch, plans)
        stream.beside = self.beside_stream(batch, embeddings)
        with RoutingRecorder(batch) as routing:
            for index, layer in enumerate(self.layers):
                if index in taps:
                    stream.tap()
                stream.in_last_layer = last = layer is self.layers[-1]
                layer.forward(stream)
                routing.end_layer(None if last else batch.outputs)
        final = stream.norm(self.norm)
        tapped = dict(zip(sorted(set(taps)), stream.tapped, strict=True))
        return Hidden(
            final, tuple(tapped[index] for index in taps), batch, routing.routed_experts()
        )

    def beside_stream(self, batch: Batch, embeddings: Tensor) -> dict[str, Tensor]:
        """Return `ResidualStream.beside`."""
        return {}

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embed_tokens(token_ids)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.lm_head(hidden)
        return logits.tanh_().mul_(self._softcap) if self._softcap else logits

    def splittable(self, chunk: PromptChunk) -> int:
        return chunk.length

    def cost(self, work: Work, rows: int) -> Cost:
        *earlier, last = self.layers
        ending = last.cost(work, work.outputs) + self.lm_head.cost(work, work.outputs)
        return sum((layer.cost(work, rows) for layer in earlier), ending)
