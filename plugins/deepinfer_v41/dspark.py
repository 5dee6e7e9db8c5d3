"""DSpark: a few more layers that guess a block of tokens from the model's last hidden states."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from deepinfer_core.api import Batch, DraftStages, Model, SparseAttention
from deepinfer_v41.layer import Layer, first_streams
from deepinfer_v41.loader import Loader
from deepinfer_v41.rope import RotaryTables


class DSpark(DraftStages):
    def __init__(
        self, load: Loader, target: Model, backend: SparseAttention, tables: RotaryTables
    ) -> None:
        self.text = text = load.config.text
        self.target = target
        self.backend = backend
        self.ops = load.context.backends.layer_ops
        self.block_size = text.dspark_block_size
        self.taps = text.dspark_target_layer_ids

        stages = range(text.num_nextn_predict_layers)
        self.stages = [Layer(load, text.num_hidden_layers + i, backend, tables) for i in stages]
        self.state = {stage.attention.window_name: backend.window for stage in self.stages}
        self.context = load.quantized("mtp.0.main_proj")
        self.context_gain = load.tensor("mtp.0.main_norm.weight")
        self.context_kv = load.quantized(*(f"mtp.{i}.attn.wkv" for i in stages))

        last = load.under(f"mtp.{stages[-1]}.")
        self.final_gain = last.tensor("norm.weight")
        self.markov_embedding = last.tensor("markov_head.embed.weight")
        self.markov_head = last.plain("markov_head.head", float32=True)
        self.confidence_head = last.plain("confidence_head.proj", float32=True)

    def observe(self, taps: tuple[Tensor, ...], batch: Batch) -> None:
        if not len(batch.positions):
            return
        context = self._norm(self.context(torch.cat(taps, dim=1)), self.context_gain)
        entries = self.context_kv(context).chunk(len(self.stages), dim=1)
        plan = self.backend.plan(batch)
        for stage, kv in zip(self.stages, entries, strict=True):
            window = batch.state[stage.attention.window_name]
            self.backend.store_window(kv, stage.attention.constants, window, plan)

    def draft(
        self,
        token_ids: Tensor,
        rows: Tensor,
        positions: Tensor,
        state: Mapping[str, Tensor],
        *,
        count: int,
        choose: Callable[[int, Tensor], Tensor],
    ) -> tuple[Tensor, Tensor]:
        hidden = self._run_block(token_ids, rows, positions, state)[:, :count].flatten(0, 1)
        logits = self.target.logits(self._norm(hidden, self.final_gain)).unflatten(0, (-1, count))

        # The block saw no draft. The Markov head lets each depend on the token before it.
        chosen, previous = [token_ids], []
        for slot in range(count):
            previous.append(self.markov_embedding.index_select(0, chosen[-1]))
            chosen.append(choose(slot, logits[:, slot] + self.markov_head(previous[-1])))
        evidence = torch.cat([hidden, torch.stack(previous, dim=1).flatten(0, 1)], dim=1)
        return torch.stack(chosen[1:], dim=1), self.confidence_head(evidence).view(-1, count)

    def _run_block(
        self, token_ids: Tensor, rows: Tensor, starts: Tensor, state: Mapping[str, Tensor]
    ) -> Tensor:
        """Return [S, block, d]. All its tokens see each other, so none can be left out."""
        noise = self.text.dspark_noise_token_id
        block = pad(token_ids[:, None], (0, self.block_size - 1), value=noise)
        streams, pre = first_streams(self.target.embed(block.flatten()), self.text.hc_mult)
        x, residual = self.stages[0].to_attention.enter(streams, pre)
        for stage, following in zip(self.stages, [*self.stages[1:], None], strict=True):
            attended = stage.attention.block(x, rows, starts, state)
            output, residual = stage.feed_forward(attended, residual)
            if following:
                x, residual = following.to_attention.cross(output, residual)
        streams = self.stages[-1].to_experts.leave(output, residual)
        return self.ops.collapse(streams, residual.pre).view(*block.shape, -1)

    def _norm(self, x: Tensor, gain: Tensor) -> Tensor:
        return self.ops.rms_norm(x, gain, self.text.rms_norm_eps)
