"""Our attention and KV cache, behind transformers' interface for attention functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface

from deepinfer_core.api import Batch, BuildContext, DenseAttentionSpec, Rotary, StateSpec
from deepinfer_core.layers import Module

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

    @classmethod
    def of(cls, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> AttentionCall:
        scale = query.shape[3] ** -0.5 if scale is None else float(scale)
        return cls(query.shape[1], key.shape[1], key.shape[3], value.shape[3], scale)

    @property
    def spec(self) -> DenseAttentionSpec:
        """Backends have one size for keys and values. Channels of zeros change neither."""
        head_dim = -(-max(self.key_dim, self.value_dim) // HEAD_ALIGNMENT) * HEAD_ALIGNMENT
        return DenseAttentionSpec(self.num_heads, self.num_kv_heads, head_dim, self.scale)


class PagedAttention(Module):
    """Each of a pass's `calls` has a KV cache, so a layer may attend twice, or run twice."""

    features = frozenset({"dense_attention"})

    def __init__(self, calls: Sequence[AttentionCall]) -> None:
        self._specs = [call.spec for call in calls]

    def bind(self, context: BuildContext) -> None:
        backend, kinds = context.backends.attention, dict.fromkeys(self._specs)
        self._kernels = {spec: backend.dense(spec) for spec in kinds}
        [self.page_size] = {kernels.page_size for kernels in self._kernels.values()}
        self.captures_prompts = all(kernels.captures_prompts for kernels in self._kernels.values())
        # The model has applied its own RoPE, so ours turns by no angle: it has only position 0.
        cos_and_sin = torch.tensor([[1.0, 0.0]], device=context.platform.device)
        self._no_rotation = {
            spec: Rotary(cos_and_sin.repeat_interleave(spec.head_dim // 2, dim=1)) for spec in kinds
        }

    def rebind(self, context: BuildContext) -> bool:
        return True

    def own_state(self) -> Mapping[str, StateSpec]:
        return {f"kv.{index}": self._kernels[spec].cache for index, spec in enumerate(self._specs)}

    def for_step(self, batch: Batch) -> Attend:
        plans = {spec: kernels.plan(batch) for spec, kernels in self._kernels.items()}
        unturned = replace(batch, positions=torch.zeros_like(batch.positions))
        calls = enumerate(self._specs)

        def attend(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
            index, spec = next(calls)
            kernels, cache = self._kernels[spec], batch.state[f"kv.{index}"]
            qkv = torch.cat([_widened(each[:, :, 0], spec) for each in (query, key, value)], dim=1)
            queries = kernels.store(qkv.to(cache.dtype), self._no_rotation[spec], cache, unturned)
            heads = kernels.attend(queries, cache, plans[spec])
            return heads[:, None, :, : value.shape[3]].to(query.dtype).contiguous()

        return attend


def _widened(heads: Tensor, spec: DenseAttentionSpec) -> Tensor:
    missing = spec.head_dim - heads.shape[2]
    return pad(heads, (0, missing)) if missing else heads
