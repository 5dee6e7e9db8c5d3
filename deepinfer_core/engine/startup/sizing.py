"""Works out how much the engine can hold at once."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from deepinfer_core.api import BuildContext, Drafter, Model, Settings, SettingsError, StartupError
from deepinfer_core.engine.capacity import Capacity
from deepinfer_core.engine.device import graphs, sampling_table
from deepinfer_core.engine.device.coordinator import Coordinator
from deepinfer_core.engine.model_runner import ModelRunner
from deepinfer_core.engine.startup.large_steps import LargeSteps
from deepinfer_core.engine.startup.profile_run import step_bytes
from deepinfer_core.engine.startup.window_layout import lay_out_windows

SNAPSHOTS_PER_SEQUENCE = 2
MIN_SNAPSHOTS = 16
# Where the cache shares memory with everything else, its default takes no more than this of it.
SHARED_MEMORY_FRACTION = 0.5
# By default so many sequences run that what each holds from the start takes at most this share of
# the free memory, and that the cache has this many tokens for each. More would preempt each other.
FIXED_SHARE = 0.2
TOKENS_PER_SEQUENCE = 256
MIN_DEFAULT_SEQUENCES = 64
# Recurrent state is as large as the KV cache of thousands of tokens, and so takes most of the room.
RECURRENT_SHARE = 3 / 4
SEQUENCES_PER_RECURRENT_SNAPSHOT = 8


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
    coordinator: Coordinator,
    make_runner: Callable[[Capacity], ModelRunner],
    experts_stream: bool,
) -> tuple[Capacity, int]:
    """Fill in the limits that the user left open, and return them with a graph's scratch bytes."""
    settings, platform = context.settings, context.platform
    capacity = _step_limits(context, model, drafter, coordinator)
    windows, tables = capacity.windows, capacity.num_tables
    page_bytes = windows.page_bytes if windows else max(_state_bytes(model, paged=True), 1)
    required_for = partial(_required_pages, settings)
    required, useful = required_for(capacity), _useful_pages(capacity)
    if default := platform.default_kv_cache_tokens:
        wanted, room, scratch = required, float(platform.memory().free), 0
        if not settings.kv_cache_tokens:
            wanted = max(min(tables * capacity.pages_for(default), useful), required)
            room *= SHARED_MEMORY_FRACTION
    else:

        def measure(limits: Capacity) -> int:
            reachable = _within(limits, required) if settings.kv_cache_tokens else limits
            return step_bytes(platform, reachable, make_runner)

        scratch, memory = measure(capacity), platform.memory()
        # Twice: graphs keep their scratch memory apart from that of the steps that run eagerly.
        wanted, room = required, memory.free - 2 * scratch - graphs.spare_bytes(platform)
        if not settings.kv_cache_tokens:
            wanted, room = useful, room - (1 - settings.gpu_memory_utilization) * memory.total
        if experts_stream:
            room, fixed = room + 2 * scratch, partial(_fixed_bytes, model)
            steps = LargeSteps(settings, coordinator, required_for, page_bytes, fixed, measure)
            capacity, eager, scratch = steps.grow(capacity, scratch, room)
            room -= eager + scratch
            required = required_for(capacity)  # With windows, a larger step holds more pages.
            wanted = required if settings.kv_cache_tokens else _useful_pages(capacity)

    if _is_recurrent(model) and not settings.max_num_seqs:
        # Only now is it known what a step leaves.
        left = max(0, room - required * page_bytes) * (FIXED_SHARE if default else RECURRENT_SHARE)
        seqs = -coordinator.most(-_recurrent_sequences(model, left, capacity.max_num_seqs))[0]
        capacity = _with_snapshots(replace(capacity, max_num_seqs=seqs), model, settings)
    fixed_bytes = _fixed_bytes(model, capacity)

    if required > (addressable := _addressable_pages(model)):
        raise StartupError(
            f"the attention backend can address a cache of {addressable * model.page_size:,} "
            "tokens at most; lower kv_cache_tokens or max_model_len"
        )
    pages = min(wanted, addressable, max(0, int(room - fixed_bytes) // page_bytes - 1))
    if pages < required:
        by_utilization = not (settings.kv_cache_tokens or default)
        raise StartupError(
            f"a cache of {required // tables * model.page_size:,} tokens needs "
            f"{(required * page_bytes + fixed_bytes) / 1e9:.2f} GB, and beside the weights"
            f"{'' if default else ' and a step'} there is room for "
            f"{pages // tables * model.page_size:,} tokens; lower kv_cache_tokens, max_model_len"
            " or max_num_seqs"
            f"{', or raise gpu_memory_utilization' if by_utilization else ''}"
            f"{', or lower resident_experts_gb' if experts_stream else ''}"
        )
    capacity = replace(capacity, num_pages=pages)
    return replace(capacity, max_model_len=settings.max_model_len or capacity.max_length), scratch


def default_max_num_seqs(model: Model, max_model_len: int, free_bytes: int, most: int) -> int:
    """Halve the platform's `most` until the sequences fit the memory that the weights have left."""
    if _is_recurrent(model):
        return _recurrent_sequences(model, free_bytes * RECURRENT_SHARE, most)
    fixed = _state_bytes(model, paged=False) * (1 + SNAPSHOTS_PER_SEQUENCE)
    fixed += _row_bytes(model, max_model_len)
    paged = _state_bytes(model, paged=True) * min(TOKENS_PER_SEQUENCE, max_model_len)
    each = max(fixed / FIXED_SHARE, fixed + paged / model.page_size)
    while most > MIN_DEFAULT_SEQUENCES and most * each > free_bytes:
        most //= 2
    return most


def _step_limits(
    context: BuildContext, model: Model, drafter: Drafter | None, coordinator: Coordinator
) -> Capacity:
    """Return all limits but the cache's. A default yields to any value that was given."""
    settings, platform, max_model_len = context.settings, context.platform, context.max_model_len
    if not (seqs := settings.max_num_seqs):
        free, most = platform.memory().free, platform.default_max_num_seqs
        # Ranks that share a graph need rows for the same number.
        seqs = -coordinator.most(-default_max_num_seqs(model, max_model_len, free, most))[0]
    tokens = settings.max_num_batched_tokens or max(platform.default_max_num_batched_tokens, seqs)
    capacity = Capacity(min(seqs, tokens), tokens, max_model_len, model.page_size, num_pages=0)
    # Ranks share only large chunks of a prompt.
    paces = not settings.max_num_batched_tokens and settings.context_parallel_size == 1
    capacity = replace(capacity, bounded_replay=model.bounded_replay, paces_streams=paces)
    if settings.context_parallel_size == 1:  # Its ranks pass a prompt's pages on by one table.
        capacity = replace(capacity, windows=lay_out_windows(model.state))
    if drafter:
        capacity = replace(capacity, max_drafts=drafter.max_drafts, lookahead=drafter.lookahead)
    return _with_snapshots(capacity, model, settings)


def _required_pages(settings: Settings, capacity: Capacity) -> int:
    if settings.kv_cache_tokens:
        return capacity.num_tables * capacity.pages_for(settings.kv_cache_tokens)
    return capacity.most_pages_held(settings.max_model_len or 1)


def _useful_pages(capacity: Capacity) -> int:
    return capacity.max_num_seqs * capacity.most_pages_held(capacity.max_model_len)


def _with_snapshots(capacity: Capacity, model: Model, settings: Settings) -> Capacity:
    if not settings.enable_prefix_caching or all(spec.paged for spec in model.state.values()):
        return capacity
    return replace(capacity, num_snapshots=_snapshots(model, capacity.max_num_seqs))


def _snapshots(model: Model, seqs: int) -> int:
    if _is_recurrent(model):
        return max(seqs // SEQUENCES_PER_RECURRENT_SNAPSHOT, min(2 * seqs, MIN_SNAPSHOTS))
    return max(SNAPSHOTS_PER_SEQUENCE * seqs, MIN_SNAPSHOTS)


def _is_recurrent(model: Model) -> bool:
    return any(spec.recurrent for spec in model.state.values())


def _recurrent_sequences(model: Model, num_bytes: float, most: int) -> int:
    """Return how many sequences' state fits with its snapshots, as a size that graphs have."""
    items = num_bytes // _state_bytes(model, paged=False)
    sizes = (seqs for seqs in range(most, 0, -1) if seqs in (most, graphs.padded_size(seqs)))
    return next((seqs for seqs in sizes if 1 + seqs + _snapshots(model, seqs) <= items), 1)


def _fixed_bytes(model: Model, capacity: Capacity) -> int:
    state = _state_bytes(model, paged=False) * capacity.snapshot_slots.stop
    return state + _row_bytes(model, capacity.max_model_len) * capacity.num_rows


def _state_bytes(model: Model, *, paged: bool) -> int:
    specs = [spec for spec in model.state.values() if spec.paged == paged]
    return sum(spec.item_bytes for spec in specs)


def _addressable_pages(model: Model) -> int:
    """One page of each tensor belongs to padding."""
    specs = model.state.values()
    limits = (spec.max_values // math.prod(spec.shape) for spec in specs if spec.max_values)
    return min(limits, default=sys.maxsize) - 1


def _row_bytes(model: Model, max_model_len: int) -> int:
    """What the engine itself keeps for a sequence: its tokens, its pages and its biases."""
    return 4 * (max_model_len + max_model_len // model.page_size) + sampling_table.ROW_BYTES


def _within(capacity: Capacity, pages: int) -> Capacity:
    """Return the limits that steps can reach with a cache of so many pages."""
    tokens = pages // capacity.num_tables * capacity.page_size
    return replace(
        capacity,
        max_num_seqs=min(capacity.max_num_seqs, pages),
        max_num_batched_tokens=min(capacity.max_num_batched_tokens, tokens),
        max_model_len=min(capacity.max_model_len, tokens + 1),
    )
