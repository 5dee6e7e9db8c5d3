"""DSpark: a few more layers that guess a block of tokens from the model's last hidden states."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from deepinfer_core.api import Batch, Cost, DraftStages, Work
from deepinfer_core.layers import Embedding, Linear, LMHead, Module, RMSNorm
from deepinfer_v41.config import Config
from deepinfer_v41.formats import BF16, FP8
from deepinfer_v41.hyper_connection import Streams
from deepinfer_v41.layer import Layer
from deepinfer_v41.shared_attention import SharedAttention

# A row of logits takes half a megabyte, and thousands of sequences may draft at once.
MAX_LOGIT_ROWS = 2048


class DSpark(Module, DraftStages):
    """It shares the model's embedding and head, and is loaded only for a drafter."""

    deferred = True

    def __init__(
        self, config: Config, embedding: Embedding, head: LMHead, attention: SharedAttention
    ) -> None:
        self.text = text = config.text
        d, words, rank = text.hidden_size, text.vocab_size, text.dspark_markov_rank
        stages = range(text.num_nextn_predict_layers)
        self.block_size, self.taps = text.dspark_block_size, text.dspark_target_layer_ids
        self.embedding, self.head, self.attention = embedding, head, attention
        self.stages = [Layer(config, text.num_hidden_layers + i, attention) for i in stages]

        self.context = Linear(len(self.taps) * d, {"mtp.0.main_proj": d}, format=FP8)
        self.context_norm = RMSNorm("mtp.0.main_norm", d, text.rms_norm_eps, stored="BF16")
        every_kv = {f"mtp.{i}.attn.wkv": text.head_dim for i in stages}
        self.context_kv = Linear(d, every_kv, format=FP8)

        last = f"mtp.{stages[-1]}"
        markov, confidence = f"{last}.markov_head", {f"{last}.confidence_head.proj": 1}
        self.norm = RMSNorm(f"{last}.norm", d, text.rms_norm_eps, stored="BF16")
        self.markov_embedding = Embedding(f"{markov}.embed", words, rank, stored="BF16")
        self.markov_head = LMHead(f"{markov}.head", words, rank, stored="BF16")
        self.confidence_head = Linear(d + rank, confidence, format=BF16, out_dtype=torch.float32)

    def observe(self, taps: tuple[Tensor, ...], batch: Batch) -> None:
        if not len(batch.positions):
            return
        context = self.context_norm(self.context(torch.cat(taps, dim=1)))
        entries = self.context_kv(context).chunk(len(self.stages), dim=1)
        plan = self.attention.plan(batch)
        for stage, kv in zip(self.stages, entries, strict=True):
            stage.attention.store_window(kv, batch, plan)

    def draft(
        self,
        token_ids: Tensor,
        rows: Tensor,
        positions: Tensor,
        state: Mapping[str, Tensor],
        *,
        count: int,
        choose: Callable[..., Tensor],
    ) -> tuple[Tensor, Tensor]:
        hidden = self._run_blocks(token_ids, rows, positions, state)[:, :count]
        if len(rows) <= (size := MAX_LOGIT_ROWS // count):
            return self._read_out(token_ids, hidden, choose)
        parts = [slice(first, first + size) for first in range(0, len(rows), size)]
        found = [self._read_out(token_ids[p], hidden[p], partial(choose, part=p)) for p in parts]
        drafts, confidences = map(torch.cat, zip(*found, strict=True))
        return drafts, confidences

    def _read_out(
        self, token_ids: Tensor, blocks: Tensor, choose: Callable[[int, Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """From [S, count, d] to the drafts and their confidences."""
        count, hidden = blocks.shape[1], blocks.flatten(0, 1)
        logits = self.head(self.norm(hidden)).unflatten(0, (-1, count))

        # The block saw no draft. The Markov head lets each depend on the token before it.
        chosen, previous = [token_ids], []
        for slot in range(count):
            previous.append(self.markov_embedding(chosen[-1]))
            chosen.append(choose(slot, logits[:, slot] + self.markov_head(previous[-1])))
        evidence = torch.cat([hidden, torch.stack(previous, dim=1).flatten(0, 1)], dim=1)
        return torch.stack(chosen[1:], dim=1), self.confidence_head(evidence).view(-1, count)

    def cost(self, work: Work, rows: int) -> Cost:
        """The stages count the matrices of `context_kv`, which are theirs."""
        blocks, drafts = replace(work, tokens=self.block_size), work.sequences * work.drafts
        stages = [stage.cost(blocks, work.sequences * self.block_size) for stage in self.stages]
        heads = [head.cost(work, drafts) for head in (self.head, self.markov_head)]
        ends = self.context.cost(work, rows) + self.confidence_head.cost(work, drafts)
        return sum(stages + heads, ends)

    def _run_blocks(
        self, token_ids: Tensor, rows: Tensor, starts: Tensor, state: Mapping[str, Tensor]
    ) -> Tensor:
        """Return [S, block, d]. All a block's tokens see each other, so none can be left out."""
        noise = self.text.dspark_noise_token_id
        blocks = pad(token_ids[:, None], (0, self.block_size - 1), value=noise)
        streams = Streams(self.embedding(blocks.flatten()), self.text.hc_mult)
        for stage in self.stages:
            stage.forward_blocks(streams, rows, starts, state)
        return streams.collapse(self.stages[-1].to_experts).view(*blocks.shape, -1)
