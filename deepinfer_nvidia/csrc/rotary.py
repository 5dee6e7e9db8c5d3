"""Launches `rotary.cu`."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from deepinfer_core.api import Batch, DenseAttentionSpec, Rotary
from deepinfer_nvidia.csrc.attention import Segments
from deepinfer_nvidia.csrc.driver import Argument, Module, aligned, pack

THREADS = 128


def takes(spec: DenseAttentionSpec, rotary: Rotary, cache: Tensor) -> bool:
    """For heads that `attention.cu` takes. The answer decides the bits, so no batch changes it."""
    gains = {None if gain is None else gain.dtype for gain in (rotary.query_gain, rotary.key_gain)}
    plain = rotary.table.shape[1] == spec.head_dim and not spec.value_norm
    plain &= cache.dtype == torch.bfloat16
    return plain and gains in ({None}, {torch.bfloat16}, {torch.float32})


def gain_bytes(rotary: Rotary) -> int:
    return 0 if rotary.query_gain is None else rotary.query_gain.element_size()


def flatten(qkv: Tensor) -> Tensor:
    whole_heads = qkv.stride()[1:] == (qkv.shape[2], 1)
    return aligned((qkv if whole_heads else qkv.contiguous()).flatten(1))


def projections(rows: Tensor, rotary: Rotary, cache: Tensor, batch: Batch) -> Argument:
    """`rows` are from `flatten`."""
    tables = rotary.table, rotary.query_gain, rotary.key_gain, batch.positions, batch.slots
    return pack("7P2qf", rows, cache, *tables, rows.stride(0), cache.stride(0), rotary.eps)


@cache
def module(spec: DenseAttentionSpec, heads: int, gain_bytes: int) -> Module:
    constants = {"HEADS": heads, "KV_HEADS": spec.num_kv_heads, "HEAD_DIM": spec.head_dim}
    constants |= {"GAIN_BYTES": gain_bytes, "THREADS": THREADS}
    return Module("rotary.cu", constants | Segments.of(spec).constants)


def hopper_rotary(
    spec: DenseAttentionSpec, qkv: Tensor, rotary: Rotary, cache: Tensor, batch: Batch
) -> Tensor:
    """Like `kernels.rotary.rotate_and_cache`, for what this module `takes`."""
    heads, rows = qkv.shape[1] - 2 * spec.num_kv_heads, flatten(qkv)
    queries = qkv.new_empty(len(qkv), heads, spec.head_dim)
    if len(qkv):
        module(spec, heads, gain_bytes(rotary)).launch(
            "hopper_rotary",
            projections(rows, rotary, cache, batch),
            pack("P", queries),
            blocks=len(qkv),
            threads=THREADS,
        )
    return queries
