"""Plans and launches `attention.cu`. `attention.cuh` explains tiles, segments and items."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from deepinfer_core.api import Batch, DenseAttentionSpec
from deepinfer_nvidia.csrc.driver import Argument, Module, pack, tensor_map
from deepinfer_nvidia.kernels.launch import cdiv, multiprocessors

PAGE = 64
# A tile is split into its segments if one key head of it is over this share of a launch's work.
SPLIT_SHARE = 96
RECORD_INTEGERS = 8
NARROW, WIDE = 1, 2
"""The groups of warps in a team. Decodes are bound by memory, and prompts by the tensor cores."""
ANY_LENGTH = 2**31 - 1
RING_BYTES = 192 * 1024


class Queue(NamedTuple):
    """The items of one launch, and the memory in which split ones meet."""

    groups: int
    head: Tensor
    items: Tensor
    arrivals: Tensor
    partials: Tensor


class Work(NamedTuple):
    batch: Batch
    queues: list[Queue]


def fits(spec: DenseAttentionSpec, dtype: torch.dtype) -> bool:
    group = spec.num_heads // spec.num_kv_heads
    plain = not (spec.window or spec.sinks or spec.softcap) and spec.scale > 0
    return plain and dtype == torch.bfloat16 and spec.head_dim in (64, 128) and group <= 64


def count_segments(length: int) -> int:
    """The host's twin of `segment_of`."""
    last = cdiv(length, PAGE) - 1
    shift = max(last.bit_length() - 3, 2)
    return 4 * (shift - 2) + (last >> shift) + 1


@cache
def planner() -> Module:
    return Module("attention_plan.cu", {"SPLIT_SHARE": SPLIT_SHARE})


@cache
def module(groups: int, head_dim: int, kv_heads: int, group: int) -> Module:
    constants = {"GROUPS": groups, "HEAD_DIM": head_dim, "KV_HEADS": kv_heads, "GROUP": group}
    return Module("attention.cu", constants, [PAGE, head_dim])


def plan(batch: Batch, spec: DenseAttentionSpec) -> Work:
    sequences = len(batch.rows)
    common = batch.page_table.new_empty(sequences)
    planner().launch(
        "count_common_pages",
        *(_sequences(batch), pack("P", common), pack("i", sequences)),
        blocks=cdiv(sequences, 4),
        threads=128,
    )
    short = 64 * spec.num_kv_heads // spec.num_heads
    if not (batch.chunks or batch.unlisted_prompts):
        ranges = [(NARROW, 1, ANY_LENGTH)]
    elif not batch.num_decodes and all(chunk.length > short for chunk in batch.chunks):
        ranges = [(WIDE, 1, ANY_LENGTH)]
    else:
        ranges = [(NARROW, 1, short), (WIDE, short + 1, ANY_LENGTH)]
    return Work(batch, [_fill_queue(batch, spec, common, *each) for each in ranges])


def attend(queries: Tensor, cache: Tensor, work: Work, scale: float) -> Tensor:
    (tokens, heads, head_dim), kv_heads = queries.shape, cache.shape[2]
    group, out = heads // kv_heads, torch.empty_like(queries)
    # Slot s of outer index r is the cache's row r + s - PAGE. A box that starts at slot PAGE - n
    # thus has n rows, and then runs past the edge.
    rows, start = cache.numel() // head_dim + 1, cache.data_ptr() - 2 * PAGE * head_dim
    pages = tensor_map(start, (head_dim, PAGE, rows), (head_dim, head_dim), (64, PAGE, 1))
    for queue in work.queues:
        sizes, box = (head_dim, heads, tokens), (64, group, 64 * queue.groups // group)
        most, processors = len(queue.items) * kv_heads, multiprocessors(queries.device)
        # With so few items that each has a multiprocessor, one team with a long ring is quicker.
        teams = 2 if queue.groups == NARROW and most > processors else 1
        stages = RING_BYTES // (teams * 4 * PAGE * head_dim)
        pointers = *_sequence_fields(work.batch), *queue[1:], out
        module(queue.groups, head_dim, kv_heads, group).launch(
            "hopper_attention",
            tensor_map(queries.data_ptr(), sizes, (head_dim, heads * head_dim), box),
            pages,
            pack("4Pq5Pf2i", *pointers, scale * math.log2(math.e), teams, stages),
            blocks=min(most, processors),
            threads=384,
            shared_bytes=teams * 1024 + RING_BYTES,
        )
    return out


def _fill_queue(
    batch: Batch, spec: DenseAttentionSpec, common: Tensor, groups: int, fewest: int, most: int
) -> Queue:
    kv_heads, group, lines = spec.num_kv_heads, spec.num_heads // spec.num_kv_heads, 64 * groups
    sequences, tile_tokens = len(batch.rows), lines // group
    max_tiles = sequences + (len(batch.positions) - 1) // tile_tokens
    slots = min((SPLIT_SHARE - 1) // kv_heads, max_tiles) * count_segments(batch.max_seq_len)
    tiles = common.new_empty(max_tiles, RECORD_INTEGERS)
    queue = Queue(
        groups,
        head=common.new_empty(4),
        items=common.new_empty(max_tiles + slots, RECORD_INTEGERS),
        arrivals=common.new_empty(slots, kv_heads),
        partials=common.new_empty(slots, kv_heads, lines, spec.head_dim + 4, dtype=torch.float32),
    )
    tensors = common, tiles, queue.head, queue.items, queue.arrivals
    sizes = sequences, group, kv_heads, slots, tile_tokens, fewest, most
    teams = 2 // groups * multiprocessors(common.device)
    arguments = _sequences(batch), pack("5P8i", *tensors, *sizes, teams)
    planner().launch("plan_attention", *arguments, blocks=1, threads=1024)
    return queue


def _sequence_fields(batch: Batch) -> tuple[Tensor | int, ...]:
    table = batch.page_table
    return batch.query_starts, batch.seq_lens, batch.rows, table, table.stride(0)


def _sequences(batch: Batch) -> Argument:
    return pack("4Pq", *_sequence_fields(batch))
