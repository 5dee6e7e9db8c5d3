"""Builds the backends, and on them the model and any drafter, with their weights."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from deepinfer_core.api import (
    BuildContext,
    Drafter,
    DrafterContext,
    DrafterSpec,
    ExpertOffload,
    Hidden,
    Model,
    SettingsError,
    StartupError,
    Target,
    TensorSpec,
    Weights,
)
from deepinfer_core.engine.spec_decode.drafted_model import DraftedModel
from deepinfer_core.engine.startup.engine_spec import EngineSpec
from deepinfer_core.engine.startup.rank_setup import RankSetup
from deepinfer_core.engine.startup.resolver import Resolver, build_backends
from deepinfer_core.engine.startup.sizing import context_limit
from deepinfer_core.loader.checkpoint import Checkpoint
from deepinfer_core.loader.progress import loading_progress

# When the host learns of a token, the device may be two steps further.
STEPS_IN_FLIGHT = 2


def build_context(
    spec: EngineSpec, setup: RankSetup, drafter: DrafterSpec | None, offload: ExpertOffload
) -> BuildContext:
    target, architecture = spec.target, spec.architecture
    # A length that cannot work is refused before the weights are downloaded.
    max_model_len = context_limit(target.settings, architecture.max_positions)
    if streams := bool(offload.residency.streamed):
        _check_offload(offload, target)
    backends = build_backends(spec.backends)
    backends = replace(backends, dispatch=offload.wrap(backends.dispatch))
    backends = setup.wrap_backends(backends, target.features)
    dummy = target.settings.load_format == "dummy"
    weights = spec.checkpoint.weights(
        spec.tensors,
        platform=target.platform,
        dtype=target.dtype,
        dummy=dummy,
        held=(lambda _: ()) if streams else backends.dispatch.held,
        ignores=architecture.ignores,
    )
    implied = {} if dummy else architecture.implied_settings(spec.checkpoint.shard_hash)
    return BuildContext(
        settings=target.settings.model_copy(update=implied),
        platform=target.platform,
        dtype=target.dtype,
        backends=backends,
        weights=weights,
        folder=spec.checkpoint.folder,
        max_model_len=max_model_len,
        rollback=STEPS_IN_FLIGHT * (1 + (drafter.max_drafts if drafter else 0)),
    )


def build_model(
    spec: EngineSpec,
    context: BuildContext,
    drafter_spec: DrafterSpec | None,
    offload: ExpertOffload,
) -> tuple[Model, Drafter | None]:
    ranks, residency = spec.target.ranks, offload.residency
    read = 1 - residency.in_files / spec.footprint.experts if residency.in_files else 1
    share = read / (ranks.size if ranks else 1)
    with loading_progress(context.weights, spec.tensors, expert_share=share):
        model = spec.architecture.build(context)
    if residency.streamed:
        # A cycle would keep the weights until the next collection.
        enclosed = partial(_forward, offload, weakref.WeakMethod(model.forward))
        model.forward = enclosed  # type: ignore[method-assign]
        # A step with prompts then waits for the link, and a graph of it would only take memory.
        model.captures_prompts = False
    if drafter_spec is None:
        return model, None
    drafter = _build_drafter(drafter_spec, model, context, spec.resolver, spec.target.features)
    return DraftedModel(model, drafter), drafter


def _forward(
    offload: ExpertOffload,
    method: weakref.WeakMethod[Callable[..., Hidden]],
    *args: Any,
    **options: Any,
) -> Hidden:
    forward = method()
    assert forward
    with offload.forward_pass():
        return forward(*args, **options)


def _check_offload(offload: ExpertOffload, target: Target) -> None:
    if target.ranks and target.settings.eplb_interval:
        raise SettingsError(
            "eplb_interval and num_redundant_experts need every expert on a device, and"
            f" {offload.residency.streamed / 1e9:,.1f} GB of each rank's are not resident"
        )
    offload.check()


def _build_drafter(
    drafter_spec: DrafterSpec,
    model: Model,
    context: BuildContext,
    resolver: Resolver,
    features: frozenset[str],
) -> Drafter:
    def open_weights(checkpoint: Checkpoint, specs: Mapping[str, TensorSpec]) -> Weights:
        dummy = context.settings.load_format == "dummy"
        return checkpoint.weights(
            specs, platform=context.platform, dtype=context.dtype, dummy=dummy
        )

    def load_weights(name: str, specs: Mapping[str, TensorSpec]) -> Weights:
        return open_weights(resolver.draft_checkpoint(name), specs)

    def load_model(name: str) -> Model:
        checkpoint = resolver.draft_checkpoint(name)
        architecture = resolver.architecture(checkpoint, drafts=True)
        if further := sorted(architecture.features - features):
            raise StartupError(
                f"{name} needs {further[0]}, and the backends were chosen for a model that does not"
            )
        weights = open_weights(checkpoint, architecture.tensors())
        return architecture.build(replace(context, weights=weights, folder=checkpoint.folder))

    drafter = drafter_spec.build(DrafterContext(model, context, load_model, load_weights))
    assert 0 < drafter.max_drafts <= min(drafter_spec.max_drafts, drafter.lookahead)
    return drafter
