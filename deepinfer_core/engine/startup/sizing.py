"""Works out how much the engine can hold at once."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from deepinfer_core.api import (
    BuildContext,
    Drafter,
    DraftPolicy,
    Model,
    Platform,
    SamplingNeeds,
    SamplingParams,
    Settings,
    SettingsError,
    StartupError,
)
from deepinfer_core.engine.model_runner import ModelRunner
from deepinfer_core.engine.scheduler import Capacity, Scheduler
from deepinfer_core.engine.sequence import Sampling, Sequence

SNAPSHOTS_PER_SEQUENCE = 2
MIN_SNAPSHOTS = 16
# Where the cache shares memory with everything else, its default takes no more than this of it.
SHARED_MEMORY_FRACTION = 0.5
# The measured steps have short contexts. At long ones a backend may take this much more, to score
# each token against earlier positions.
CONTEXT_SCRATCH_BYTES = 512 << 20


def context_limit(settings: Settings, max_positions: int) -> int:
    if (settings.max_model_len or 0) > max_positions:
        raise SettingsError(
            f"max_model_len is {settings.max_model_len:,}, "
            f"but the model has only {max_positions:,} positions"
        )
    return settings.max_model_len or max_positions


def size_engine(
    context: BuildContext,
    model: Model,
    drafter: Drafter | None,
    make_runner: Callable[[Capacity], ModelRunner],
) -> Capacity:
    """Fill in the limits that the user left open. A default yields to any value that was given."""
    settings, platform, max_model_len = context.settings, context.platform, context.max_model_len
    seqs = settings.max_num_seqs or platform.default_max_num_seqs
    tokens = settings.max_num_batched_tokens or max(platform.default_max_num_batched_tokens, seqs)
    capacity = Capacity(min(seqs, tokens), tokens, max_model_len, model.page_size, num_pages=0)
    capacity = replace(capacity, bounded_replay=model.bounded_replay)
    if drafter:
        capacity = replace(capacity, max_drafts=drafter.max_drafts, lookahead=drafter.lookahead)
    if settings.enable_prefix_caching and not all(spec.paged for spec in model.state.values()):
        snapshots = max(SNAPSHOTS_PER_SEQUENCE * capacity.max_num_seqs, MIN_SNAPSHOTS)
        capacity = replace(capacity, num_snapshots=snapshots)

    page_bytes = max(_state_bytes(model, paged=True), 1)
    fixed_bytes = _state_bytes(model, paged=False) * capacity.snapshot_slots.stop
    fixed_bytes += 4 * capacity.num_rows * max_model_len  # The history.

    useful = capacity.max_num_seqs * capacity.pages_for(max_model_len)
    required = capacity.pages_for(settings.kv_cache_tokens or settings.max_model_len or 1)
    if default := platform.default_kv_cache_tokens:
        wanted, room = required, float(platform.memory().free)
        if not settings.kv_cache_tokens:
            wanted = max(min(capacity.pages_for(default), useful), required)
            room *= SHARED_MEMORY_FRACTION
    elif settings.kv_cache_tokens:
        scratch = _scratch_bytes(platform, _within(capacity, required), make_runner)
        wanted, room = required, platform.memory().free - scratch
    else:
        scratch, memory = _scratch_bytes(platform, capacity, make_runner), platform.memory()
        wanted, room = useful, memory.free - scratch
        room -= (1 - settings.gpu_memory_utilization) * memory.total

    pages = min(wanted, max(0, int(room - fixed_bytes) // page_bytes - 1))
    if pages < required:
        by_utilization = not (settings.kv_cache_tokens or default)
        raise StartupError(
            f"a cache of {required * model.page_size:,} tokens needs "
            f"{(required * page_bytes + fixed_bytes) / 1e9:.2f} GB, and beside the weights"
            f"{'' if default else ' and a step'} there is room for {pages * model.page_size:,} "
            "tokens; lower kv_cache_tokens, max_model_len or max_num_seqs"
            f"{', or raise gpu_memory_utilization' if by_utilization else ''}"
        )
    capacity = replace(capacity, num_pages=pages)
    return replace(capacity, max_model_len=settings.max_model_len or capacity.max_length)


def _state_bytes(model: Model, *, paged: bool) -> int:
    specs = [spec for spec in model.state.values() if spec.paged == paged]
    return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)


def _within(capacity: Capacity, pages: int) -> Capacity:
    """Return the limits that steps can reach with a cache of so many pages."""
    tokens = pages * capacity.page_size
    return replace(
        capacity,
        max_num_seqs=min(capacity.max_num_seqs, pages),
        max_num_batched_tokens=min(capacity.max_num_batched_tokens, tokens),
        max_model_len=min(capacity.max_model_len, tokens + 1),
    )


def _scratch_bytes(
    platform: Platform, capacity: Capacity, make_runner: Callable[[Capacity], ModelRunner]
) -> int:
    """Return the memory to keep free for the steps."""
    tokens = capacity.max_num_batched_tokens
    try:
        measured = _largest_step(platform, capacity, make_runner)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"beside the weights there is no room for a step of {tokens:,} tokens and "
            f"{capacity.max_num_seqs:,} sequences; lower max_num_batched_tokens or max_num_seqs"
        ) from None
    scores = min(4 * tokens * capacity.max_model_len, CONTEXT_SCRATCH_BYTES)
    # Twice: graphs keep their scratch memory apart from that of the steps that run directly.
    return 2 * (measured + scores)


def _largest_step(
    platform: Platform, capacity: Capacity, make_runner: Callable[[Capacity], ModelRunner]
) -> int:
    """Measure the scratch memory of real steps with all the tokens and sequences they may have."""
    seqs = capacity.max_num_seqs
    # A drafter adds a second step, in which every sequence has room for all its drafts.
    output = 3 + capacity.lookahead if capacity.max_drafts else 1
    length = max(1, min(capacity.max_num_batched_tokens // seqs, capacity.max_model_len - output))
    total = min(length + output, capacity.max_model_len)
    trial = replace(
        capacity,
        max_model_len=total,
        num_pages=seqs * capacity.pages_for(total - 1),
        num_snapshots=0,
    )
    scheduler, runner = Scheduler(trial, prefix_caching=False), make_runner(trial)
    sampling = Sampling(SamplingParams(), 0, frozenset(), SamplingNeeds(noise=True))
    for _ in range(seqs):
        scheduler.add(Sequence([0] * length, length, total, sampling))
    if runner.speculator:
        runner.speculator.policy = DraftPolicy()

    def steps() -> None:
        for _ in range(2):
            if launched := runner.forward(scheduler.schedule()):
                runner.sample(launched, None).wait()

    peak = platform.peak_memory(steps)
    runner.close()
    return peak
