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

DENSE_FEATURES = frozenset({"partial_rope"})
"""What dense attention may need beyond `dense_attention`. A backend has only those it lists."""


@dataclass(frozen=True)
class DenseAttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rotary_dim: int | None = None
    """RoPE turns only so many of a head's first channels. None: all. For `partial_rope`."""

    @property
    def features(self) -> frozenset[str]:
        needs = {"dense_attention": True, "partial_rope": self.rotary_dim}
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
    """Causal grouped-query attention, for all the layers of one model.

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
