"""From settings to a running engine."""

from __future__ import annotations

import logging
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from deepinfer_core.api import (
    BuildContext,
    ConstraintEngine,
    Engine,
    Platform,
    Settings,
    StartupError,
    Target,
    Vocabulary,
)

try:
    import torch
except RuntimeError as error:  # It loads every device's extension, with or without the driver.
    cause = f"{error} ({error.__cause__})".replace("\n", " ")
    raise StartupError(f"PyTorch cannot be imported: {cause}") from error

from deepinfer_core.engine.constraints import Constraints
from deepinfer_core.engine.drafted_model import DraftedModel, build_drafter
from deepinfer_core.engine.engine import LocalEngine
from deepinfer_core.engine.identity import Identity
from deepinfer_core.engine.intake import Intake
from deepinfer_core.engine.ranks.member import Member
from deepinfer_core.engine.runner import Runner
from deepinfer_core.engine.selection import Selection, build, build_backends, unproven
from deepinfer_core.engine.sizing import context_limit, size_engine
from deepinfer_core.models.checkpoint import Checkpoint
from deepinfer_core.parallel.place import num_ranks
from deepinfer_core.registry import Choice, PluginStatus
from deepinfer_core.text import Tokenizer, load_chat_format

logger = logging.getLogger("deepinfer")

# When the host learns of a token, the device may be two steps further.
STEPS_IN_FLIGHT = 2
SHAPES_STATE = ("platform", "model", "attention", "gemm", "dispatch", "layer_ops", "drafter")
ORDINARY_FEATURES = frozenset({"dense_attention", "experts"})
# It is made of the conformance kit, which stands above the engine. So it comes by name, as the
# built-in plugins do, and only if it is needed.
SELF_CHECK = "deepinfer_core.testing.self_check:SelfCheck"
BYTE_VOCABULARY = Vocabulary(256, lambda: [bytes([byte]) for byte in range(256)], frozenset())


def start_engine(settings: Settings) -> Engine:
    if num_ranks(settings) == 1:
        return load_engine(settings)
    from deepinfer_core.engine.ranks.start import start_ranks  # It calls `load_engine` on each.

    return start_ranks(settings)


def load_engine(settings: Settings, member: Member | None = None) -> LocalEngine:
    selection = Selection(settings)
    if member:
        member.join(selection)
    platform = selection.platform
    _warn_of_unused_accelerator(selection)
    checkpoint = Checkpoint.open(settings.model)
    architecture = selection.architecture(checkpoint.config)
    vocab_size = architecture.vocab_size
    max_model_len = context_limit(settings, architecture.max_positions)
    target = selection.target(architecture.features, architecture.native_dtype)
    choices = selection.backend_choices(target)
    _warn_of_missing_kernels(target, choices)
    drafting = selection.drafter(architecture, checkpoint.config)
    drafter_spec = build(drafting) if drafting.offer else None
    used = [*choices, drafting] if drafter_spec else choices
    capturable = all(choice.offer and choice.offer.capturable for choice in used)
    graphs = platform.supports_graphs and capturable and not settings.enforce_eager

    check = None
    if settings.self_check and (doubtful := unproven(choices)):
        check = resolve_name(SELF_CHECK)(doubtful, target, checkpoint.config, vocab_size)

    storing = selection.cache_store()
    tokenizer = Tokenizer.load(checkpoint.folder)
    end_tokens = _end_tokens(checkpoint, tokenizer, vocab_size)
    with platform.activate(), torch.inference_mode():
        backends = build_backends(choices)
        if member:
            backends = member.adapt(backends, target.features)
        weights = checkpoint.weights(
            architecture.tensors(),
            platform=platform,
            dtype=target.dtype,
            dummy=settings.load_format == "dummy",
            held=backends.dispatch.held,
        )
        context = BuildContext(
            settings=settings,
            platform=platform,
            dtype=target.dtype,
            backends=backends,
            weights=weights,
            folder=checkpoint.folder,
            max_model_len=max_model_len,
            rollback=STEPS_IN_FLIGHT * (1 + (drafter_spec.max_drafts if drafter_spec else 0)),
        )
        with check.watching(backends) if check else nullcontext():
            model, drafter = architecture.build(context), None
            graphs = graphs and model.capturable and (not member or member.team.devices.direct)
            if drafter_spec:
                drafter = build_drafter(drafter_spec, model, context, selection, target.features)
                model = DraftedModel(model, drafter)
        make_runner = partial(
            member.runner(model, context, checkpoint.config, graphs=graphs) if member else Runner,
            model,
            backends.sampler,
            platform,
            vocab_size=vocab_size,
            graphs=graphs,
            drafter=drafter,
        )
        if check:  # The ranks have met, and the cache has not yet taken the memory.
            check.run()
        capacity = size_engine(settings, platform, model, drafter, max_model_len, make_runner)
        if member:
            capacity = member.settle(capacity)
        runner = make_runner(capacity)

    chat_format = architecture.chat_format(checkpoint.folder)
    if chat_format is None and tokenizer is not None:
        chat_format = load_chat_format(checkpoint.folder, tokenizer)
    constraint_engine = _constraint_engine(selection, tokenizer, vocab_size, end_tokens)
    resolved = settings.model_copy(
        update={
            "accelerator": selection.choices[0].chosen,
            "dtype": str(target.dtype).removeprefix("torch."),
            "max_model_len": capacity.max_model_len,
            "max_num_seqs": capacity.max_num_seqs,
            "max_num_batched_tokens": capacity.max_num_batched_tokens,
            "kv_cache_tokens": capacity.num_pages * capacity.page_size,
            "enforce_eager": not graphs,
        }
    )
    logger.info(
        "%s on %s, in %s; cache of %s tokens; graphs %s; %s",
        settings.model,
        platform.description,
        resolved.dtype,
        f"{resolved.kv_cache_tokens:,}",
        "on" if graphs else "off",
        ", ".join(f"{choice.kind}={choice.chosen}" for choice in used),
    )
    intake = Intake(tokenizer, chat_format, end_tokens, vocab_size, capacity)
    constraints = Constraints(constraint_engine, vocab_size)
    numerics = [choice for choice in selection.choices if choice.kind in SHAPES_STATE]
    identity = Identity(context, model, numerics, [checkpoint, *selection.draft_checkpoints])
    store = build(storing) if storing.offer else None
    return LocalEngine(
        resolved, platform, architecture, intake, runner, constraints, identity, store
    )


