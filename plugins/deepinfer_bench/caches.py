"""Caches of random values. A backend owns their layout, so it is the one to write them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from deepinfer_core.api import Batch, GlobalCache, SparseAttention, SparseAttentionSpec, WindowLayer

PAGES_AT_ONCE = 1024


def decode_batch(page_table: Tensor, page_size: int, start: int, tokens: int) -> Batch:
    """Return a step in which each row but 0, the padding's, runs `tokens` from `start` on."""
    count = partial(torch.arange, device=page_table.device)
    sequences = len(page_table) - 1
    rows = count(1, 1 + sequences)
    token_rows = rows.repeat_interleave(tokens)
    positions = count(start, start + tokens).repeat(sequences)
    pages = page_table[token_rows, positions // page_size].long()
    return Batch(
        token_ids=torch.zeros_like(positions),
        positions=positions,
        token_rows=token_rows,
        slots=pages * page_size + positions % page_size,
        rows=rows,
        query_starts=count(sequences + 1) * tokens,
        seq_lens=torch.full_like(rows, start + tokens),
        page_table=page_table,
        history=page_table.new_zeros(1 + sequences, start + tokens),
        state={},
        num_decodes=sequences,
        num_decode_tokens=sequences * tokens,
        chunks=(),
        max_seq_len=start + tokens,
    )


@dataclass(frozen=True)
class SparseCaches:
    attention: SparseAttention
    spec: SparseAttentionSpec
    device: torch.device

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.spec.dtype, device=self.device)

    def layer(self, positions: int) -> WindowLayer:
        angles = torch.rand(positions, self.spec.rope_dim // 2, device=self.device) * torch.pi
        rotary = torch.cat([angles.cos(), angles.sin()], dim=1)
        sinks = torch.zeros(self.spec.num_heads, device=self.device)
        return WindowLayer(rotary, self.random(self.spec.head_dim), sinks)

    def fill_window(self, window: Tensor) -> None:
        length, page_size = self.spec.window + self.spec.rollback, self.attention.page_size
        table = torch.zeros(len(window), length, dtype=torch.int32, device=self.device)
        plan = self.attention.plan(decode_batch(table, page_size, 0, length))
        kv = self.random((len(window) - 1) * length, self.spec.head_dim)
        self.attention.store_window(kv, self.layer(length), window, plan)

    def fill_global(self, cache: GlobalCache) -> None:
        spec, page_size = self.spec, self.attention.page_size
        rotary, gain = self.layer(page_size).rotary, self.random(spec.index_dim)
        pages = torch.arange(1, len(cache.entries), dtype=torch.int32, device=self.device)
        for some in pages.split(PAGES_AT_ONCE):
            # Each page is written as the first of a sequence of its own.
            table = torch.nn.functional.pad(some, (1, 0))[:, None]
            plan = self.attention.plan(decode_batch(table, page_size, 0, page_size))
            latents = self.random(len(some) * page_size, spec.head_dim)
            keys = self.random(len(latents), spec.index_dim)
            self.attention.store_global(latents, keys, gain, rotary, cache, plan)
