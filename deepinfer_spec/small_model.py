"""Drafts by running a smaller model with the same tokenizer, one token after another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from deepinfer_core.api import Batch, DrafterContext, Drafting, Hidden, StartupError
from deepinfer_spec.drafter import ConfidentDrafter, log_odds

PREFIX = "draft."


class SmallModelDrafter(ConfidentDrafter):
    """Its cache lives in the same pages as the model's, so prefix hits bring both."""

    def __init__(
        self,
        context: DrafterContext,
        max_drafts: int,
        scheduled: bool,
        name: str,
        vocab_size: int,
        target_vocab_size: int,
    ) -> None:
        super().__init__(context, max_drafts, scheduled)
        self._model = context.load_model(name)
        if self._model.page_size != context.model.page_size:
            raise StartupError(f"{name} cannot draft for this model: their pages differ in size")
        self.state = {PREFIX + name: spec for name, spec in self._model.state.items()}
        self.capturable = self._model.capturable
        self.captures_prompts = self._model.captures_prompts
        self._sampler = context.build.backends.sampler
        self._vocab_size, self._target_vocab_size = vocab_size, target_vocab_size

    def device_tensors(self) -> Sequence[Tensor]:
        return self._model.device_tensors()

    def observe(self, batch: Batch, hidden: Hidden) -> None:
        self._run(replace(batch, media_tokens=None, media_vectors=None))

    def guess(self, drafting: Drafting) -> tuple[Tensor, Tensor]:
        token_ids, confidences = [], []
        for slot in range(self.max_drafts):
            logits = self._model.logits(self._run(drafting.batch(slot, 1)).final)
            if difference := self._target_vocab_size - self._vocab_size:
                logits = pad(logits, (0, difference), value=-torch.inf)
            token_ids.append(drafting.choose(slot, logits))
            confidences.append(log_odds(self._sampler, logits, token_ids[-1]))
        return torch.stack(token_ids, dim=1), torch.stack(confidences, dim=1)

    def _run(self, batch: Batch) -> Hidden:
        state = {name: batch.state[PREFIX + name] for name in self._model.state}
        token_ids = batch.token_ids.clamp(0, self._vocab_size - 1)
        return self._model.forward(replace(batch, token_ids=token_ids, state=state))
