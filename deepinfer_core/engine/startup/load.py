"""From settings to a running engine."""

from __future__ import annotations

import logging
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from deepinfer_core.api import (
    Backends,
    BuildContext,
    Drafter,
    DrafterSpec,
    Model,
    Platform,
    Settings,
    StartupError,
    Vocabulary,
)

try:
    import torch
except RuntimeError as error:  # It loads every device's extension, with or without the driver.
    cause = f"{error} ({error.__cause__})".replace("\n", " ")
    raise StartupError(f"PyTorch cannot be imported: {cause}") from error

from deepinfer_core.engine.constraints import Constraints
from deepinfer_core.engine.engine import LocalEngine
from deepinfer_core.engine.input_processor import InputProcessor
from deepinfer_core.engine.kv_transfer.identity import Identity, file_hashes
from deepinfer_core.engine.model_runner import ModelRunner
from deepinfer_core.engine.scheduler import Capacity
from deepinfer_core.engine.spec_decode.drafted_model import DraftedModel, build_drafter
from deepinfer_core.engine.startup.blueprint import Blueprint
from deepinfer_core.engine.startup.role import Role
from deepinfer_core.engine.startup.selection import (
    Selection,
    build_backends,
    build_if_offered,
    unproven,
)
from deepinfer_core.engine.startup.sizing import context_limit, size_engine
from deepinfer_core.registry import Choice, PluginStatus
from deepinfer_core.text import Encoder

logger = logging.getLogger("deepinfer")

# When the host learns of a token, the device may be two steps further.
STEPS_IN_FLIGHT = 2
ORDINARY_FEATURES = frozenset({"dense_attention", "experts"})
# It is made of the conformance kit, which stands above the engine. So it comes by name, as the
# built-in plugins do, and only if it is needed.
SELF_CHECK = "deepinfer_core.testing.self_check:SelfCheck"
BYTE_VOCABULARY = Vocabulary(256, lambda: [bytes([byte]) for byte in range(256)], frozenset())


def load_engine(settings: Settings, role: Role | None = None) -> LocalEngine:
    """Choose the parts, load the model, give the cache the memory that is left, and assemble."""
    selection, role = Selection(settings), role or Role()
    role.join(selection)
    _warn_of_unused_accelerator(selection)
    blueprint = Blueprint.choose(selection)
    _warn_of_missing_kernels(blueprint)
    platform, architecture = selection.platform, blueprint.architecture
    drafter_spec, check = build_if_offered(blueprint.drafter), _self_check(blueprint)

    with platform.activate(), torch.inference_mode():
        context = _build_context(blueprint, role, drafter_spec)
        if blueprint.cache_store.offer:  # A file that is replaced later can no longer be hashed.
            file_hashes(blueprint.checkpoint)
        with check.watching(context.backends):
            model, drafter = _build_model(blueprint, context, drafter_spec)
        graphs = blueprint.allows_graphs and model.capturable and role.allows_graphs
        coordinator = role.coordinator(model, context, blueprint.checkpoint.config, graphs=graphs)
        make_runner = partial(
            ModelRunner,
            model,
            context.backends.sampler,
            platform,
            vocab_size=architecture.vocab_size,
            graphs=graphs,
            drafter=drafter,
            coordinator=coordinator,
        )
        check.run()  # Any ranks have met, and the cache has not yet taken the memory.
        capacity, step_bytes = size_engine(context, model, drafter, coordinator, make_runner)
        runner = make_runner(capacity := role.settle(capacity))
        runner.graphs.reserve(step_bytes)

    inputs = _input_processor(blueprint, capacity)
    constraints = Constraints(build_if_offered(blueprint.constraint_engine), inputs.vocab_size)
    resolved = _resolve(blueprint, context.settings, capacity, graphs=graphs)
    _introduce(blueprint, resolved)
    identity, store = Identity(blueprint, context, model), build_if_offered(blueprint.cache_store)
    role.confirm(blueprint.checkpoint, identity.model)
    return LocalEngine(
        resolved, platform, architecture, inputs, runner, constraints, identity, store
    )


@dataclass(frozen=True)
class Survey:
    plugins: list[PluginStatus]
    choices: list[Choice]


def survey(settings: Settings, *, with_model: bool) -> Survey:
    """Say what `start_engine` would choose, without loading any weights."""
    selection = Selection(settings)
    if with_model:
        Blueprint.choose(selection)
    else:
        selection.constraint_engine(BYTE_VOCABULARY)
        selection.backend_choices(selection.target(ORDINARY_FEATURES))
        selection.cache_store()
    return Survey(selection.registry.plugins, selection.choices)


def identify(settings: Settings) -> tuple[Platform, list[PluginStatus]]:
    selection = Selection(settings)
    return selection.platform, selection.registry.plugins


