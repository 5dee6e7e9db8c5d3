"""One layer, or one draft stage: attention and experts, each behind a hyper-connection."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from torch import Tensor

from deepinfer_core.layers import Module
from deepinfer_v41.attention import Attention
from deepinfer_v41.config import Config
from deepinfer_v41.engram import Engram
from deepinfer_v41.hyper_connection import HyperConnection, Streams
from deepinfer_v41.moe import MixtureOfExperts
from deepinfer_v41.shared_attention import SharedAttention
from deepinfer_v41.step import Step


class Layer(Module):
    """Draft stages count on from the last layer."""

    def __init__(
        self, config: Config, index: int, shared: SharedAttention, engram: Engram | None = None
    ) -> None:
        text, stage = config.text, index - config.text.num_hidden_layers
        name = f"layers.{index}" if stage < 0 else f"mtp.{stage}"
        self.index, self.engram = index, engram
        self.to_attention = HyperConnection(text, name, "attn")
        self.attention = Attention(text, f"{name}.attn", index, shared)
        self.to_experts = HyperConnection(text, name, "ffn")
        self.experts = MixtureOfExperts(config, f"{name}.ffn", index)

    def forward(self, step: Step) -> None:
        streams = step.streams
        if self.engram:
            streams.update(self.to_attention, partial(self.engram, step=step))

        x = streams.enter(self.to_attention)
        self.attention.compress(x, step)
        x = step.leave_out_early_tokens(self.index, x)
        if step.is_empty:
            return
        if self.index in step.wanted_taps:
            step.taps[self.index] = streams.mean(self.to_attention)
        streams.add(self.attention(x, step))

        x = streams.enter(self.to_experts)
        streams.add(self.experts(x, step.is_media))

    def forward_blocks(
        self, streams: Streams, rows: Tensor, starts: Tensor, state: Mapping[str, Tensor]
    ) -> None:
        """Run as a draft stage does, on a block of tokens for each of some sequences."""
        x = streams.enter(self.to_attention)
        streams.add(self.attention.within_blocks(x, rows, starts, state))
        x = streams.enter(self.to_experts)
        streams.add(self.experts(x, None))
