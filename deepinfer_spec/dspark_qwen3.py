"""DSpark for Qwen3: a few layers, in a checkpoint of their own, that guess a block in one pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from deepinfer_core.api import Batch, DrafterContext, Drafting, Hidden, StartupError
from deepinfer_spec.drafter import ConfidentDrafter, log_odds
from deepinfer_spec.dspark_qwen3_config import Config
from deepinfer_spec.dspark_qwen3_model import Qwen3DSpark


class Qwen3DSparkDrafter(ConfidentDrafter):
    captures_prompts = True

    def __init__(
        self, context: DrafterContext, max_drafts: int, scheduled: bool, name: str, config: Config
    ) -> None:
        super().__init__(context, max_drafts, scheduled)
        self._config, self._target = config, context.model
        self._sampler = context.build.backends.sampler
        self._model = model = Qwen3DSpark(config)
        model.load(replace(context.build, weights=context.load_weights(name, model.tensors())))
        attention = model.attention
        if model.folded.cache != attention.cache or attention.page_size != context.model.page_size:
            raise StartupError(f"the attention backend cannot lay out a cache for {name}")
        self.taps = tuple(layer + 1 for layer in config.target_layer_ids)
        self.state = model.states()

    @property
    def lookahead(self) -> int:
        return self._config.block_size

    def device_tensors(self) -> Sequence[Tensor]:
        return self._model.device_tensors()

    def observe(self, batch: Batch, hidden: Hidden) -> None:
        self._model.store_context(hidden.taps, batch)

    def guess(self, drafting: Drafting) -> tuple[Tensor, Tensor]:
        config, model, count = self._config, self._model, self.max_drafts
        hidden = self._run_block(drafting)[:, :count]
        block_logits = self._target.logits(hidden.flatten(0, 1)).unflatten(0, (-1, count))

        # The block saw no draft. The Markov head lets each depend on the token before it.
        chosen, confidences = [drafting.token_ids], []
        for slot in range(count):
            logits, evidence = block_logits[:, slot], hidden[:, slot]
            if config.markov_rank:
                previous = model.markov_embedding(chosen[-1])
                logits = logits + model.markov_head(previous)
                if config.confidence_head_with_markov:
                    evidence = torch.cat([evidence, previous], dim=1)
            chosen.append(drafting.choose(slot, logits))
            if config.enable_confidence_head:
                confidences.append(model.confidence_head(evidence))
            else:
                confidences.append(log_odds(self._sampler, logits, chosen[-1]))
        return torch.stack(chosen[1:], dim=1), torch.stack(confidences, dim=1)

    def _run_block(self, drafting: Drafting) -> Tensor:
        """Return [S, block, d], for each sequence's newest token and then mask tokens."""
        size = self._config.block_size
        batch, last_tokens = drafting.batch(0, size), drafting.batch(size - 1, 1)
        block = pad(drafting.token_ids[:, None], (0, size - 1), value=self._config.mask_token_id)
        hidden = self._model.forward(self._target.embed(block.flatten()), batch, last_tokens)
        return hidden.view(len(block), size, -1)
