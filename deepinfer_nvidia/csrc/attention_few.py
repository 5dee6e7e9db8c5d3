"""Launches `attention_few.cu`."""

from __future__ import annotations

from functools import cache

from torch import Tensor

from deepinfer_core.api import Batch, DenseAttentionSpec, Rotary
from deepinfer_nvidia.csrc import attention
from deepinfer_nvidia.csrc.attention import PAGE, Segments
from deepinfer_nvidia.csrc.driver import Module, pack
from deepinfer_nvidia.csrc.rotary import flatten, gain_bytes, projections
from deepinfer_nvidia.kernels.launch import cdiv, multiprocessors, power_of_two

MAX_TOKENS, MAX_GROUP, MIN_BLOCKS, MAX_BLOCKS, SEGMENT_KEYS = 4, 8, 2, 8, 4 * PAGE
STAGING_BYTES, BARRIER_BYTES = 48 * 1024, 128


def cluster_size(spec: DenseAttentionSpec, context: int) -> int | None:
    """Return a block for each segment that a token may see, if all those are the shortest."""
    segments, rule = cdiv(context, SEGMENT_KEYS), Segments.of(spec)
    if spec.window and rule.max_shift == rule.min_shift:
        segments = min(segments, cdiv(spec.window - 1, SEGMENT_KEYS) + 1)
    return max(power_of_two(segments), MIN_BLOCKS) if segments <= MAX_BLOCKS else None


def takes(spec: DenseAttentionSpec, batch: Batch) -> bool:
    """Whether a step that `rotary.cu` takes is so small that all the blocks run at once."""
    tokens = len(batch.positions)
    if batch.chunks or batch.unlisted_prompts or not 0 < tokens <= MAX_TOKENS:
        return False
    blocks, room = cluster_size(spec, batch.max_seq_len), multiprocessors(batch.rows.device)
    small = spec.head_dim <= 128 and spec.num_heads <= MAX_GROUP * spec.num_kv_heads
    return small and blocks is not None and tokens * spec.num_kv_heads * blocks <= room


@cache
def module(spec: DenseAttentionSpec, blocks: int, gain_bytes: int) -> Module:
    constants = attention.constants(spec) | {"BLOCKS": blocks, "GAIN_BYTES": gain_bytes}
    constants["STAGES"] = STAGING_BYTES // (2 * PAGE * spec.head_dim)
    return Module("attention_few.cu", constants, leaves_room=True)


def store_and_attend(
    spec: DenseAttentionSpec,
    qkv: Tensor,
    rotary: Rotary,
    cache: Tensor,
    batch: Batch,
    sinks: Tensor | None,
) -> Tensor:
    """It reads the batch early, so `attention.plan` must have come after that was made."""
    out, rows = qkv.new_empty(len(qkv), spec.num_heads, spec.head_dim), flatten(qkv)
    blocks, table = cluster_size(spec, batch.max_seq_len), batch.page_table
    assert blocks
    pointers = out, sinks, batch.token_rows, table
    module(spec, blocks, gain_bytes(rotary)).launch(
        "attention_few",
        attention.describe_pages(cache),
        projections(rows, rotary, cache, batch),
        pack("4Pq2fi", *pointers, table.stride(0), *attention.scales(spec), len(qkv)),
        blocks=len(qkv) * spec.num_kv_heads * blocks,
        threads=2 * spec.head_dim,
        shared_bytes=STAGING_BYTES + BARRIER_BYTES,
        cluster=blocks,
    )
    return out
