"""Attention over the cache. The backend owns the cache's layout."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from deepinfer_core.api.batch import Batch, StateSpec
from deepinfer_core.api.delta_rule import DeltaRule, DeltaRuleSpec
from deepinfer_core.api.errors import lacks
from deepinfer_core.api.latent_attention import LatentAttention, LatentAttentionSpec
from deepinfer_core.api.v41.sparse_attention import SparseAttention, SparseAttentionSpec

if TYPE_CHECKING:
    from torch import Tensor

DENSE_FEATURES = frozenset(
    {
        "partial_rope",
        "sliding_window",
        "attention_sinks",
        "attention_softcap",
        "value_norm",
        "shared_kv",
        "fp8_kv_cache",
    }
)
"""What dense attention may need beyond `dense_attention`. A backend has only those it lists."""


@dataclass(frozen=True)
class DenseAttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rotary_dim: int | None = None
    """RoPE turns only so many of a head's first channels. None: all. For `partial_rope`."""
    window: int | None = None
    """A query sees so many keys, its own included. For `sliding_window`.

    A page that no query of the batch sees may hold anything. With this feature, the pages of any
    cache may lie further apart than their size."""
    sinks: bool = False
    """`attend_with_sinks` is used. For `attention_sinks`."""
    softcap: float | None = None
    """A scaled score s becomes `softcap * tanh(s / softcap)`. For `attention_softcap`."""
    value_norm: bool = False
    """Each value head gets an RMS norm, with `Rotary.eps` and no gain. For `value_norm`."""

    @property
    def features(self) -> frozenset[str]:
        needs = {
            "dense_attention": True,
            "partial_rope": self.rotary_dim,
            "sliding_window": self.window,
            "attention_sinks": self.sinks,
            "attention_softcap": self.softcap,
            "value_norm": self.value_norm,
        }
        return frozenset(name for name, needed in needs.items() if needed)


@dataclass(frozen=True)
class Rotary:
    """What happens to each query and key head before attention: an optional RMS norm, then RoPE."""

    table: Tensor
    """[positions, n] float32: cosines, then sines. Channel i pairs with i + n / 2, where n is the
    spec's `rotary_dim` or else `head_dim`."""
    query_gain: Tensor | None = None
    key_gain: Tensor | None = None
    eps: float = 0.0


class DenseAttention(ABC):
    """Causal grouped-query attention, for all of a model's layers that have one spec.

    RoPE is done here, not by the layer ops, so that it can share a pass with the cache write.
    """

    page_size: int
    cache: StateSpec
    """One layer's keys and values."""
    captures_prompts: bool = False
    """It is as fast with `Batch.unlisted_prompts` as with chunks, however loose `max_seq_len`."""

    def plan(self, batch: Batch) -> Any:
        """Work out, once a step, whatever `attend` needs to know of the batch."""
        return batch

    @abstractmethod
    def store(self, qkv: Tensor, rotary: Rotary, cache: Tensor, batch: Batch) -> Tensor:
        """Rotate queries and keys, cache keys and values, and return the queries.

        `qkv` is [T, heads + 2 * kv_heads, head_dim], and may be overwritten.
        """

    @abstractmethod
    def attend(self, queries: Tensor, cache: Tensor, plan: Any) -> Tensor:
        """Return [T, heads, head_dim]: each query's attention to the keys up to its position."""

    def attend_with_sinks(self, queries: Tensor, cache: Tensor, plan: Any, sinks: Tensor) -> Tensor:
        """Like `attend`. A head's softmax has one more score, its float32 sink, with no value."""
        raise lacks(self, "attention sinks")

    def store_and_attend(
        self,
        qkv: Tensor,
        rotary: Rotary,
        cache: Tensor,
        batch: Batch,
        plan: Any,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """`store`, and then `attend`. A backend may fuse the two if that changes no bit."""
        queries = self.store(qkv, rotary, cache, batch)
        if sinks is None:
            return self.attend(queries, cache, plan)
        return self.attend_with_sinks(queries, cache, plan, sinks)

    def rotate(self, queries: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        """Like `store`, for a layer that has only queries. Needed for `shared_kv`."""
        raise lacks(self, "layers that share their keys")


class AttentionBackend(ABC):
    @abstractmethod
    def dense(self, spec: DenseAttentionSpec) -> DenseAttention: ...

    def delta_rule(self, spec: DeltaRuleSpec) -> DeltaRule:
        """Needed for the feature `delta_rule`."""
        raise lacks(self, "delta rule")

    def latent(self, spec: LatentAttentionSpec) -> LatentAttention:
        """Needed for the feature `latent_attention`."""
        raise lacks(self, "latent attention")

    def sparse(self, spec: SparseAttentionSpec) -> SparseAttention:
        """Needed for the feature `sparse_attention`."""
        raise lacks(self, "sparse attention")
