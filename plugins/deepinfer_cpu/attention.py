"""Attention that reads the pages where they lie. They are laid out as the reference's are."""

from __future__ import annotations

import ctypes
from ctypes import c_float, c_int64, c_void_p

import torch
from torch import Tensor

from deepinfer_core.api import Batch, DenseAttention, DenseAttentionSpec, Rotary, StateSpec, Target
from deepinfer_core.reference import ReferenceAttention
from deepinfer_cpu import library
from deepinfer_cpu.library import address

MAX_HEAD_DIM = 1024  # A tile of queries lies on the stack.


class _Spec(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("heads", "kv_heads", "head_dim", "rotary_dim")),
        *((name, c_int64) for name in ("window", "value_norm")),
        *((name, c_float) for name in ("scale", "softcap")),
    )


class _Step(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("query_starts", "rows", "positions", "page_table")),
        *((name, c_int64) for name in ("sequences", "tokens", "pages_in_row")),
    )


class AvxAttention(ReferenceAttention):
    def __init__(self, target: Target, lanes: int) -> None:
        super().__init__(target)
        self._lanes = lanes

    def dense(self, spec: DenseAttentionSpec) -> DenseAttention:
        if self.target.kv_cache_dtype != torch.float32 or spec.head_dim > MAX_HEAD_DIM:
            return super().dense(spec)
        return AvxDenseAttention(spec, self._lanes)


class AvxDenseAttention(DenseAttention):
    page_size = 16

    def __init__(self, spec: DenseAttentionSpec, lanes: int) -> None:
        self.spec, self._kernels = spec, library.load(lanes)
        self.cache = StateSpec((self.page_size, 2, spec.num_kv_heads, spec.head_dim), torch.float32)
        sizes = spec.num_heads, spec.num_kv_heads, spec.head_dim, spec.rotary_dim or spec.head_dim
        options = spec.window or 0, spec.value_norm, spec.scale, spec.softcap or 0
        self._spec = ctypes.pointer(_Spec(*sizes, *options))

    def store(self, qkv: Tensor, rotary: Rotary, cache: Tensor, batch: Batch) -> Tensor:
        heads = self.spec.num_heads
        place = cache.data_ptr(), cache.stride(0), address(batch.slots, torch.int64)
        return self._rotate(qkv, heads + 2 * self.spec.num_kv_heads, rotary, batch, place)[
            :, :heads
        ]

    def rotate(self, queries: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        return self._rotate(queries.clone(), self.spec.num_heads, rotary, batch, (None, 0, None))

    def _rotate(
        self, x: Tensor, heads: int, rotary: Rotary, batch: Batch, place: tuple[int | None, ...]
    ) -> Tensor:
        x, tokens = x.contiguous(), batch.positions.numel()
        if x.shape != (tokens, heads, self.spec.head_dim):
            raise ValueError(f"{x.shape} is not {heads} heads of {tokens} tokens")
        angles = address(batch.positions, torch.int64), address(rotary.table)
        norms = address(rotary.query_gain), address(rotary.key_gain), rotary.eps
        self._kernels.rotate_and_store(self._spec, address(x), tokens, *angles, *norms, *place)
        return x

    def plan(self, batch: Batch) -> _Step:
        table, indices = batch.page_table, (batch.query_starts, batch.rows, batch.positions)
        step = _Step(
            *(address(each, torch.int64) for each in indices),
            address(table, torch.int32),
            len(batch.rows),
            len(batch.positions),
            table.shape[1],
        )
        step.batch = batch  # Its tensors must live as long as their addresses.
        return step

    def attend(self, queries: Tensor, cache: Tensor, plan: _Step) -> Tensor:
        return self.attend_with_sinks(queries, cache, plan, None)

    def attend_with_sinks(
        self, queries: Tensor, cache: Tensor, plan: _Step, sinks: Tensor | None
    ) -> Tensor:
        shape = plan.tokens, self.spec.num_heads, self.spec.head_dim
        if queries.shape != shape or queries.dtype != torch.float32:
            raise ValueError(f"expected float32 queries of {shape}, not {queries.shape}")
        if queries.stride()[1:] != (shape[2], 1):
            queries = queries.contiguous()
        out = queries.new_empty(shape)
        inputs = queries.data_ptr(), queries.stride(0), cache.data_ptr(), cache.stride(0)
        self._kernels.attend(
            self._spec, ctypes.byref(plan), *inputs, address(sinks), out.data_ptr()
        )
        return out
