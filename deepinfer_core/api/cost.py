"""The least that a piece of work takes, by which a benchmark tells how near the limit it came."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Work:
    """Sequences of one length: their whole prompts, or one step of their decoding."""

    sequences: int
    cached: int
    """The tokens that each has already. 0: `tokens` is its prompt."""
    tokens: int
    element_bytes: int
    """The size of the engine's dtype."""
    drafts: int = 0
    """How many tokens the model's own draft stages guess for each."""
    ranks: int = 1
    """The experts are spread over this many devices, each with the same work."""

    @property
    def rows(self) -> int:
        return self.sequences * self.tokens

    @property
    def outputs(self) -> int:
        """How many tokens need logits."""
        return self.rows if self.cached else self.sequences

    def experts_read(self, experts: int, top_k: int, rows: float) -> float:
        """Return how many of a layer's experts one device reads, if routing is uniform."""
        missed: float = (1 - top_k / experts) ** (rows * self.ranks)
        return experts / self.ranks * (1 - missed)


@dataclass(frozen=True)
class Cost:
    flops: float = 0
    """Of the products alone. A multiply-add counts as two."""
    bytes: float = 0
    """The weights and cache entries that must be read, each once."""

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.flops + other.flops, self.bytes + other.bytes)
