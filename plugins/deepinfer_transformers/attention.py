"""Our attention and KV cache, behind transformers' interface for attention functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface

from deepinfer_core.api import Batch, BuildContext, Rotary, StateSpec
from deepinfer_core.layers import Attention, Module, RotaryEmbedding

Attend = Callable[[Tensor, Tensor, Tensor, Any, Mapping[str, Any]], Tensor]
"""From queries, keys and values [T, heads, 1, channels], a mask and options, to [T, 1, ...]."""

HEAD_ALIGNMENT = 16

_attend: ContextVar[Attend] = ContextVar("attend")


def register(name: str) -> str:
    """Give transformers an attention of this name, which calls that of `attending_with`."""

    def attention(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        return _attend.get()(query, key, value, attention_mask, options), None

    AttentionInterface.register(name, attention)
    return name


@contextmanager
def attending_with(attend: Attend) -> Iterator[None]:
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


PAGED = register("deepinfer_paged")


class AttentionCall(NamedTuple):
    num_heads: int
    num_kv_heads: int
    key_dim: int
    value_dim: int
    scale: float
    window: int | None
    softcap: float | None
    sinks: bool

    @classmethod
    def of(
        cls,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        options: Mapping[str, Any],
    ) -> AttentionCall:
        scale = options.get("scaling")
        return cls(
            *(query.shape[1], key.shape[1], key.shape[3], value.shape[3]),
            scale=query.shape[3] ** -0.5 if scale is None else float(scale),
            window=window,
            softcap=options.get("softcap"),
            sinks=options.get("s_aux") is not None,
        )

    def layer(self) -> Attention:
        # Backends have one size for keys and values. Channels of zeros change neither.
        head_dim = -(-max(self.key_dim, self.value_dim) // HEAD_ALIGNMENT) * HEAD_ALIGNMENT
        # The model has applied its own RoPE, so ours turns by no angle.
        rope = RotaryEmbedding(torch.zeros(head_dim // 2))
        return Attention(
            *(self.num_heads, self.num_kv_heads, head_dim, rope),
            scale=self.scale,
            window=self.window,
            softcap=self.softcap,
            sinks=self.sinks,
        )


class PagedAttention(Module):
    """Each of a pass's `calls` has a KV cache, so a layer may attend twice, or run twice."""

    def __init__(self, calls: Sequence[AttentionCall]) -> None:
        self.kinds = {call: call.layer() for call in dict.fromkeys(calls)}
        self._caches = {f"kv.{index}": self.kinds[call] for index, call in enumerate(calls)}

    def bind(self, context: BuildContext) -> None:
        [self.page_size] = {kind.page_size for kind in self.kinds.values()}
        self.captures_prompts = all(kind.captures_prompts for kind in self.kinds.values())

    def rebind(self, context: BuildContext) -> bool:
        return True

    def own_state(self) -> Mapping[str, StateSpec]:
        return {name: kind.cache for name, kind in self._caches.items()}

    def for_step(self, batch: Batch) -> Attend:
        plans = {kind: kind.plan(batch) for kind in self.kinds.values()}
        calls = iter(self._caches.items())

        def attend(
            query: Tensor, key: Tensor, value: Tensor, _: Any, options: Mapping[str, Any]
        ) -> Tensor:
            name, kind = next(calls)
            cache, parts = batch.state[name], (query, key, value)
            qkv = torch.cat([_widened(part[:, :, 0], kind.spec.head_dim) for part in parts], dim=1)
            rotary = Rotary(kind.rope.table)
            queries = kind.store(qkv.flatten(1).to(cache.dtype), rotary, cache, batch)
            sinks = options["s_aux"].flatten().float() if kind.spec.sinks else None
            heads = kind.attend(queries, cache, plans[kind], sinks)
            return heads[:, None, :, : value.shape[3]].to(query.dtype).contiguous()

        return attend


def _widened(heads: Tensor, head_dim: int) -> Tensor:
    missing = head_dim - heads.shape[2]
    return pad(heads, (0, missing)) if missing else heads
