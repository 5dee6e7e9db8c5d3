"""The least that a piece of work takes, by which a benchmark tells how near the limit it came."""

from __future__ import annotations

from dataclasses import dataclass, replace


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
    shared: int = 0
    """The length of a prefix that sequences have in common, which is computed and read once."""
    prefixes: int = 1
    """How many different prefixes of that length there are."""

    @property
    def rows(self) -> int:
        """How many tokens are computed."""
        return self.sequences * self.tokens - (0 if self.cached else self._repeats * self.shared)

    @property
    def cached_tokens(self) -> int:
        """How many different tokens are in the KV cache already."""
        return self.sequences * self.cached - self._repeats * min(self.shared, self.cached)

    @property
    def attended(self) -> float:
        """How many pairs of a query and a key causal attention takes."""
        each = self.tokens * (self.cached + (self.tokens + 1) / 2)
        spared = 0 if self.cached else self._repeats * self.shared * (self.shared + 1) / 2
        return self.sequences * each - spared

    def behind(self, window: int) -> Work:
        """Return the part of the attention that lies behind a window, and so is spared."""
        ends = self.cached, self.cached + self.tokens, min(self.shared, self.cached or self.tokens)
        cached, length, shared = (max(0, end - window) for end in ends)
        return replace(self, cached=cached, tokens=length - cached, shared=shared)

    @property
    def _repeats(self) -> int:
        return self.sequences - self.prefixes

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