@dataclass(frozen=True)
class Survey:
    plugins: list[PluginStatus]
    choices: list[Choice]


def survey(settings: Settings, *, with_model: bool) -> Survey:
    """Say what `start_engine` would choose, without loading any weights."""
    selection = Selection(settings)
    if with_model:
        checkpoint = Checkpoint.open(settings.model)
        architecture = selection.architecture(checkpoint.config)
        selection.drafter(architecture, checkpoint.config)
        target = selection.target(architecture.features, architecture.native_dtype)
        if tokenizer := Tokenizer.load(checkpoint.folder):
            size = architecture.vocab_size
            end_tokens = _end_tokens(checkpoint, tokenizer, size)
            _constraint_choice(selection, tokenizer, size, end_tokens)
    else:
        target = selection.target(ORDINARY_FEATURES)
        selection.choose("constraint_engine", settings=settings, vocabulary=BYTE_VOCABULARY)
    selection.backend_choices(target)
    selection.cache_store()
    return Survey(selection.registry.plugins, selection.choices)


def identify(settings: Settings) -> tuple[Platform, list[PluginStatus]]:
    selection = Selection(settings)
    return selection.platform, selection.registry.plugins


def _end_tokens(
    checkpoint: Checkpoint, tokenizer: Tokenizer | None, vocab_size: int
) -> frozenset[int]:
    named = checkpoint.end_token_ids | {tokenizer.end_token_id if tokenizer else None}
    return frozenset(token for token in named if token is not None and 0 <= token < vocab_size)


def _constraint_engine(
    selection: Selection, tokenizer: Tokenizer | None, vocab_size: int, end_tokens: frozenset[int]
) -> ConstraintEngine | None:
    if tokenizer is None:
        return None
    choice = _constraint_choice(selection, tokenizer, vocab_size, end_tokens)
    return build(choice) if choice.offer else None


def _constraint_choice(
    selection: Selection, tokenizer: Tokenizer, vocab_size: int, end_tokens: frozenset[int]
) -> Choice:
    vocabulary = Vocabulary(vocab_size, partial(tokenizer.spellings, vocab_size), end_tokens)
    return selection.choose("constraint_engine", settings=selection.settings, vocabulary=vocabulary)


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


def _warn_of_missing_kernels(target: Target, choices: list[Choice]) -> None:
    if target.platform.device.type == "cpu":
        return
    for choice in choices:
        if choice.chosen == "reference" and not getattr(target.settings.backends, choice.kind):
            logger.warning("the %s backend is the slow reference (%s)", choice.kind, choice.reasons)
