"""Our attention and KV cache, behind transformers' interface for attention functions."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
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
    rotary_dim: int | None = None
    """If we turn only the first channels."""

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
        # This table is for heads that the model has turned, and so has no angle.
        rope = RotaryEmbedding(torch.zeros((self.rotary_dim or head_dim) // 2))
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

    def for_step(self, batch: Batch) -> Step:
        return Step(batch, self._caches)


class Step:
    """The attention of one pass. Each call takes the next KV cache."""

    def __init__(self, batch: Batch, caches: Mapping[str, Attention]) -> None:
        self._plans = {kind: kind.plan(batch) for kind in dict.fromkeys(caches.values())}
        self._unused = deque((batch.state[name], kind) for name, kind in caches.items())
        # The model computes each token's angles, so a table has a row for a token.
        tokens = torch.arange(len(batch.positions), device=batch.positions.device)
        self._batch, self._by_token = batch, replace(batch, positions=tokens)
        self._tables: dict[Tensor, Tensor] = {}

    def rope_table(self, cos: Tensor, sin: Tensor) -> Tensor:
        """Both are [T, 1, channels], with the same values in each half."""
        if cos not in self._tables:
            halves = [each[:, 0].chunk(2, dim=1)[0] for each in (cos, sin)]
            self._tables[cos] = torch.cat(halves, dim=1).float()
        return self._tables[cos]

    def attend(self, qkv: Tensor, rotary: Rotary | None, sinks: Tensor | None = None) -> Tensor:
        """Without `rotary`, the heads have been turned already."""
        cache, kind = self._unused.popleft()
        batch = self._by_token if rotary else self._batch
        queries = kind.store(qkv.to(cache.dtype), rotary or Rotary(kind.rope.table), cache, batch)
        return kind.attend(queries, cache, self._plans[kind], sinks)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, _: Any, options: Mapping[str, Any]
    ) -> Tensor:
        spec = self._unused[0][1].spec
        qkv = torch.cat([_widened(part[:, :, 0], spec.head_dim) for part in (query, key, value)], 1)
        sinks = options["s_aux"].flatten().float() if spec.sinks else None
        heads = self.attend(qkv.flatten(1), None, sinks)
        return heads[:, None, :, : value.shape[3]].to(query.dtype).contiguous()


def current_step() -> Step:
    step = _attend.get()
    assert isinstance(step, Step)
    return step


def _widened(heads: Tensor, head_dim: int) -> Tensor:
    missing = head_dim - heads.shape[2]
    return pad(heads, (0, missing)) if missing else heads
