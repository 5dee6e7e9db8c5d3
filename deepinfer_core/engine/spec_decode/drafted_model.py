"""Builds a drafter, and joins it to the model so that the engine sees the two as one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from deepinfer_core.api import (
    Batch,
    BuildContext,
    Drafter,
    DrafterContext,
    DrafterSpec,
    Hidden,
    Media,
    Model,
    PromptChunk,
    StartupError,
    TensorSpec,
    Weights,
)
from deepinfer_core.engine.startup.selection import Selection
from deepinfer_core.loader.checkpoint import Checkpoint


class DraftedModel(Model):
    """The drafter's state is allocated and shared as the model's is, and it sees every step."""

    def __init__(self, model: Model, drafter: Drafter) -> None:
        if clashes := sorted(model.state.keys() & drafter.state.keys()):
            raise StartupError(f"the drafter and the model both name their state {clashes[0]!r}")
        self._model, self._drafter = model, drafter
        self.page_size = model.page_size
        self.bounded_replay = model.bounded_replay
        self.capturable = model.capturable
        self.captures_prompts = model.captures_prompts and drafter.captures_prompts
        self.state = {**model.state, **drafter.state}

    def forward(self, batch: Batch, *, taps: Sequence[int] = ()) -> Hidden:
        assert not taps
        hidden = self._model.forward(batch, taps=self._drafter.taps)
        self._drafter.observe(batch, hidden)
        return Hidden(hidden.final)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._model.embed(token_ids)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._model.logits(hidden)

    def encode_media(self, media: Media) -> Tensor:
        return self._model.encode_media(media)

    def splittable(self, chunk: PromptChunk) -> int:
        return self._model.splittable(chunk)


def build_drafter(
    spec: DrafterSpec,
    model: Model,
    context: BuildContext,
    selection: Selection,
    features: frozenset[str],
) -> Drafter:
    def open_weights(checkpoint: Checkpoint, specs: Mapping[str, TensorSpec]) -> Weights:
        dummy = context.settings.load_format == "dummy"
        return checkpoint.weights(
            specs, platform=context.platform, dtype=context.dtype, dummy=dummy
        )

    def load_weights(name: str, specs: Mapping[str, TensorSpec]) -> Weights:
        return open_weights(selection.draft_checkpoint(name), specs)

    def load_model(name: str) -> Model:
        checkpoint = selection.draft_checkpoint(name)
        architecture = selection.architecture(checkpoint.config)
        if further := sorted(architecture.features - features):
            raise StartupError(
                f"{name} needs {further[0]}, and the backends were chosen for a model that does not"
            )
        weights = open_weights(checkpoint, architecture.tensors())
        return architecture.build(replace(context, weights=weights, folder=checkpoint.folder))

    drafter = spec.build(DrafterContext(model, context, load_model, load_weights))
    assert 0 < drafter.max_drafts <= min(spec.max_drafts, drafter.lookahead)
    return drafter