class _Check:
    """What start-up asks of a self-check. This one has nothing to check."""

    def watching(self, backends: Backends) -> AbstractContextManager[None]:
        return nullcontext()

    def run(self) -> None:
        pass


def _self_check(blueprint: Blueprint) -> _Check:
    target, doubtful = blueprint.target, unproven(blueprint.backends)
    if not (target.settings.self_check and doubtful):
        return _Check()
    config, vocab_size = blueprint.checkpoint.config, blueprint.architecture.vocab_size
    check: _Check = resolve_name(SELF_CHECK)(doubtful, target, config, vocab_size)
    return check


def _build_context(blueprint: Blueprint, role: Role, drafter: DrafterSpec | None) -> BuildContext:
    target, architecture = blueprint.target, blueprint.architecture
    # A length that cannot work is refused before the weights are downloaded.
    max_model_len = context_limit(target.settings, architecture.max_positions)
    backends = role.adapt(build_backends(blueprint.backends), target.features)
    dummy = target.settings.load_format == "dummy"
    weights = blueprint.checkpoint.weights(
        architecture.tensors(),
        platform=target.platform,
        dtype=target.dtype,
        dummy=dummy,
        held=backends.dispatch.held,
        ignores=architecture.ignores,
    )
    implied = {} if dummy else architecture.implied_settings(blueprint.checkpoint.shard_hash)
    return BuildContext(
        settings=target.settings.model_copy(update=implied),
        platform=target.platform,
        dtype=target.dtype,
        backends=backends,
        weights=weights,
        folder=blueprint.checkpoint.folder,
        max_model_len=max_model_len,
        rollback=STEPS_IN_FLIGHT * (1 + (drafter.max_drafts if drafter else 0)),
    )


def _build_model(
    blueprint: Blueprint, context: BuildContext, spec: DrafterSpec | None
) -> tuple[Model, Drafter | None]:
    model = blueprint.architecture.build(context)
    if spec is None:
        return model, None
    drafter = build_drafter(spec, model, context, blueprint.selection, blueprint.target.features)
    return DraftedModel(model, drafter), drafter


def _input_processor(blueprint: Blueprint, capacity: Capacity) -> InputProcessor:
    encoder = Encoder(blueprint.tokenizer, blueprint.chat_format, capacity.max_model_len)
    vocab_size = blueprint.architecture.vocab_size
    return InputProcessor(encoder, blueprint.end_tokens, vocab_size, capacity)


def _resolve(
    blueprint: Blueprint, settings: Settings, capacity: Capacity, *, graphs: bool
) -> Settings:
    """Return the settings with every automatic value filled in."""
    return settings.model_copy(
        update={
            "accelerator": blueprint.selection.choices[0].chosen,
            "dtype": str(blueprint.target.dtype).removeprefix("torch."),
            "max_model_len": capacity.max_model_len,
            "max_num_seqs": capacity.max_num_seqs,
            "max_num_batched_tokens": capacity.max_num_batched_tokens,
            "kv_cache_tokens": capacity.num_pages * capacity.page_size,
            "enforce_eager": not graphs,
        }
    )


def _introduce(blueprint: Blueprint, resolved: Settings) -> None:
    logger.info(
        "%s on %s, in %s; cache of %s tokens; graphs %s; batch invariance %s; %s",
        resolved.model,
        blueprint.target.platform.description,
        resolved.dtype,
        f"{resolved.kv_cache_tokens:,}",
        "off" if resolved.enforce_eager else "on",
        "on" if resolved.batch_invariant else "off",
        ", ".join(f"{choice.kind}={choice.chosen}" for choice in blueprint.on_device),
    )


def _warn_of_unused_accelerator(selection: Selection) -> None:
    if selection.settings.accelerator != "auto" or selection.platform.device.type != "cpu":
        return
    # A CPU build of PyTorch does not see the card, but its driver shows.
    cards = (*Path("/dev").glob("nvidia[0-9]*"), *Path("/dev").glob("davinci[0-9]*"))
    if torch.accelerator.is_available() or cards:
        why = selection.choices[0].reasons
        logger.warning(
            "running on the CPU although this machine has a GPU (%s)",
            why or 'no plugin drives it; in a clone, pip install ".[nvidia]" or ".[ascend]"',
        )


def _warn_of_missing_kernels(blueprint: Blueprint) -> None:
    target = blueprint.target
    for choice in blueprint.backends:
        if left := [f"{feature} to {name}" for feature, name in choice.fallbacks.items()]:
            logger.warning("the %s backend leaves %s", choice.kind, ", ".join(left))
    if target.platform.device.type == "cpu":
        return
    for choice in blueprint.backends:
        if choice.chosen == "reference" and not getattr(target.settings.backends, choice.kind):
            logger.warning("the %s backend is the slow reference (%s)", choice.kind, choice.reasons)
