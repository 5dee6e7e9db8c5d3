"""Paged attention by torch-npu's fused operator.

The operator takes its lengths from the host, which knows them for prompts but not for decodes. So
each decoding token is given the step's longest length, and a mask that the device builds. Nothing
waits, and a graph needs no patching between replays.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch_npu
from torch import Tensor

from deepinfer_ascend.layer_ops import rms_norm
from deepinfer_core.api import (
    AttentionBackend,
    Batch,
    DenseAttention,
    DenseAttentionSpec,
    Rotary,
    StartupError,
    StateSpec,
)

PAGE_SIZE = 128  # The least that the operator takes with a prompt.
# A `sparse_mode`: the last query sees the last key. It comes with a mask of one fixed size.
CAUSAL = 3
CAUSAL_MASK_SIZE = 2048
MAX_CACHE_VALUES = 1 << 31  # By the operator's manual, for one layer.


class NpuAttention(AttentionBackend):
    def dense(self, spec: DenseAttentionSpec) -> DenseAttention:
        if spec.head_dim % 16 or spec.head_dim > 512 or spec.num_heads > 64 * spec.num_kv_heads:
            raise StartupError(
                "torch-npu's attention needs a head size that is a multiple of 16 up to 512, and at"
                " most 64 heads to a key head; set backends.attention=reference"
            )
        return NpuDenseAttention(spec)


@dataclass(frozen=True)
class _Call:
    """Equally many consecutive tokens for each row of `blocks`, which see `length` keys at most."""

    tokens: slice
    blocks: Tensor
    length: int
    mask: Tensor | None
    sparse_mode: int = 0


class _Plan:
    def __init__(self, batch: Batch) -> None:
        self._prompts = list(_prompt_calls(batch)) if batch.chunks else []
        self._decodes = _decode_call(batch) if batch.num_decode_tokens else None
        self.unwritten = _unwritten_slots(batch) if self._decodes else None

    def calls(self, num_blocks: int) -> Iterator[_Call]:
        """One call may not name more blocks, repeats included, than the cache has."""
        yield from self._prompts
        if (whole := self._decodes) and whole.mask is not None:
            tokens, each = whole.blocks.shape
            most = max(1, num_blocks // each)
            for first in range(0, tokens, most):
                part = slice(first, min(first + most, tokens))
                yield _Call(part, whole.blocks[part], whole.length, whole.mask[part])


class NpuDenseAttention(DenseAttention):
    """Page p is two blocks, 2p of keys and 2p + 1 of values, each [slot, head and channel].

    The operator wants keys and values as two dense tensors with one table. They are the same
    blocks, one apart.
    """

    page_size = PAGE_SIZE

    def __init__(self, spec: DenseAttentionSpec) -> None:
        self._spec = spec
        page = (2, PAGE_SIZE, spec.num_kv_heads * spec.head_dim)
        self.cache = StateSpec(page, torch.bfloat16, max_values=MAX_CACHE_VALUES)

    def store(self, qkv: Tensor, rotary: Rotary, cache: Tensor, batch: Batch) -> Tensor:
        heads, kv_heads = self._spec.num_heads, self._spec.num_kv_heads
        turned = qkv[:, : heads + kv_heads].float().contiguous()
        if rotary.query_gain is not None and rotary.key_gain is not None:
            queries = rms_norm(turned[:, :heads], rotary.query_gain, rotary.eps)
            keys = rms_norm(turned[:, heads:], rotary.key_gain, rotary.eps)
            turned = torch.cat([queries, keys], dim=1)
        halves = rotary.table.index_select(0, batch.positions)[None, :, None].chunk(2, dim=-1)
        cos, sin = (half.repeat(1, 1, 1, 2) for half in halves)
        qkv[:, : heads + kv_heads] = torch_npu.npu_rotary_mul(turned[None], cos, sin)[0]
        _write(cache, batch.slots, qkv[:, heads:].flatten(1).unflatten(1, (2, -1)))
        return qkv[:, :heads]

    def plan(self, batch: Batch) -> _Plan:
        return _Plan(batch)

    def attend(self, queries: Tensor, cache: Tensor, plan: Any) -> Tensor:
        if plan.unwritten is not None:
            # A masked value is still multiplied, by zero, and an unwritten one may be NaN.
            zeros = cache.new_zeros(1, 2, cache.shape[-1]).expand(len(plan.unwritten), -1, -1)
            _write(cache, plan.unwritten, zeros)
        blocks, flat = cache.flatten(0, 1), queries.flatten(1).contiguous()
        out = torch.empty_like(flat)
        for call in plan.calls(len(blocks) - 1):
            out[call.tokens] = torch_npu.npu_fused_infer_attention_score(
                flat[call.tokens].unflatten(0, (len(call.blocks), -1)),
                blocks[:-1],
                blocks[1:],
                atten_mask=call.mask,
                actual_seq_lengths_kv=[call.length],
                block_table=call.blocks,
                num_heads=self._spec.num_heads,
                num_key_value_heads=self._spec.num_kv_heads,
                scale=self._spec.scale,
                input_layout="BSH",
                sparse_mode=call.sparse_mode,
                block_size=PAGE_SIZE,
            )[0].flatten(0, 1)
        return out.view(queries.shape)


def _write(cache: Tensor, slots: Tensor, pairs: Tensor) -> None:
    """Put [n, key or value, head and channel] into n slots."""
    keys = slots + slots // PAGE_SIZE * PAGE_SIZE
    rows = torch.stack([keys, keys + PAGE_SIZE], dim=1)
    torch_npu.npu_scatter_nd_update_(cache.flatten(0, 2), rows[..., None], pairs)


def _decode_call(batch: Batch) -> _Call:
    tokens = slice(batch.num_decode_tokens)
    rows, positions = batch.token_rows[tokens, None], batch.positions[tokens, None]
    pages = min(-(-batch.max_seq_len // PAGE_SIZE), batch.page_table.shape[1])
    keys = torch.arange(pages * PAGE_SIZE, device=rows.device)
    # Past its end a token reads its last page again, which is clean, and close at hand.
    blocks = 2 * batch.page_table[rows, keys[::PAGE_SIZE].minimum(positions) // PAGE_SIZE]
    return _Call(tokens, blocks, len(keys), (keys > positions)[:, None, None])


def _unwritten_slots(batch: Batch) -> Tensor:
    """Return what follows each decoding sequence in its last page, filled up with page 0's."""
    last = batch.slots[(batch.query_starts[1 : batch.num_decodes + 1] - 1).clamp(min=0), None]
    offsets, first = torch.arange(PAGE_SIZE, device=last.device), last // PAGE_SIZE * PAGE_SIZE
    return (offsets + first * (first + offsets > last)).flatten()


def _prompt_calls(batch: Batch) -> Iterator[_Call]:
    first = batch.num_decode_tokens
    tables = 2 * batch.page_table.index_select(0, batch.rows[batch.num_decodes :])
    for table, chunk in zip(tables, batch.chunks, strict=False):
        tokens, end = slice(first, first + chunk.length), chunk.start + chunk.length
        blocks = table[None, : -(-end // PAGE_SIZE)]
        if chunk.length == 1:
            yield _Call(tokens, blocks, end, None)
        else:
            yield _Call(tokens, blocks, end, _causal_mask(table.device), CAUSAL)
        first = tokens.stop


@cache
def _causal_mask(device: torch.device) -> Tensor:
    places = torch.arange(CAUSAL_MASK_SIZE, device=device)
    return places > places[:, None]
