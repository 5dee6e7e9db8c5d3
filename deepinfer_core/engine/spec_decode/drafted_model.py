"""Joins a drafter to the model, so that the engine sees the two as one."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from deepinfer_core.api import Batch, Drafter, Hidden, Media, Model, PromptChunk, StartupError


class DraftedModel(Model):
    """The drafter's state is allocated and shared as the model's is, and it sees every step."""

    def __init__(self, model: Model, drafter: Drafter) -> None:
        if clashes := sorted(model.state.keys() & drafter.state.keys()):
            raise StartupError(f"the drafter and the model both name their state {clashes[0]!r}")
        self.target, self._drafter = model, drafter
        self.page_size = model.page_size
        self.bounded_replay = model.bounded_replay
        self.reports_routing = model.reports_routing
        self.capturable = model.capturable and drafter.capturable
        self.captures_prompts = model.captures_prompts and drafter.captures_prompts
        self.state = {**model.state, **drafter.state}

    def forward(self, batch: Batch, *, taps: Sequence[int] = ()) -> Hidden:
        assert not taps
        hidden = self.target.forward(batch, taps=self._drafter.taps)
        self._drafter.observe(batch, hidden)
        return Hidden(hidden.final, routed_experts=hidden.routed_experts)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.target.embed(token_ids)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.target.logits(hidden)

    def encode_media(self, media: Media) -> Tensor:
        return self.target.encode_media(media)

    def splittable(self, chunk: PromptChunk) -> int:
        return self.target.splittable(chunk)
