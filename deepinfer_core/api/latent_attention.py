"""Multi-head latent attention (MLA), whose cache holds one latent and one rotary key a token."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from deepinfer_core.api.batch import Batch, StateSpec

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class LatentAttentionSpec:
    num_heads: int
    latent_dim: int
    nope_dim: int
    """The channels of a query or key that RoPE leaves alone. They come first."""
    rope_dim: int
    value_dim: int
    scale: float
    interleaved: bool = True
    """RoPE pairs channel 2i with 2i + 1. If not, it pairs i with i + rope_dim / 2."""


@dataclass(frozen=True)
class LatentLayer:
    """One layer's weights. They may be overwritten in place, so a backend keeps no copy."""

    table: Tensor
    """[positions, rope_dim] float32: cosines, then sines."""
    gain: Tensor
    """[latent_dim] For the latent's RMS norm."""
    eps: float
    up: Tensor
    """[heads, nope_dim + value_dim, latent_dim] Maps a latent to each head's key and value."""


class LatentAttention(ABC):
    """Causal attention in which a head's key is its part of `up` times the latent, and then the
    rotary key that all heads share.

    A backend may *absorb* `up`: multiply the queries and the result by it, and attend to the
    latents themselves. That rounds otherwise than expanding the keys, so in invariant mode it must
    use one of the two forms for all tokens.
    """

    page_size: int
    cache: StateSpec
    """One layer's latents and rotary keys."""
    captures_prompts: bool = False
    """As in `DenseAttention`."""

    def plan(self, batch: Batch) -> Any:
        """Work out, once a step, whatever `attend` needs to know of the batch."""
        return batch

    @abstractmethod
    def store(self, kv: Tensor, layer: LatentLayer, cache: Tensor, batch: Batch) -> None:
        """Of [T, latent_dim + rope_dim], normalise the latents, rotate the keys and cache both."""

    @abstractmethod
    def attend(self, queries: Tensor, layer: LatentLayer, cache: Tensor, plan: Any) -> Tensor:
        """Rotate [T, heads, nope_dim + rope_dim], and return [T, heads, value_dim]."""
